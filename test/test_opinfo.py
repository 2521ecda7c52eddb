"""Every op against eager, on PyTorch's own samples."""

import re
from dataclasses import fields
from functools import partial

import pytest
import torch

from support import KERNEL_DEVICE
from support.entries import ENTRIES, assert_close, each_entry
from support.opinfo import Entry, check_same_error, check_samples
from torch_tileops.runtime.registry import OPS

# Without a GPU the samples test the arguments and the gradient formulas, for which two dtypes do.
CASES = [
    pytest.param(entry, dtype, id=f"{entry.name}-{str(dtype).removeprefix('torch.')}")
    for entry in ENTRIES
    for dtype in entry.dtypes
    if KERNEL_DEVICE or dtype in (torch.float32, entry.dtypes[-1])
]


def test_every_registered_op_has_an_entry():
    covered = {name for entry in ENTRIES for name in (entry.name, *entry.private_ops)}
    declared = {op.name for op in OPS.values() if not re.search("_[0-9a-f]{16}$", op.name)}
    assert declared <= covered


@pytest.mark.parametrize(("entry", "dtype"), CASES)
def test_samples_agree_with_eager_and_reach_a_kernel(entry, dtype, device, record_property):
    served, total = check_samples(entry, device, dtype)
    if KERNEL_DEVICE:
        record_property("opinfo", (entry.name, served, total))
        assert served >= 0.95 * total


@each_entry
def test_bad_arguments_raise_what_eager_raises(entry, device):
    calls = list(entry.bad_calls(device))
    assert calls
    for args, kwargs in calls:
        check_same_error(entry, args, kwargs)


def broken(name, change):
    """An entry whose op has its result changed."""
    (entry,) = [entry for entry in ENTRIES if entry.name == name]
    kind = type("Broken", (Entry,), {"ours": staticmethod(partial(change, entry.ours))})
    return kind(**{field.name: getattr(entry, field.name) for field in fields(entry)})


def test_the_samples_notice_an_error_of_a_few_roundings(device):
    entry = broken("exp", lambda op, x: op(x) * (1 + 6e-7))
    with pytest.raises(AssertionError, match="allowed"):
        check_samples(entry, device, torch.float32)


def test_the_bad_calls_notice_an_op_that_takes_anything(device):
    entry = broken("softmax", lambda op, x, dim: torch.zeros(()))
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        test_bad_arguments_raise_what_eager_raises(entry, device)


def test_one_wrong_row_among_many_is_noticed():
    right = torch.ones(70_000, 10)
    for wanted in (right, right[:, 0]):
        with pytest.raises(AssertionError, match="a row is off"):
            assert_close(wanted.index_fill(0, torch.tensor(69_999), 0), wanted)
