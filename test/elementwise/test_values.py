"""Each op's values: over the whole range, with scalars, and in every layout."""

import math
from functools import partial

import numpy
import pytest
import torch
from torch.nn import functional

import torch_tileops as tileops
from support import FLOATS, offset_copy
from support.accuracy import assert_accurate, assert_same, check_accuracy, to_float64

PRECISE = {
    **{
        name: getattr(torch, name)
        for name in ["exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid"]
    },
    "silu": functional.silu,
    "gelu": functional.gelu,
}
# The precise function, and the range and the bounds that the docs give for f32: absolute, relative.
FAST = {
    "fast_exp": (torch.exp, -87, 88, 0, 4e-6),
    "fast_exp10": (partial(torch.pow, 10.0), -37, 38, 0, 5e-6),
    "fast_log": (torch.log, 1e-45, 3e38, 2e-7, 3e-7),
    "fast_log2": (torch.log2, 1e-45, 3e38, 3e-7, 3e-7),
    "fast_log10": (torch.log10, 1e-45, 3e38, 1e-7, 3e-7),
    "fast_sin": (torch.sin, -math.pi, math.pi, 6e-7, 0),
    "fast_cos": (torch.cos, -math.pi, math.pi, 6e-7, 0),
    "fast_tan": (torch.tan, -1.27, 1.27, 5e-7, 2e-6),
}
NOT_FLOATS = [
    torch.bool,
    *(getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)),
    torch.float8_e4m3fn,
    torch.float8_e5m2,
]


def sweep(dtype, device):
    """Every 16-bit value, or f32 values of every exponent with the special ones among them."""
    if dtype.itemsize == 2:
        return torch.arange(2**16, device=device).short().view(dtype)
    spread = (torch.arange(2**18, device=device) * 16381).int().view(dtype)
    special = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e5, 50, 1e-45, 1e-40, -100, 88.7, 1]
    return torch.cat([spread, torch.tensor(special, device=device)])


def assert_close_everywhere(ours, eager, truth, absolute):
    """At each element on its own, since over the whole range the largest would hide the rest."""
    info = torch.finfo(ours.dtype)
    got, peer = ours.double(), eager.double()
    allowed = 2 * (peer - truth).abs() + 3 * info.eps * truth.abs().clamp(min=info.tiny) + absolute
    good = (got == peer) | (got.isnan() & peer.isnan()) | ((got - truth).abs() <= allowed)
    assert good.all(), f"{got[~good][:5]} for {truth[~good][:5]}, eager {peer[~good][:5]}"


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("name", "options"), [*[(name, {}) for name in PRECISE], ("gelu", {"approximate": "tanh"})]
)
def test_precise_ops_match_eager_over_the_whole_range(name, options, dtype, gpu):
    x, eager = sweep(dtype, gpu), partial(PRECISE[name], **options)
    if gpu == "cpu" and name == "gelu":  # The CPU's formulas cancel and overflow elsewhere.
        x = x.where((x > -1) & (x < 1e30), 0)
    # In `1 + erf(x)`, the last bit of `erf` is all that is left, and CUDA's versions differ in it.
    absolute = 2**-24 * x.double().abs() if name == "gelu" else 0
    ours = getattr(tileops, name)(x, **options)
    assert_close_everywhere(ours, eager(x), eager(x.double()), absolute)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", FAST)
def test_fast_ops_keep_their_documented_bounds(name, dtype, gpu):
    precise, low, high, absolute, relative = FAST[name]
    x, info = sweep(dtype, gpu), torch.finfo(dtype)
    ours, truth = getattr(tileops, name)(x), precise(x.double())
    assert ours.dtype == dtype

    inside = (x.double() >= low) & (x.double() <= high) & (truth.abs() < info.max)
    rounding = 0 if dtype == torch.float32 else info.eps / 2 * truth.abs().clamp(min=info.tiny)
    allowed = absolute + relative * truth.abs() + rounding
    assert ((ours - truth).abs() <= allowed)[inside].all()
    assert ours[truth.isnan()].isnan().all()
    limits = (x.isinf() | (x == 0)) & ~truth.isnan()
    torch.testing.assert_close(ours[limits], truth[limits].to(dtype))


@pytest.mark.parametrize("name", FAST)
def test_fast_ops_are_precise_in_f64(name, gpu):
    x = torch.rand(1000, dtype=torch.float64, device=gpu) * 200 + 1e-3
    torch.testing.assert_close(getattr(tileops, name)(x), FAST[name][0](x), rtol=1e-14, atol=0)


