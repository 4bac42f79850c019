"""The algebra of everything else: Gaussian sites, the structures of their precisions, and a network's curvature."""

from .gauss_newton import curvature
from .precisions import Blocks, Diagonal, Full, Kronecker, LowRank, Precision, Sum, as_precision
from .site import Site

__all__ = [
    "Site",
    "curvature",
    "Precision",
    "Diagonal",
    "Full",
    "LowRank",
    "Kronecker",
    "Sum",
    "Blocks",
    "as_precision",
]
