"""Bayesian continual learning in PyTorch: a posterior is a prior times one site per piece of data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .classifier import ContinualClassifier
    from .continual.clair import AdaCLAIR, MasCLAIR, PlaCLAIR
    from .continual.scenarios import from_tasks
    from .continual.task_loop import learn_tasks
    from .convert import laplace, linearise, load_site, merge, protect, rebuild_head, remember
    from .core.pickles import old_pickles
    from .experiments.comparison import compare
    from .federated import federate
    from .ivon import IVON

__version__ = "0.3.0"

# Names load on first use, so that `clair-nb --help` does not wait for torch.
_HOME = {
    "ContinualClassifier": "classifier",
    "PlaCLAIR": "continual.clair",
    "AdaCLAIR": "continual.clair",
    "MasCLAIR": "continual.clair",
    "from_tasks": "continual.scenarios",
    "learn_tasks": "continual.task_loop",
    "IVON": "ivon",
    "federate": "federated",
    "laplace": "convert",
    "linearise": "convert",
    "remember": "convert",
    "load_site": "convert",
    "protect": "convert",
    "rebuild_head": "convert",
    "merge": "convert",
    "compare": "experiments.comparison",
    "old_pickles": "core.pickles",
}
__all__ = [
    "ContinualClassifier",
    "PlaCLAIR",
    "AdaCLAIR",
    "MasCLAIR",
    "from_tasks",
    "learn_tasks",
    "IVON",
    "federate",
    "laplace",
    "linearise",
    "remember",
    "load_site",
    "protect",
    "rebuild_head",
    "merge",
    "compare",
    "old_pickles",
]


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOME[name]}", __name__), name)
