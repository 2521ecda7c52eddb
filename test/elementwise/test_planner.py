"""Seeded properties of the plans that copies and elementwise ops share. No kernel runs."""

import itertools
import math
import random

import pytest
import torch

import torch_tileops as tileops
from support import meta
from torch_tileops.elementwise import problem, routes
from torch_tileops.elementwise.params import Access
from torch_tileops.primitives.hardware import VECTOR_BYTES
from torch_tileops.runtime import dispatch, geometry
from torch_tileops.runtime.explanation import first_op
from torch_tileops.runtime.plan import Decline, Source

SIZES = (1, 1, 2, 3, 8, 16, 33, 64, 130)
DTYPES = (torch.int8, torch.bfloat16, torch.float32, torch.int64)


def plan_of(function, *args, arch="sm_90"):
    return dispatch.plan_call(*first_op(lambda: function(*args)), geometry.typical_gpu(arch))


def random_shape(rng):
    while math.prod(shape := rng.choices(SIZES, k=rng.randint(0, 5))) > 40_000:
        pass
    return shape


def random_view(rng, shape, dtype, device="meta", broadcasts=True):
    """Perhaps permuted, sliced, stepped, misaligned and broadcast."""
    if broadcasts and rng.random() < 0.3:
        shape = [rng.choice((1, size)) for size in shape[rng.randint(0, 1) :]]
    order, strides, stride = list(range(len(shape))), [0] * len(shape), rng.choice((1, 1, 1, 2))
    if rng.random() < 0.5:
        rng.shuffle(order)
    for dim in reversed(order):
        strides[dim] = stride
        stride = stride * shape[dim] + rng.choice((0, 0, 0, 1, 16))
    offset = rng.choice((0, 0, 1, 16))
    return torch.ones(offset + stride, dtype=dtype, device=device).as_strided(
        shape, strides, offset
    )


def offsets_of(shape, strides):
    offsets = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets[..., None] + torch.arange(size) * stride
    return offsets.flatten()


