"""A quick run of the fuzzer."""

import contextlib

import pytest
import torch

import torch_tileops as tileops
from fuzz.cases import run_alone, run_case, run_plain, run_plain_alone
from fuzz.draws import DRAWS, Draw
from fuzz.guards import Guarded, Planning
from fuzz.plain import PLAIN
from support import as_tuple
from support.entries import each_entry
from torch_tileops.runtime import kernels
from torch_tileops.runtime.geometry import TYPICAL_GPUS


@each_entry
def test_random_calls_agree_with_eager(entry, gpu):
    guarded = Guarded()
    assert sum(run_case(entry, seed, gpu, guarded) for seed in range(6)) and guarded.kernels


@each_entry
def test_every_op_has_varied_draws_that_eager_takes(entry):
    layouts = set()
    for seed in range(8):
        args, kwargs = DRAWS[entry.name](Draw(seed, "cpu", 256, ()), entry.name, entry.dtypes[0])
        for result in as_tuple(entry.eager(*args, **kwargs)):
            assert result.numel()
        layouts.add((args[0].shape, args[0].stride()))
    assert len(layouts) > 4


@each_entry
def test_a_case_of_every_op_compiles(entry):
    planning = Planning(TYPICAL_GPUS[90])
    for seed in range(10):
        with contextlib.suppress(tileops.Declined):
            run_alone(entry, seed, "meta", planning, 256)
    assert kernels.binary(min(planning.kernels, key=repr), 90, entry.name).cubin


@pytest.mark.parametrize("name", PLAIN)
def test_random_calls_under_enable_agree_with_eager(name, gpu):
    assert sum(run_plain(name, seed, gpu, Guarded()) for seed in range(12))


@pytest.mark.parametrize("name", PLAIN)
def test_a_call_of_every_kind_under_enable_compiles(name):
    planning = Planning(TYPICAL_GPUS[90])
    for seed in range(4):
        run_plain_alone(name, seed, "meta", planning, 256)
    assert kernels.binary(min(planning.kernels, key=repr), 90, name).cubin


def test_a_stray_write_is_noticed(gpu):
    with Guarded() as guarded:
        result = tileops.sum(torch.ones(3, 5, device=gpu), 1)
    result.as_strided([4], [1]).zero_()
    with pytest.raises(AssertionError, match="guard byte"):
        guarded.check()
