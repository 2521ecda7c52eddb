"""Blocks in which `enable` must serve an op."""

import contextlib

import torch_tileops as tileops


@contextlib.contextmanager
def serving(op, is_served=True, include=None):
    """Fails unless the block launches a kernel of `op`. If not `is_served`, it does nothing."""
    if not is_served:
        yield
        return
    before = tileops.stats()[op].launches
    with tileops.enable(include or op):
        yield
    assert tileops.stats()[op].launches > before, f"{op} was left to eager"
