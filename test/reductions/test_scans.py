"""`cumsum` on each route, forward and backward."""

import math
import random

import pytest
import torch

import torch_tileops as tileops
from support import FLOATS, meta, offset_copy
from support.accuracy import assert_same, check_accuracy
from torch_tileops.runtime import dispatch, modes
from torch_tileops.runtime.geometry import TYPICAL_GPUS
from torch_tileops.runtime.registry import OPS

SHAPES = [
    ((300, 7), 1, "row"),
    ((33, 64), 1, "row"),
    ((5, 4096), 1, "row"),
    ((3, 20011), 1, "row"),
    ((3, 20011), 1, "xcta"),
    ((2**21 + 5,), 0, "xcta"),
    ((3, 2048), 0, "column"),
    ((6, 301, 72), 1, "column"),
    ((20011, 3), 0, "column"),
    ((9000, 40), 0, "column"),
    ((40, 300), 1, "column"),
]
each_shape = pytest.mark.parametrize(("shape", "dim", "route"), SHAPES, ids=str)


def small_integers(shape, dtype, device):
    """Their sums are exact in float32, in any order."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


@each_shape
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
def test_sums_and_gradients_are_rounded_once(shape, dim, route, dtype, gpu):
    for offset in (0, 1):
        x, grad = (offset_copy(small_integers(shape, dtype, gpu), offset) for _ in range(2))
        with tileops.mode("force", route=route):
            y = tileops.cumsum(x.requires_grad_(), dim)
            (got,) = torch.autograd.grad(y, x, grad)
        wanted = x.double().cumsum(dim), grad.double().flip(dim).cumsum(dim).flip(dim)
        assert_same((y, got), [each.to(dtype) for each in wanted])


@each_shape
def test_integers_widen_or_wrap_as_in_eager(shape, dim, route, gpu):
    x = torch.randint(-(2**62), 2**62, shape, device=gpu)
    with tileops.mode("force", route=route):
        for given, dtype in ((x, None), (x > 0, None), (x.int(), torch.int32), (x, torch.int8)):
            assert_same(tileops.cumsum(given, dim, dtype=dtype), given.cumsum(dim, dtype=dtype))


@each_shape
def test_it_is_accurate_and_repeats_its_bits(shape, dim, route, gpu):
    x = torch.randn(shape, device=gpu)
    with tileops.mode("force", route=route):
        for given in (x, x.abs()):
            check_accuracy(tileops.cumsum, torch.cumsum, given, dim)
        first = tileops.cumsum(x, dim)
        assert all(torch.equal(tileops.cumsum(x, dim), first) for _ in range(5))


@each_shape
def test_infinity_and_nan_reach_only_later_sums(shape, dim, route, gpu):
    x = small_integers(shape, torch.float32, gpu)
    x.select(dim, shape[dim] // 3).fill_(math.inf)
    x.select(dim, 2 * shape[dim] // 3).fill_(-math.inf)
    with tileops.mode("force", route=route):
        assert_same(tileops.cumsum(x, dim), x.cumsum(dim))


def test_elements_are_rounded_to_a_narrower_dtype_first(gpu):
    x = torch.tensor([257.0, -256.0], device=gpu)
    assert tileops.cumsum(x, 0, dtype=torch.bfloat16).tolist() == [256, 0]


def test_any_byte_but_zero_counts_once(gpu):
    data = torch.randint(4, (9, 1000), dtype=torch.uint8, device=gpu) * 64
    assert_same(tileops.cumsum(data.view(torch.bool), axis=1), (data != 0).cumsum(1))


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(2, 2**16, 2**15 + 8), (1, 2**32 + 8, 1)], ids=str)
def test_more_than_2_to_the_32_elements(shape, gpu):
    y = tileops.cumsum(torch.ones(shape, dtype=torch.uint8, device=gpu), 1, dtype=torch.uint8)
    wanted = torch.arange(shape[1] - 999, shape[1] + 1, device=gpu).to(torch.uint8)
    assert (y[:, -1000:] == wanted[:, None]).all()


def test_one_long_vector_is_left_to_eager_unless_its_bits_would_vary():
    floats, integers = meta(2**26), meta(2**26, dtype=torch.int64)
    calls = (tileops.cumsum, floats), (torch.cumsum, floats), (tileops.cumsum, integers)
    reasons = [tileops.explain(*call, 0, arch="sm_90").reason for call in calls]
    assert reasons[0] is None and all("read it twice" in reason for reason in reasons[1:])


@pytest.mark.parametrize("arch", [80, 90, 120])
def test_every_plan_covers_its_tensor_and_has_a_thread_for_each_part(arch):
    draw = random.Random(arch)
    for _ in range(500):
        shape = [draw.choice((1, 8)) * int(2 ** draw.uniform(0, n)) for n in (6, 20, 6)]
        x, dim = meta(*shape, dtype=draw.choice(FLOATS)), draw.randrange(3)
        args = OPS["cumsum"], (x, dim, None), TYPICAL_GPUS[arch], modes.Mode("force")
        *earlier, launch = dispatch.plan_call(*args).launches
        p, config = launch.params, launch.kernel.config
        depth = 1 << p.lanes_shift - p.width_shift
        along = config.vector if launch.kernel.name.endswith("row") else 1
        assert p.parts * p.tiles * depth * config.pieces * along >= shape[dim]
        assert p.parts <= depth and len(earlier) == (p.parts > 1)
        side_by_side = launch.grid // p.parts * launch.block // depth * config.vector // along
        assert side_by_side >= x.numel() // shape[dim]
        assert 1 << p.lanes_shift <= 32 or 1 << p.lanes_shift == launch.block
