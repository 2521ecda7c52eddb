"""`group_norm`: called directly, inside `fuse`, and under `enable`."""

import math
import random
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import torch_tileops as tileops
from support import FLOATS, meta, offset_copy
from support.accuracy import check_accuracy
from support.fused import check_fused, with_gradients
from support.ptx import instructions, ptx_of
from support.serving import serving
from torch_tileops.rowwise.groups.params import THREADS
from torch_tileops.rowwise.groups.tiling import Planes
from torch_tileops.runtime.geometry import TYPICAL_GPUS

BF16 = torch.bfloat16
SHAPES = [
    ((2, 320, 16, 24), 32),
    ((3, 66, 7, 9), 2),
    ((1, 12, 130, 130), 1),
    ((70, 64, 2, 2), 32),
    ((2, 64, 5, 6, 4), 64),
    ((9, 640, 32, 32), 32),
    ((2, 200, 8, 8), 20),
]
each_layout = pytest.mark.parametrize("is_last", [False, True], ids=["contiguous", "last"])


def image(shape, device, dtype=BF16, is_last=False):
    x = (torch.randn(shape, device=device) * 2 + 1).to(dtype)
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x).requires_grad_()


def operands(shape, device, dtype=BF16, is_last=False):
    return image(shape, device, dtype, is_last), *[image(shape[1:2], device, dtype) for _ in "wb"]


def explained(*args):
    with tileops.mode("force"):
        return tileops.explain(*args, arch="sm_90")


def check(groups, *args, ours=tileops.group_norm):
    def step(function):
        return partial(with_gradients, lambda x, *affine: function(x, groups, *affine))

    check_accuracy(step(ours), step(F.group_norm), *args)


@each_layout
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize(("shape", "groups"), SHAPES, ids=str)
def test_values_and_gradients_are_accurate(shape, groups, dtype, is_last, gpu):
    check(groups, *operands(shape, gpu, dtype, is_last))


@each_layout
def test_a_direct_call_keeps_the_layout_in_the_gradient_too(is_last, device):
    x, weight, bias = operands((2, 16, 5, 8), device, is_last=is_last)
    y, dx, *_ = with_gradients(
        lambda *args: tileops.group_norm(args[0], 4, *args[1:]), x, weight, bias
    )
    assert y.stride() == dx.stride() == x.stride()


@each_layout
def test_under_enable_the_strides_are_eagers(is_last, gpu):
    x, weight, bias = operands((4, 64, 9, 8), gpu, is_last=is_last)
    with serving("group_norm"):
        y = F.group_norm(x, 8, weight, bias)
    with serving("group_norm"):
        ours = y, *torch.autograd.grad(y, (x, weight, bias), x.detach())
    y = F.group_norm(x, 8, weight, bias)
    eager = y, *torch.autograd.grad(y, (x, weight, bias), x.detach())
    assert [each.stride() for each in ours] == [each.stride() for each in eager]
    for got, wanted in zip(ours, eager, strict=True):
        assert (got.float() - wanted.float()).norm() < 0.02 * wanted.float().norm()


@each_layout
@pytest.mark.parametrize("size", [64, 512])
def test_the_variance_does_not_cancel(size, is_last, gpu):
    x = image((2, 16, size, size), gpu, torch.float32, is_last).detach()
    check(4, (x + 1e4).requires_grad_())
    x[:, ::4, 0, 0] = 300
    check(4, x.requires_grad_())
    assert not tileops.group_norm(torch.full_like(x, 0.3), 4).any()


@each_layout
def test_a_nan_stays_in_its_group(is_last, gpu):
    x = image((2, 24, 5, 7), gpu, is_last=is_last).detach()
    x[1, 5, -1, -1] = torch.nan
    assert tileops.group_norm(x, 8).isnan().flatten(2).all(2).nonzero().tolist() == [
        [1, channel] for channel in (3, 4, 5)
    ]


def test_misaligned_sliced_and_expanded_tensors_are_served(gpu):
    x, weight, bias = operands((3, 32, 8, 8), gpu)
    views = offset_copy(x.detach(), 1), x[..., :5], x[:, :, ::2], x[:1].expand_as(x), x.mT
    for view in views:
        check(4, view.detach().requires_grad_(), weight, bias)

    def summed(function):
        return lambda *args: torch.autograd.grad(function(args[0], 4, *args[1:]).sum(), args[2])

    check_accuracy(summed(tileops.group_norm), summed(F.group_norm), x, weight, bias)


