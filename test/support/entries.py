"""The OpInfo-style entries of all families, and a typical call of each."""

import runpy

import pytest
import torch

from . import ROOT, as_tuple
from .opinfo import maker

ENTRIES = [
    entry
    for path in sorted(ROOT.glob("test/*/opinfo_entries.py"))
    for entry in runpy.run_path(str(path))["ENTRIES"]
]
each_entry = pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)


def maker_for(entry, device, dtype=torch.float32):
    return maker(device, dtype if dtype in entry.dtypes else entry.dtypes[0], low=0.5, high=2)


def resized_example(entry, device, length):
    """The size of the first dimension is replaced wherever it occurs."""
    make = maker_for(entry, device)
    leading = entry.example(make)[0][0].shape[0]
    return entry.example(
        lambda *shape, **options: make(*(length if n == leading else n for n in shape), **options)
    )


def example(entry, device, dtype=torch.float32):
    """Our op and eager's as functions of the first argument, and a value for it."""
    (x, *rest), kwargs = entry.example(maker_for(entry, device, dtype))
    return (
        lambda x: entry.ours(x, *rest, **kwargs),
        lambda x: entry.eager(x, *rest, **kwargs),
        x,
    )


def assert_close(ours, eager):
    """Each row is the right one. Accuracy is for test_opinfo. A vector has a value for each row."""
    for got, wanted in zip(as_tuple(ours), as_tuple(eager), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        got, wanted = (x.double() if x.dim() > 1 else x.double().view(-1, 1) for x in (got, wanted))
        errors, sizes = (got - wanted).norm(dim=-1), wanted.norm(dim=-1)
        # A row whose terms cancel is measured against the others.
        allowed = 0.02 * torch.maximum(sizes, 0.25 * sizes.mean()) + 1e-5
        assert (errors <= allowed).all(), f"a row is off by {(errors / allowed).max():.3g} x 2%"
