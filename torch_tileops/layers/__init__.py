"""Ops that are put together from several families, or that fit none."""
