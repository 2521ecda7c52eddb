"""Importing this declares the row ops as `torch.ops.tileops.*`."""

from . import cross_entropy, norms, quantize, softmax
from .groups import ops as groups

__all__ = ["cross_entropy", "groups", "norms", "quantize", "softmax"]
