"""A classifier for your own data that learns, merges and forgets exactly."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .estimator import ContinualClassifier

__all__ = ["ContinualClassifier"]


def __getattr__(name: str) -> Any:
    "The estimator loads on first use, so that a command checks its paths before scikit-learn loads."
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".estimator", __name__), name)