@pytest.mark.parametrize("name", FAST)
def test_fast_ops_reject_all_but_floats(name, device):
    for dtype in NOT_FLOATS:
        message = f"^tileops.{name} only supports floating-point inputs, but got {dtype}$"
        for where in {device, "cpu", "meta"}:
            for op in (getattr(tileops, name), getattr(torch.ops.tileops, name)):
                with pytest.raises(TypeError, match=message):
                    op(torch.empty(4, dtype=dtype, device=where))


def test_fast_ops_reject_integers_under_tracing(device):
    x = torch.ones(4, dtype=torch.int32, device=device)
    message = "tileops.fast_exp only supports floating-point inputs, but got torch.int32"
    with pytest.raises(TypeError, match=message):
        torch.compile(lambda x: tileops.fast_exp(x), backend="aot_eager")(x)
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: tileops.fast_exp(x) + 1, backend="aot_eager", fullgraph=True)(x)
    with torch._subclasses.FakeTensorMode() as mode, pytest.raises(TypeError, match=message):
        tileops.fast_exp(mode.from_tensor(x))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_chain_of_booleans_is_exact(dtype, device):
    a, b = (torch.randn(2, 1003, device=device) * 2).to(dtype)
    both = tileops.logical_and(tileops.lt(b, a), tileops.gt(a, 1))
    assert both.view(torch.uint8).unique().tolist() == [0, 1]
    assert_same(tileops.cast(both, torch.float32), ((b < a) & (a > 1)).float())


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_a_scalar_is_rounded_as_eager_rounds_it(name, gpu):
    ours, eager = getattr(tileops, name), getattr(torch, name)
    floats = torch.tensor([0.1, 0.099, 0.101, math.nan], dtype=torch.bfloat16, device=gpu)
    integers = torch.arange(-2, 2, device=gpu) + 2**53 + 1
    assert_same(ours(floats, 0.1), eager(floats, 0.1))
    assert_same(ours(integers, 2**53 + 1), eager(integers, 2**53 + 1))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8], ids=str)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_arithmetic_with_a_scalar_gives_eagers_bits(name, dtype, gpu):
    x = (torch.randn(4096, device=gpu) * 30).to(dtype)
    for scalar in (1.7, 0.1, 300, torch.tensor(1.7), torch.tensor(1.7, device=gpu)):
        assert_same(getattr(tileops, name)(x, scalar), getattr(torch, name)(x, scalar))
    assert_same(getattr(tileops, name)(1.7, x), getattr(torch, name)(1.7, x))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_scalar_dividend_is_rounded_by_div_but_not_by_the_operator(dtype, gpu):
    x = (torch.rand(4096, device=gpu) * 30 + 2).to(dtype)
    assert_same(tileops.div(1.7, x), torch.div(1.7, x))
    torch.testing.assert_close(tileops.pointwise(lambda x: 1e5 / x)(x), (1e5 / x.float()).to(dtype))


def test_what_no_kernel_serves_runs_in_eager_with_its_gradient(device):
    x = torch.randn(8, device=device, requires_grad=True)
    unsigned = torch.arange(8, device=device).to(torch.uint16)
    with tileops.mode("auto"):
        assert_same(tileops.where(x > 0, x, 2j), torch.where(x > 0, x, 2j))
        assert_same(torch.autograd.grad(tileops.mul(x, 2j).imag.sum(), x), torch.full_like(x, 2))
        assert_same(torch.autograd.grad(tileops.mul(x, unsigned).sum(), x), unsigned.float())
        assert_same(tileops.add(1, 2.0), torch.tensor(3.0))
        assert_same(tileops.add(x, x, alpha=torch.tensor(3.0)), 4 * x)


@pytest.mark.parametrize("number", [numpy.float32(0.5), numpy.int64(2)], ids=repr)
def test_numpy_scalars_are_numbers(number, device):
    x, plain = torch.randn(8, device=device), number.item()
    for function in (
        lambda x, s: tileops.mul(x, s),
        lambda x, s: tileops.sub(s, x, alpha=s),
        lambda x, s: tileops.where(tileops.lt(x, s), x, s),
    ):
        fused = tileops.pointwise(function)
        for ours in (function, fused, fused):
            assert_same(ours(x, number), function(x, plain))
    assert_same(tileops.pointwise(lambda x: x * number)(x), x * plain)


