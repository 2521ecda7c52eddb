"""The kernels that the benchmark times keep their values in registers. It needs no GPU."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_tileops as tileops
from benchmarks.kernels import all_cases
from fuzz.guards import Planning
from support.ptx import stack_bytes
from torch_tileops.runtime.geometry import TYPICAL_GPUS

KNOWN = {"fuse_modulate_rows": 32, "linear_cross_entropy_joint_rows": 8}
"""Bytes. More registers would leave room for fewer threads, which cost `modulate` 8%."""


def kernels_of(function, *args):
    with tileops.mode("force"), Planning(TYPICAL_GPUS[90]) as planning:
        results = [y for y in tree_leaves(function(*args)) if y.requires_grad]
        torch.autograd.backward(results, [torch.empty_like(y) for y in results])
    assert planning.kernels
    return planning.kernels


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_no_tuned_kernel_spills(case):
    specs = kernels_of(case.ours, *case.inputs("meta"))
    spills = {spec.name: stack_bytes(spec) for spec in specs}
    assert {name: size for name, size in spills.items() if size > KNOWN.get(name, 0)} == {}


def test_a_spill_is_noticed():
    (spec,) = kernels_of(tileops.softmax, torch.empty(4096, 2**15, device="meta"), -1)
    crammed = spec._replace(config=spec.config._replace(pieces=16, ahead=16))
    assert stack_bytes(crammed) > stack_bytes(spec) == 0
