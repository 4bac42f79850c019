"""Uncertainty for your own network."""

from .conversion import convert
from .linearisation import linearise
from .posterior import laplace

__all__ = ["convert", "laplace", "linearise"]
