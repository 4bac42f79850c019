"""Your own network: its uncertainty, and how it keeps learning."""

from .conversion import convert
from .heads import rebuild_head
from .linearisation import linearise
from .merging import merge
from .posterior import laplace
from .protecting import protect
from .remembering import load_site, remember

__all__ = ["convert", "laplace", "linearise", "remember", "load_site", "protect", "rebuild_head", "merge"]
