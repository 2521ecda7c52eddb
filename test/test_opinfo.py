"""Every op against eager, on PyTorch's own samples."""

import pytest
import torch

from support import KERNEL_DEVICE
from support.entries import ENTRIES
from support.opinfo import check_same_error, check_samples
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
    assert {op.name for op in OPS.values() if not op.name.startswith("_pointwise_")} <= covered


@pytest.mark.parametrize(("entry", "dtype"), CASES)
def test_samples_agree_with_eager_and_reach_a_kernel(entry, dtype, device, record_property):
    served, total = check_samples(entry, device, dtype)
    if KERNEL_DEVICE:
        record_property("opinfo", (entry.name, served, total))
        assert served >= 0.95 * total


@pytest.mark.parametrize("entry", [e for e in ENTRIES if e.namesake], ids=lambda entry: entry.name)
def test_bad_arguments_raise_what_eager_raises(entry, device):
    for args, kwargs in entry.bad_calls(device):
        check_same_error(entry, args, kwargs)
