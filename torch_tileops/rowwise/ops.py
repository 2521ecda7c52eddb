"""Importing this declares the row ops as `torch.ops.tileops.*`."""

from . import cross_entropy, linear_cross_entropy, norms, quantize, rope, softmax

__all__ = ["cross_entropy", "linear_cross_entropy", "norms", "quantize", "rope", "softmax"]
