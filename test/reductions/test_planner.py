"""Seeded property tests: what the kernels rely on holds for any geometry, on any GPU."""

import random

import pytest
import torch

import torch_tileops as tileops
from support import meta
from torch_tileops.cli.precompile import kernels_of
from torch_tileops.primitives.convert import ELEMENT_TYPES
from torch_tileops.primitives.hardware import MAX_THREADS
from torch_tileops.reductions import params, problem, samples, traits
from torch_tileops.reductions.scans.planner import cumsum
from torch_tileops.runtime.geometry import TYPICAL_GPUS, Geometry, Target, geometry_of
from torch_tileops.runtime.plan import Plan

DTYPES = (torch.bool, torch.bfloat16, torch.float32, torch.int64)


def draw_view(draw, most):
    """A permuted, sliced and expanded view of about `most` elements or fewer."""
    rank = draw.randint(1, 4)
    shape = [1] * rank
    for dim in draw.sample(range(rank), rank):
        size = int((most / torch.Size(shape).numel()) ** draw.random())
        shape[dim] = max(draw.choice([size, size // 16 * 16]), 1)
    x = meta(*shape, dtype=draw.choice(DTYPES), offset=draw.choice([0, 0, draw.randrange(16)]))
    if draw.random() < 0.4:
        dim = draw.randrange(rank)
        window = slice(min(draw.randrange(2), shape[dim] - 1), None, draw.randint(1, 2))
        x = x[(slice(None),) * dim + (window,)]
    if draw.random() < 0.1:
        x = x[:1].expand(3, *x.shape[1:])
    return x.permute(draw.sample(range(rank), rank)) if draw.random() < 0.4 else x


def draw_plan(draw, most):
    x = geometry_of(draw_view(draw, most))
    dims = draw.sample(range(len(x.shape)), draw.randint(1, len(x.shape)))
    gpu = draw.choice(list(TYPICAL_GPUS.values()))
    target = Target(gpu, route=draw.choice([None, None, "row", "xcta", "column"]))
    plan = problem.accumulate("sum", "SumOps", target, x, dims, False, None)
    assert isinstance(plan, Plan)
    return gpu, x, dims, plan


def grid_of(sizes, strides):
    offsets = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(sizes, strides, strict=True):
        offsets = offsets[..., None] + torch.arange(size) * stride
    return offsets.flatten()


def axes_read_by(plan):
    """The axes that the first launch walks, as its parameters describe them."""
    launch = plan.launches[0]
    source, outer = launch.params.source, launch.params.source.outer
    # The kernels look at no minor axis if the first is a spare one.
    assert outer.minor[0].size > 1 or all(axis.size == 1 for axis in outer.minor)
    major = outer.count // torch.Size(axis.size for axis in outer.minor).numel()
    axes = [*outer.minor, (major, outer.stride, outer.out_stride), (source.length, source.step, 0)]
    if plan.route == "column":
        axes.append((launch.kernel.config.column_vector, 1, launch.params.column_out_stride))
    return axes


def test_every_element_reaches_its_own_result_once():
    draw = random.Random(0)
    for _ in range(1500):
        _, x, dims, plan = draw_plan(draw, 20_000)
        results = torch.Size(plan.outputs[0].shape).numel()
        sizes, strides, out_strides = zip(*axes_read_by(plan), strict=True)
        read = grid_of(sizes, strides) * results + grid_of(sizes, out_strides) % results

        kept = iter(plan.outputs[0].strides)
        out_strides = [0 if dim in dims else next(kept) for dim in range(len(x.shape))]
        wanted = grid_of(x.shape, x.strides) * results + grid_of(x.shape, out_strides)
        assert torch.equal(read.sort().values, wanted.sort().values), (x, dims)


@pytest.mark.parametrize("planner", ["sum", "cumsum"])
def test_an_axis_that_is_one_vector_long_hides_no_other_from_the_kernel(planner):
    x, target = geometry_of(meta(5, 7, 30, 8)[:, :6]), Target(TYPICAL_GPUS[90])
    if planner == "sum":
        plan = problem.accumulate("sum", "SumOps", target, x, [2], False, None)
    else:
        plan = cumsum(target, x, 2, None)
    outer = plan.launches[0].params.source.outer
    assert (outer.minor[0][:2], outer.stride, outer.count) == ((6, 240), 1680, 30)


def test_vectors_are_aligned_and_threads_cover_the_input():
    draw = random.Random(1)
    for _ in range(5000):
        _, x, _, plan = draw_plan(draw, 2**33)
        launch = plan.launches[0]
        config, p = launch.kernel.config, launch.params
        lanes, positions = 1 << p.shift, p.source.outer.count
        *others, (length, step, _) = axes_read_by(plan)
        if config.variant != "scalar" and length > 1:
            assert step == 1
        if config.variant == "aligned":
            vector = config.column_vector if plan.route == "column" else config.row_vector
            assert x.misalignment % (vector * x.dtype.itemsize) == 0 and length % vector == 0
            assert all(stride % vector == 0 for size, stride, _ in others if size > 1)
        if config.variant == "peeled":
            assert lanes >= config.row_vector

        if plan.route == "column":
            assert launch.block == params.COLUMN_THREADS and launch.grid % p.splits == 0
            assert launch.grid // p.splits * lanes * config.column_units >= positions
        elif plan.route == "xcta":
            assert (launch.grid, launch.block) == (positions * p.splits, lanes)
        else:
            assert launch.grid * launch.block >= positions * lanes


def test_launch_limits_and_scratch_sizes_are_kept():
    draw = random.Random(2)
    for _ in range(5000):
        gpu, _, _, plan = draw_plan(draw, 2**28)
        for launch in plan.launches:
            lanes = 1 << launch.params.shift
            assert 0 < launch.grid < 2**31 and launch.grid % launch.cluster == 0
            assert 32 <= launch.block <= MAX_THREADS and launch.block % lanes == 0
            assert launch.cluster <= gpu.max_cluster and launch.cluster.bit_count() == 1
        state_bytes = problem.state_bytes(plan.launches[0].kernel.config)
        *sinks, last = [launch.params.sink for launch in plan.launches]
        end = 0
        for _, scratch, slots, *_ in sinks:
            assert end <= scratch.offset < end + 128 and scratch.offset % 128 == 0
            end = scratch.offset + slots * state_bytes
        assert last.slots == 0 and sum(buffer.shape[0] for buffer in plan.scratch) == end


def test_few_rows_need_one_mib_of_scratch_and_no_copy():
    draw = random.Random(3)
    for _ in range(2000):
        rows, length = draw.randint(1, 256), int(2 ** draw.uniform(0, 32))
        x = Geometry((rows, length), (length, 1), torch.float16, 2 * draw.randrange(16))
        target = Target(draw.choice(list(TYPICAL_GPUS.values())))
        plan = problem.moments("var", "VarOps", target._replace(force=True), x, 1, None, False)
        assert sum(buffer.shape[0] for buffer in plan.scratch) <= 2**20
        assert plan.launches[0].params.source.x == x.address


@pytest.mark.parametrize("dtype", samples.DTYPES, ids=str)
def test_the_planner_knows_each_traits_state(dtype):
    specs = kernels_of("reductions", TYPICAL_GPUS[90], [dtype])
    for config in {spec.config for spec in specs if ".scans." not in spec.module}:
        trait = getattr(traits, config.trait)(acc=ELEMENT_TYPES[config.acc])
        assert problem.state_bytes(config) == sum(type(x).width // 8 for x in trait.identity())
        assert trait.has_index == (config.trait in problem.INDEXED)


@pytest.mark.parametrize(
    ("shape", "dim", "route"),
    [
        ((1, 65537), 1, "xcta"),
        ((1, 64), 1, "row"),
        ((4096, 50257), 1, "row"),
        ((999, 64), 0, "column"),
    ],
)
def test_the_route_follows_the_shape(shape, dim, route):
    assert tileops.explain("sum", meta(*shape), dim, arch="sm_90").route == route
