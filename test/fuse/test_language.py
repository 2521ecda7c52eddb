"""Everything that `fuse` takes, against the plain function: values, dtypes and gradients."""

import math

import pytest
import torch
from torch.nn import functional as F

import torch_tileops as tileops
from support.fused import check_fused, with_gradients

B, T, N = 3, 23, 72

ELEMENTWISE = {
    "clamps": lambda x, y: (
        x.clamp(-1, 0.7),
        x.clamp_min(y),
        torch.clip(x, max=y),
        y.clamp_max(0.3),
    ),
    "extrema": lambda x, y: (torch.maximum(x, y), x.minimum(y), torch.max(x, y), x.min(y)),
    "functions": lambda x, y: (
        x.erf(),
        y.abs().log1p(),
        x.expm1(),
        torch.exp2(y),
        torch.special.expit(x),
    ),
    "logs": lambda x, y: (
        F.softplus(x, 2, 3),
        F.logsigmoid(y),
        x.logaddexp(y),
        torch.xlogy(x, y.abs() + 1),
    ),
    "roundings": lambda x, y: (x.round(), y.floor(), x.ceil(), y.trunc(), x.sign() * y),
    "mixtures": lambda x, y: (
        x.lerp(y, 0.3),
        x.lerp(y, y.sigmoid()),
        x.addcmul(x, y),
        torch.addcmul(x, y, y, value=0.3),
        x.addcdiv(y, y * y + 1),
    ),
    "fills": lambda x, y: (
        x.masked_fill(y > 0, -7.5),
        torch.where(y < 0, x, torch.zeros_like(x)),
        x * torch.full_like(y, 2.5),
        x * y.detach(),
    ),
    "units": lambda x, y: (
        F.leaky_relu(x, 0.2),
        F.elu(y),
        F.selu(x),
        F.celu(y, 0.7),
        F.mish(x),
        F.relu(y),
    ),
    "hard units": lambda x, y: (
        F.hardtanh(x),
        F.relu6(y),
        F.hardswish(x),
        F.hardsigmoid(y),
        F.softsign(x),
    ),
    "tests": lambda x, y: ((x / (y > 0)).isinf(), x.isnan(), y.isfinite(), (x > 0) ^ ~(y > 0)),
    "constants": lambda x, y: x * torch.tensor(0.3, device=x.device) + y.new_tensor(2),
}
ROWS = {
    "sums": lambda x, y: (
        x.sum(-1),
        (x * y).mean(-1, keepdim=True),
        y.sum(-1, dtype=torch.float32),
    ),
    "extrema": lambda x, y: (
        x.amax(-1),
        y.amin(2, True),
        *x.max(-1),
        y.argmin(-1),
        torch.min(y, -1)[0],
    ),
    "moments": lambda x, y: (
        x.var(-1),
        y.std(-1, unbiased=False),
        *torch.var_mean(x + y, -1, correction=2),
    ),
    "norms": lambda x, y: (
        x.norm(dim=-1),
        y.norm(1, -1),
        torch.linalg.vector_norm(x, 3, -1),
        y.norm(math.inf, -1),
    ),
    "truths": lambda x, y: (
        (x > 2.5).any(-1),
        (y > -2.5).all(-1),
        (x > y).sum(-1),
        x.count_nonzero(-1),
    ),
    "softmaxes": lambda x, y: (x.softmax(-1), F.log_softmax(y, dim=2), torch.logsumexp(x * y, -1)),
    "layer norm": lambda x, y: F.layer_norm(x, (N,), eps=0.01) * y,
    "rms norm": lambda x, y: F.rms_norm(x + y, [N]),
    "two dimensions": lambda x, y: F.layer_norm(x, (T, N)) + y.mean((1, 2), keepdim=True),
    "normalize": lambda x, y: F.normalize(x, dim=-1) * F.cosine_similarity(x, y, -1)[..., None],
    "in turn": lambda x, y: (
        (z := x - x.mean(-1, True)) / (z * z.softmax(-1)).abs().sum(-1, True) * y
    ),
    "by hand": lambda x, y: (e := (x - x.max(-1, True).values).exp()) / e.sum(-1, keepdim=True) + y,
    "divergence": lambda x, y: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
    "expectations": lambda x, y: (
        (-x.softmax(-1) * x.log_softmax(-1)).sum(-1),
        ((y.log_softmax(-1) - x.tanh().log_softmax(-1)) * y.softmax(-1)).mean(-1),
    ),
    "log divergence": lambda x, y: F.kl_div(
        x, y.log_softmax(-1), reduction="none", log_target=True
    ),
    "regressions": lambda x, y: F.mse_loss(x, y) + F.l1_loss(x, y, reduction="sum") / 999,
    "binary": lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    "final sums": lambda x, y: (
        (x.square().sum(-1).sum() / y.abs().mean(-1).sum()).log(),
        x.mean(-1),
    ),
    "whole tensor": lambda x, y: x / y.square().mean(),
    "chunks": lambda x, y: (F.glu(x), torch.mul(*(x + y).float().split(N // 2, -1))),
    "one chunk": lambda x, y: (x + y)[..., N // 3 : 2 * N // 3].softmax(-1),
    "first column": lambda x, y: (x - y[..., :1]) * x.sum(-1, True)[:, :, 0].unsqueeze(2),
    "heads": lambda x, y: F.rms_norm(x.view(B, T, -1, 8), (8,)).flatten(2) * y,
    "flat rows": lambda x, y: (x.reshape(-1, N) * y.view(B * T, N)).sum(-1),
    "mask": lambda x, y: (
        x.masked_fill(torch.arange(N, device=x.device) > 9, -math.inf).softmax(-1) + y
    ),
    "expanded": lambda x, y: (
        x.mean(-1, True).expand_as(y).sum(-1),
        y.amax(-1, True).expand(B, T, N) * 2,
    ),
    "our own": lambda x, y: (
        tileops.rms_norm(tileops.swiglu(x, y), [N], out_dtype=torch.float32)
        + tileops.sum(x, -1, True)
    ),
}
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def draw(*shape, device, dtype=torch.float32, requires_grad=True):
    return torch.randn(shape, device=device).to(dtype).requires_grad_(requires_grad)


@each_dtype
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_operations(name, dtype, graphs):
    args = [draw(B, T, N, device=graphs, dtype=dtype) for _ in range(2)]
    check_fused(ELEMENTWISE[name], *args, decorator=tileops.pointwise)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_operations_beside_a_reduction(name, graphs):
    def function(x, y):
        results = ELEMENTWISE[name](x, y)
        return results, x.sum(-1)

    check_fused(function, *[draw(B, T, N, device=graphs, dtype=torch.bfloat16) for _ in range(2)])


@each_dtype
@pytest.mark.parametrize("name", ROWS)
def test_functions_of_rows(name, dtype, graphs):
    check_fused(ROWS[name], *[draw(B, T, N, device=graphs, dtype=dtype) for _ in range(2)], slack=2)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [*ELEMENTWISE, *ROWS])
def test_autocast_gives_eagers_dtypes(name):
    function = (ELEMENTWISE | ROWS)[name]
    x, y = (draw(B, T, N, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    with torch.autocast("cuda", torch.bfloat16), torch.no_grad():
        assert tileops.explain(tileops.fuse(function), x, y).route
        ours, eager = (with_gradients(f, x, y) for f in (tileops.fuse(function), function))
    torch.testing.assert_close(ours, eager, rtol=0.05, atol=0.1)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("options", ["plain", "weighted", "smoothed", "probabilities"])
def test_cross_entropy(options, reduction, graphs):
    def function(x, target, weight):
        target = target.view(-1, N) if options == "probabilities" else target.view(-1)
        smoothing = 0.2 if options in ("smoothed", "probabilities") else 0.0
        weight = None if options == "plain" else weight
        logits = x.float().view(-1, N) / 0.7
        return F.cross_entropy(
            logits, target, weight, reduction=reduction, label_smoothing=smoothing
        )

    target = torch.randint(N, (B, T), device=graphs).index_fill(
        1, torch.tensor([2], device=graphs), -100
    )
    if options == "probabilities":
        target = torch.rand(B, T, N, device=graphs).softmax(-1)
    x, weight = draw(B, T, N, device=graphs, dtype=torch.bfloat16), torch.rand(N, device=graphs)
    check_fused(function, x, target, weight, slack=2)


SHAPES = [(N,), (B, 1, N), (T, N), (B, T, 1), (B, 1, 1), ()]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("wanted", ["both", "broadcast", "full"])
def test_a_broadcast_argument_gets_its_gradient(shape, wanted, graphs):
    x = draw(B, T, N, device=graphs, dtype=torch.bfloat16, requires_grad=wanted != "broadcast")
    other = draw(*shape, device=graphs, dtype=torch.bfloat16, requires_grad=wanted != "full")
    check_fused(lambda x, other: (x * other).softmax(-1) + other, x, other)


def test_arguments_of_every_shape_at_once(graphs):
    def function(x, *others):
        return F.rms_norm(x, [N]) * sum(others)

    check_fused(function, *[draw(*shape, device=graphs) for shape in [(B, T, N), *SHAPES]], slack=4)


@pytest.mark.parametrize("width", [N, 35])
def test_the_chunks_of_one_argument_share_its_gradient(width, graphs):
    def modulate(x, both):
        shift, scale = both[:, None].chunk(2, -1)
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift

    shapes = (B, T, width), (B, 2 * width)
    check_fused(modulate, *[draw(*shape, device=graphs, dtype=torch.bfloat16) for shape in shapes])


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (7, 1), (7,), (1, 5, 1, 9)], ids=str)
def test_dimensions_of_size_one(shape, graphs):
    def function(x, w):
        return x.log_softmax(-1) * w, x.argmax(-1), (x * w).mean(-1)

    check_fused(function, draw(*shape, device=graphs), draw(shape[-1], device=graphs), slack=4)


def test_infinities_and_nan_are_eagers(graphs):
    def function(x):
        log_p = x.log_softmax(-1)
        return (
            log_p,
            x.softmax(-1),
            x.logsumexp(-1),
            (log_p.exp() * log_p).sum(-1),
            x / x.amax(-1, True),
        )

    x = torch.randn(6, N, device=graphs)
    x[0, 3:], x[1], x[2, 5], x[3, 7], x[4] = -math.inf, -math.inf, math.inf, math.nan, 0
    for i in range(5):
        ours, eager = (
            with_gradients(f, x.requires_grad_())
            for f in (tileops.fuse(lambda x, i=i: function(x)[i]), lambda x, i=i: function(x)[i])
        )
        torch.testing.assert_close(ours, eager, equal_nan=True)


@pytest.mark.parametrize("size", [1e-42, 1e-30, 3e38])
def test_a_division_by_a_rows_value_is_exact_at_any_size(size, graphs):
    x = torch.rand(64, N, device=graphs) * size
    ours = tileops.fuse(lambda x: x / x.amax(-1, keepdim=True))(x)
    torch.testing.assert_close(ours, x / x.amax(-1, keepdim=True), rtol=2e-7, atol=0)
    assert (ours.amax(-1) == 1).all()


def test_a_norm_of_zero_has_a_gradient_of_zero(graphs):
    x = torch.zeros(4, N, device=graphs, requires_grad=True)
    for function in (lambda x: x.norm(dim=-1), lambda x: x.std(-1)):
        assert not with_gradients(tileops.fuse(function), x)[1].any()


def test_a_result_has_eagers_strides(graphs):
    def function(x):
        return x * x.sum(-1, True), x.softmax(-1)

    x = torch.randn(B, 4, T, N, device=graphs).transpose(1, 2)
    assert [y.stride() for y in tileops.fuse(function)(x)] == [y.stride() for y in function(x)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, low, high, limit: x.clamp(-limit, limit) + x.clamp(1, 1) + x.clamp(1, 0),
        lambda x, low, high, limit: x.clamp_min(low) + 2 * x.clamp(max=high),
        lambda x, low, high, limit: x.clamp(low, high),
        lambda x, low, high, limit: F.elu(x.clamp_min(-limit) * 0) + F.celu(low * 0, 0.5),
    ],
)
def test_a_value_at_a_bound_has_the_gradient_of_this_release_of_pytorch(function, graphs):
    steps = torch.tensor([-1.0, 0, 1, 2], device=graphs)
    x, low, high = torch.cartesian_prod(steps, steps, steps).T
    check_fused(function, *[y.clone().requires_grad_() for y in (x, low, high)], 1.0)
