"""Fused ops over the last dimension, with fused backward."""