def test_a_new_scalar_plans_nothing(gpu, monkeypatch):
    x = torch.randn(100, device=gpu)
    tileops.add(x, 1.5, alpha=2.0)
    monkeypatch.setattr("torch_tileops.runtime.dispatch.words_for", None)
    assert_same(tileops.add(x, 0.25, alpha=-3.0), x - 0.75)


def test_a_scalar_that_overflows_in_where_is_rejected(device):
    x = torch.zeros(8, dtype=torch.int8, device=device)
    with pytest.raises(RuntimeError, match="without overflow"):
        tileops.where(x > 0, x, 1000)
    assert tileops.where(x > 0, x.half(), -math.inf).isinf().all()


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16,) * 2, (torch.float16, torch.float32), (torch.int8, torch.int64)]
)
def test_operands_of_any_layout_and_alignment(dtypes, gpu):
    a, b = ((torch.randn(136, 136, device=gpu) * 9).to(dtype) for dtype in dtypes)
    pairs = [(a, b), (offset_copy(a, 1), offset_copy(b, 3)), (a, b[0]), (a[:, :1], b[0])]
    pairs += [(a[:, 1:], b[1, :-1]), (a[:, 3:], b[:, :1]), (a[:, ::2], b[:, 1::2])]
    pairs += [(a, b.t()), (a.t(), b), (a[1:, 1:], b.t()[:-1, 1:]), (a[:, :3], b[0, :3])]
    for x, y in pairs:
        for ours, eager in ((tileops.mul(x, y), x * y), (tileops.lt(x, y), x < y)):
            assert_same(ours, eager)
            assert ours.stride() == eager.stride()


@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize("other", FLOATS[1:], ids=str)
@pytest.mark.parametrize("form", [None, "none", "tanh"])
def test_a_gated_backward_is_one_kernel(form, other, needs, gpu):
    ours = partial(tileops.geglu, approximate=form) if form else tileops.swiglu
    activation = partial(functional.gelu, approximate=form) if form else functional.silu

    def eager(a, b):
        return activation(a) * b

    a = torch.randn(33, 256, dtype=torch.bfloat16, device=gpu).mul(3).requires_grad_(needs[0])
    b = torch.randn(33, 256, dtype=other, device=gpu, requires_grad=needs[1])
    grad = torch.randn_like(b)
    check_accuracy(ours, eager, a, b)

    def gradients(function, a, b, grad):
        return torch.autograd.grad(function(a, b), [x for x in (a, b) if x.requires_grad], grad)

    before = tileops.stats().launches
    got = gradients(ours, a, b, grad)
    assert tileops.stats().launches == before + 2
    assert_accurate(got, gradients(eager, a, b, grad), gradients(eager, *to_float64((a, b, grad))))


@pytest.mark.parametrize("shape", [(), (16, 1)], ids=str)
@pytest.mark.parametrize("name", ["swiglu", "geglu"])
def test_a_broadcast_gate_does_not_round_each_term_of_its_gradient(name, shape, device):
    """The two kinds of term cancel, but their rounding errors would not."""
    a = torch.full(shape, 0.75, dtype=torch.bfloat16, device=device, requires_grad=True)
    b = torch.tensor([3, -1, -1, -1], dtype=torch.bfloat16, device=device).repeat(16, 64)
    (grad,) = torch.autograd.grad(getattr(tileops, name)(a, b), a, torch.ones_like(b))
    assert grad.dtype == a.dtype and grad.abs().max() < 1e-3


def test_only_what_the_gradient_reads_is_saved(device):
    leaf = torch.randn(8, device=device, requires_grad=True)
    x = leaf.clone()
    loss = sum([tileops.add(x, x), tileops.exp(x), tileops.mul(x, 2.0)]).sum()
    x.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, leaf)[0], 4 + leaf.exp())


@pytest.mark.cuda
def test_offsets_past_two_to_the_31(gpu):
    x = torch.zeros(16384, 151936, dtype=torch.int8, device=gpu)
    bias = torch.randint(1, 100, (151936,), dtype=torch.int8, device=gpu)
    x[-1] = 7
    result = tileops.add(x, bias)
    assert torch.equal(result[-2:], x[-2:] + bias) and torch.equal(
        result[:, -1], x[:, -1] + bias[-1]
    )
