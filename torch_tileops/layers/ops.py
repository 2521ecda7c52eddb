"""Importing this declares the layers as `torch.ops.tileops.*`."""

from . import heads, rope

__all__ = ["heads", "rope"]
