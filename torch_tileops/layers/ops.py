"""Importing this declares the layers as `torch.ops.tileops.*`."""

from . import head_loss, rope

__all__ = ["head_loss", "rope"]