def locate(p, number):
    """The digits of each number, and its offsets."""
    offsets, digits = torch.zeros(len(number), len(p.major), dtype=torch.int64), []
    for size, multiplier, shift, strides in p.minor:
        rest = number * (multiplier % 2**32) >> shift
        assert torch.equal(rest, number // size)
        digits.append(number - rest * size)
        offsets, number = offsets + digits[-1][:, None] * torch.tensor(strides), rest
    return [*digits, number], offsets + number[:, None] * torch.tensor(p.major)


def units_of(launch):
    """For each unit: its place in its row, its offsets, and how those move along the unit."""
    config, p = launch.kernel.config, launch.params
    tile, vector = config.tile, config.vector
    covered = launch.grid * launch.block * config.units_per_thread
    assert tile or covered - launch.block * config.units_per_thread < p.count <= covered
    number = torch.arange(launch.grid if tile else p.count)
    digits, offsets = locate(p, number)

    accesses = [Access.VECTOR, *(x for x in config.accesses if x != Access.SCALAR)]
    along = torch.tensor([int(access == Access.VECTOR) for access in accesses])
    if tile is None:
        return digits[0] * vector, offsets, along
    staged, cross = torch.tensor([x == Access.STAGED for x in accesses]), torch.tensor(p.cross)
    along, down = cross.where(staged, along), cross.where(~staged, 1)
    offsets = offsets + digits[0][:, None] * tile.units * vector * cross * staged
    row = torch.arange(tile.rows).repeat_interleave(tile.units)
    column = torch.arange(tile.units).repeat(tile.rows) * vector
    offsets = offsets[:, None] + row[:, None] * down + column[:, None] * along
    live = digits[1][:, None] * tile.rows + row < p.count
    return (digits[0][:, None] * tile.units * vector + column)[live], offsets[live], along


def elements_of_one_row(launch, starts):
    """The kernel finds the row's ends by itself, so the plan only has to cover the body."""
    config, p = launch.kernel.config, launch.params
    firsts = range(-(starts[0] % config.vector), p.length - 2 * config.vector + 1, config.vector)
    covered = (launch.grid - 1) * launch.block * config.units_per_thread
    assert len(firsts) <= covered or firsts[-1] < config.vector
    assert launch.block >= 4 * config.vector
    number = torch.arange(p.length)
    along = torch.tensor([True, *(x == Access.VECTOR for x in config.accesses)])
    return number[:, None].where(along, locate(p, number)[1]) + torch.tensor(starts)


def elements_of(launch, tensors):
    """The offsets of every element that is written, in the output and in each input."""
    config, p = launch.kernel.config, launch.params
    assert launch.block <= 1024 and launch.block % 32 == 0
    references = (*p.outputs, *p.inputs)
    starts = [
        ref.offset // x.itemsize + x.storage_offset()
        for ref, x in zip(references, tensors, strict=True)
    ]
    if launch.kernel.module == routes.FLAT_KERNEL:
        return elements_of_one_row(launch, starts)
    first, offsets, along = units_of(launch)
    offsets = offsets + torch.tensor(starts)
    if config.peel:
        back = (offsets[:, 0] - first) % config.peel
        first, offsets = first - back, offsets - back[:, None] * along

    live = (first > -config.vector) & (first < p.length)
    for column, (x, access) in enumerate(zip(tensors, (None, *config.accesses), strict=True)):
        width = min(config.vector * x.itemsize, config.access_bytes)
        if column == 0 or (access == Access.VECTOR and not config.peel):
            assert not (offsets[live, column] * x.itemsize % width).any()
        elif access == Access.STAGED and not config.peel:
            assert p.cross[column] * x.itemsize % VECTOR_BYTES == 0
            assert starts[column] * x.itemsize % VECTOR_BYTES == 0
            assert p.count * x.itemsize % VECTOR_BYTES == 0
    assert config.peel or p.length % config.vector == 0

    step = torch.arange(config.vector)
    exists = (first[:, None] + step >= 0) & (first[:, None] + step < p.length)
    elements = (offsets[:, None] + step[:, None] * along)[exists]
    assert (elements - torch.tensor(starts)).max() < routes.MAX_ELEMENTS
    return elements


def check_coverage(plan, tensors):
    found = torch.cat([elements_of(launch, tensors) for launch in plan.launches])
    views = [x.expand(tensors[0].shape) for x in tensors]
    expected = torch.stack([offsets_of(x.shape, x.stride()) + x.storage_offset() for x in views], 1)
    assert torch.equal(found[found[:, 0].argsort()], expected[expected[:, 0].argsort()])


@pytest.mark.parametrize("limit", [routes.MAX_ELEMENTS, 3000])
@pytest.mark.parametrize("route", [None, *routes.ROUTES])
def test_each_element_is_written_once_from_the_right_inputs(route, limit, monkeypatch):
    monkeypatch.setattr(routes, "MAX_ELEMENTS", limit)
    rng, served = random.Random(0), 0
    for _ in range(150):
        shape, arch = random_shape(rng), rng.choice(("sm_90", "sm_100"))
        a, b = (random_view(rng, shape, rng.choice(DTYPES)) for _ in range(2))
        dst = random_view(rng, shape, torch.float16, broadcasts=False)
        with tileops.mode("force", route=route):
            product = plan_of(tileops.mul, a, b, arch=arch)
            copy = plan_of(tileops.copy_, dst, a, arch=arch)
        if not isinstance(product, Decline):
            (size, strides, dtype), *_ = product.outputs
            check_coverage(product, [meta(1, dtype=dtype).new_empty_strided(size, strides), a, b])
        if not isinstance(copy, Decline):
            assert copy.launches[0].params.outputs[0].source == Source.ARGUMENT_ADDRESS
            check_coverage(copy, [dst, a])
        served += sum(not isinstance(plan, Decline) for plan in (product, copy))
    assert served == 300 if route in (None, "strided") else served >= 5


def test_division_by_multiplication_holds_up_to_the_largest_number():
    rng = random.Random(0)
    for size in (1, 2, 3, 7, 2**16 + 1, 2**30 + 1, *(rng.randrange(1, 2**31) for _ in range(200))):
        axis = problem.axis(size, ())
        assert -(2**31) <= axis.multiplier < 2**31
        last = (2**31 - 1) // size * size
        for number in (size - 1, size, last - 1, last, 2**31 - 1):
            assert number * (axis.multiplier % 2**32) >> axis.shift == number // size


def test_results_have_eagers_strides():
    def chain(a, b):
        return torch.where(a > 0, torch.exp(b), a * 2)

    pairs = [(tileops.add, torch.add), (tileops.pointwise(chain), chain)]
    pairs += [(lambda a, _: tileops.clone(a), lambda a, _: a.clone())]
    rng = random.Random(0)
    for _ in range(300):
        shape = random_shape(rng)
        a, b = (random_view(rng, shape, torch.float32, "cpu") for _ in range(2))
        for ours, eager in pairs:
            (size, strides, _), wanted = plan_of(ours, a, b).outputs[0], eager(a, b)
            assert size == wanted.shape
            assert all(
                n == 1 or s == t for n, s, t in zip(size, strides, wanted.stride(), strict=True)
            )


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "lt", "logical_or", "swiglu"])
def test_dtypes_are_eagers_and_its_errors_are_declined(name):
    eager = getattr(torch, name, lambda a, b: torch.nn.functional.silu(a) * b)
    dtypes = (torch.bool, torch.uint8, *DTYPES, torch.float16, torch.float64)
    tensors = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (2,))]
    numbers = [] if name in ("logical_or", "swiglu") else [True, 2, 2.5]
    for a, b in itertools.product(tensors, tensors + numbers):
        plan = plan_of(getattr(tileops, name), a, b)
        try:
            dtype = eager(a, b).dtype
        except RuntimeError:
            assert isinstance(plan, Decline)
        else:
            assert plan.outputs[0].dtype == dtype


def test_the_number_of_kernels_does_not_grow_with_the_shapes():
    def kernels(function, views):
        return {launch.kernel for x in views for launch in plan_of(function, x).launches}

    assert len(kernels(tileops.exp, [meta(n) for n in (*range(1, 1000), 2**30, 2**33 + 1)])) == 2
    assert len(kernels(lambda x: tileops.add(x, x[0]), [meta(9, n) for n in range(2, 1000)])) == 3
    assert len(kernels(tileops.contiguous, [meta(n, 256).t() for n in range(2, 1000)])) <= 7
