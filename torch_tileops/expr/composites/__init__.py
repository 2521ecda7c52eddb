"""PyTorch's functions in terms of simpler ones, with its arguments. The tracer runs these.

A function need not check its arguments, since the tracer also tries PyTorch's on tiny tensors.
"""

from . import elements, losses, rows
from .table import COMPOSITES

__all__ = ["COMPOSITES", "elements", "losses", "rows"]