@pytest.mark.cuda
@each_layout
def test_more_than_two_billion_elements(is_last, gpu):
    x = image((1, 64, 256, 256), gpu, is_last=is_last).detach()
    many = x.expand(513, -1, -1, -1).clone()
    many[-1] = -x[0]
    torch.testing.assert_close(tileops.group_norm(many, 8)[-1:], -tileops.group_norm(x, 8))


def block(x, weight, bias, time, modulation, gate):
    """As in a diffusion model: a time embedding ahead of the norm, and a modulation after it."""
    scale, shift = modulation[:, :, None, None].chunk(2, 1)
    y = tileops.group_norm(x + time[:, :, None, None], 4, weight, bias)
    return F.silu(y * (1 + scale) + shift) * gate


@each_layout
@pytest.mark.parametrize("shape", [(3, 24, 6, 8), (1, 24, 5, 7), (3, 4, 6, 8)], ids=str)
def test_a_fused_function_takes_steps_before_and_after_the_norm(shape, is_last, graphs):
    (samples, channels, *pixels), dtype = shape, torch.float32
    others = (samples, channels), (samples, 2 * channels), (samples, 1, *pixels)
    args = *operands(shape, graphs, dtype, is_last), *[image(s, graphs, dtype) for s in others]
    assert explained(tileops.fuse(block), *args).route == "split"
    check_fused(block, *args, slack=8)
    assert tileops.fuse(block)(*args).stride() == block(*args).stride()


@pytest.mark.parametrize("affine", [False, True])
def test_pytorchs_module_fuses_with_an_in_place_activation(affine, graphs):
    norm = torch.nn.GroupNorm(4, 24, affine=affine, device=graphs, dtype=BF16)
    x = image((3, 24, 6, 8), graphs, is_last=graphs != "cpu")

    def function(x):
        return F.silu(norm(x), inplace=True)

    assert explained(tileops.fuse(function), x).route == "split"
    ours, eager = (with_gradients(f, x) for f in (tileops.fuse(function), function))
    torch.testing.assert_close(ours, eager, rtol=0.02, atol=0.03)
    assert ours[0].stride() == eager[0].stride()


def test_a_fused_norm_has_a_second_derivative(graphs):
    def function(x, weight, bias):
        return F.silu(F.group_norm(x, 4, weight, bias))

    def second(function, *args):
        first = torch.autograd.grad(function(*args).square().sum(), args, create_graph=True)
        return torch.autograd.grad(sum(y.square().sum() for y in first), args)

    args = operands((2, 8, 3, 5), graphs, torch.float32)
    wanted = second(function, *args)
    torch.testing.assert_close(second(tileops.fuse(function), *args), wanted, rtol=1e-3, atol=0.01)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: F.group_norm(x, 4).softmax(-1), "another kind of reduction"),
        (lambda x: F.group_norm(F.group_norm(x, 4), 2), "another kind of reduction"),
        (lambda x: F.group_norm(x, 4).mean(), "another kind of reduction"),
    ],
)
def test_other_reductions_beside_it_run_as_plain_pytorch(function, words):
    assert words in explained(tileops.fuse(function), meta(2, 8, 4, 4)).reason


def test_silu_adds_no_launch_and_both_layouts_read_vectors():
    weight, fused = meta(64), tileops.fuse(lambda x, w: F.silu(tileops.group_norm(x, 32, w, w)))
    for size in (8, 512):
        for x in (meta(2, 64, size, size), meta(2, size, size, 64).movedim(3, 1)):
            plans = [explained(fused, x, weight)]
            plans.append(explained("group_norm", x, 32, weight, weight))
            assert [str(plan).count("threads") for plan in plans] == [3, 3]
    assert "v4" in instructions(ptx_of(fused, x, weight), "st.global")


@pytest.mark.parametrize("arch", [80, 90])
def test_ctas_cover_every_channel_and_no_split_is_empty(arch):
    draw, gpu = random.Random(0), TYPICAL_GPUS[arch]
    for _ in range(2000):
        groups, depth, pixels = (int(2 ** draw.uniform(0, bits)) for bits in (6, 7, 14))
        is_last = draw.random() < 0.5
        vector = math.gcd(8, groups * depth if is_last else pixels)
        planes = Planes(draw.randint(1, 9), groups, depth, pixels, is_last, vector, 2)
        tiling = planes.tiling(gpu, 4)
        width = tiling.lanes * vector if is_last else THREADS // tiling.lanes
        assert tiling.blocks * width >= groups * depth
        assert (tiling.splits - 1) * tiling.step < pixels
