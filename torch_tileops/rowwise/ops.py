"""Importing this declares the row ops as `torch.ops.tileops.*`."""

from . import cross_entropy, norms, quantize, softmax

__all__ = ["cross_entropy", "norms", "quantize", "softmax"]
