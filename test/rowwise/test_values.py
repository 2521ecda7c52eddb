"""Hard values, mixed dtypes and unusual gradients in softmax, the norms and quantization."""

import itertools
import math

import pytest
import torch
from rowwise import plain
from rowwise.checks import check, check_call, classes, needs_arch, randn

import torch_tileops as tileops
from support import FLOATS
from support.accuracy import assert_same

each_softmax = pytest.mark.parametrize("name", ["softmax", "log_softmax"])
each_norm = pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "layer_norm"])
# In a warp, in a CTA, and across CTAs.
each_width = pytest.mark.parametrize("width", [197, 4104, 70_001])


@each_softmax
@each_width
@pytest.mark.parametrize("route", [None, "split"])
def test_masks_infinities_and_nan(name, width, route, gpu):
    x = randn(gpu, torch.float32, 9, width)
    x[0, :-1], x[1], x[2, 1:], x[3] = -math.inf, -math.inf, -math.inf, torch.finfo().min
    x[4] -= 1e4  # Lanes that hold nothing would outweigh these.
    x[5, 0], x[6, width // 2], x[7, -1], x[8, -1] = math.nan, math.nan, math.nan, math.inf
    with tileops.mode("force", route=route):
        ours = getattr(tileops, name)(x, 1)
    wanted = getattr(torch, name)(x.double(), 1).float()
    torch.testing.assert_close(ours, wanted, atol=0, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_subnormal_probabilities_are_kept(dtype, gpu):
    x = torch.tensor([[0.0, -88.0, -90.0]], device=gpu, dtype=dtype)
    ratio = tileops.softmax(x, 1).double() / x.double().softmax(1)
    assert (ratio - 1).abs().max() < 0.1


@each_softmax
def test_a_float32_result_comes_straight_from_16_bits(name, gpu):
    for width in (197, 1024):
        check_call(name, randn(gpu, torch.bfloat16, 33, width), 1, dtype=torch.float32)


@each_softmax
def test_other_dimensions_are_served_only_by_force(name, gpu):
    x = randn(gpu, torch.bfloat16, 5, 300, 7)
    check_call(name, x, 1)
    with tileops.mode("auto"):
        assert "last" in tileops.explain(name, x, 1).reason


@each_width
def test_a_large_mean_does_not_cancel_the_variance(width, gpu):
    x = randn(gpu, torch.float32, 33, width) + 1e4
    torch.testing.assert_close(
        tileops.layer_norm(x, [width]).std(1), torch.ones(33, device=gpu), atol=1 / width, rtol=1e-4
    )
    constant = (1e4 * torch.rand(33, 1, device=gpu)).expand(-1, width).contiguous()
    assert not tileops.layer_norm(constant, [width]).any()


@each_norm
@pytest.mark.parametrize("magnitude", [300, 60_000])
def test_float16_squares_do_not_overflow(name, magnitude, gpu):
    check(name, (magnitude * (0.5 + torch.rand(33, 1001, device=gpu) / 2)).half())


@each_norm
def test_a_single_column(name, gpu):
    x, weight = randn(gpu, torch.float32, 67, 1), randn(gpu, torch.float32, 1)
    args = (x, x if name == "add_rms_norm" else [1], weight)
    torch.testing.assert_close(*(getattr(m, name)(*args, eps=0.1) for m in (tileops, plain)))


def test_a_single_column_of_layer_norm_has_no_gradient(gpu):
    x, weight = randn(gpu, torch.float32, 67, 1).requires_grad_(), randn(gpu, torch.float32, 1)
    (dx,) = torch.autograd.grad(tileops.layer_norm(x, [1], weight), x, torch.randn_like(x))
    assert not dx.any()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_call_has_its_own_eps(dtype, gpu):
    x = randn(gpu, dtype, 33, 256) * 1e-3
    for eps in (None, 1e-6, 1.0, 0.0):
        check_call("rms_norm", x, [256], eps=eps)


def test_the_offset_is_added_before_any_rounding(device):
    x = randn(device, torch.bfloat16, 64, 256)
    weight = torch.full_like(x[0], 2**-8)  # In bfloat16, 1 + 2^-8 is 1.
    shifted = tileops.rms_norm(x, [256], weight, weight_offset=1.0, out_dtype=torch.float32)
    unscaled = torch.rms_norm(x.float(), [256])
    torch.testing.assert_close(shifted, unscaled * (1 + 2**-8))
    check_call("rms_norm", x, [256], weight, 1e-6, weight_offset=1.0)


@pytest.mark.parametrize("width", [256, 259])
@pytest.mark.parametrize(
    ("data", "parameters", "out_dtype"),
    [
        (torch.bfloat16, torch.float32, None),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.float16, torch.bfloat16),
    ],
    ids=str,
)
def test_parameters_and_results_of_their_own_dtype(data, parameters, out_dtype, width, device):
    x, weight, bias = (
        randn(device, *a) for a in ((data, 33, width), (parameters, width), (data, width))
    )
    options = {"eps": 1e-5, "out_dtype": out_dtype}
    check_call("rms_norm", x, [width], weight, bias=bias, **options)
    check_call("layer_norm", x, [width], weight, bias, **options)
    check_call("add_rms_norm", x, randn(device, torch.float32, 33, width), weight, **options)


def test_each_subset_of_gradients(device):
    tensors = [randn(device, torch.bfloat16, *shape) for shape in ((33, 256), (256,), (256,))]
    x, weight, bias = tensors
    for frozen in itertools.chain(*(itertools.combinations(tensors, n) for n in (1, 2))):
        check_call("layer_norm", x, [256], weight, bias, frozen=frozen)
    check_call("layer_norm", x, [256], None, bias)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=str)
def test_a_loss_on_either_result_of_add_rms_norm(used, device):
    inputs = [randn(device, torch.float32, *s).requires_grad_() for s in ((9, 64), (9, 64), (64,))]

    def gradients(module):
        results = module.add_rms_norm(*inputs, 1e-5)
        loss = sum(results[i].sum() for i in used)  # Its gradient has strides of 0.
        return torch.autograd.grad(loss, inputs, materialize_grads=True)

    torch.testing.assert_close(gradients(tileops), gradients(plain))


def test_weight_gradients_are_deterministic_and_zero_without_rows(gpu):
    weight, bias = (randn(gpu, torch.float32, 203).requires_grad_() for _ in range(2))

    def gradients(x):
        return torch.autograd.grad(tileops.layer_norm(x, [203], weight, bias), [weight, bias], x)

    x = randn(gpu, torch.float32, 5000, 203)
    assert_same(gradients(x), gradients(x))
    assert not torch.stack(gradients(x[:0])).any()


@pytest.mark.parametrize("dtype", plain.LIMITS, ids=str)
def test_quantized_zeros_tiny_values_and_nan(dtype, device):
    if dtype.is_floating_point and device != "cpu":
        needs_arch(89)
    x = torch.tensor([0, 1e-38, 3e38, 1, 1], device=device)[:, None].repeat(1, 200)
    x[3, -1], x[4, 0] = math.nan, math.inf
    values, scale = tileops.quantize_rowwise(x, dtype)
    restored = values.float() * scale
    assert scale.shape == (5, 1) and not restored[0].any() and not restored[3:].isfinite().any()
    torch.testing.assert_close(restored[1:3], x[1:3], atol=0, rtol=0.2)


def test_bad_arguments_raise_a_clear_error(device):
    x = randn(device, torch.float32, 4, 8)
    with pytest.raises(ValueError, match="dtype must be one of"):
        tileops.quantize_rowwise(x, torch.float16)
    with pytest.raises(RuntimeError, match="must have one shape"):
        tileops.add_rms_norm(x, x[0])
    with pytest.raises(RuntimeError, match=r"bias must have the shape \[8\]"):
        tileops.rms_norm(x, [8], bias=x)
    with pytest.raises(ValueError, match="out_dtype must be a floating-point dtype"):
        tileops.layer_norm(x, [8], out_dtype=torch.int32)


@pytest.mark.cuda
def test_offsets_past_32_bits(gpu):
    x = torch.empty(16384, 151936, device=gpu, dtype=torch.bfloat16).normal_().requires_grad_()
    target, weight = classes(gpu, 151936, 16384), torch.ones_like(x[0])
    for name, args, last_args, options in (
        ("softmax", [1], [1], {}),
        ("rms_norm", [[151936], weight], [[151936], weight], {}),
        ("cross_entropy", [target], [target[-2:]], {"reduction": "none"}),
    ):
        y = getattr(tileops, name)(x, *args, **options)
        ours = y[-2:].clone(), torch.autograd.grad(y, x, y)[0][-2:].clone()
        last = x[-2:].detach().float().requires_grad_()
        y = getattr(plain, name)(last, *last_args, **options)
        wanted = y, torch.autograd.grad(y, last, ours[0].float())[0]
        # Scaled by its own result, the gradient of rms_norm is nothing but rounding.
        for got, exact in list(zip(ours, wanted, strict=True))[: 1 if name == "rms_norm" else 2]:
            assert (got - exact).norm() < 0.02 * exact.norm()


@pytest.mark.cuda
@pytest.mark.parametrize("route", [None, "split"])
def test_graphs_on_two_streams_share_nothing(route, gpu):
    inputs = [randn(gpu, torch.float32, 4, 70_001) for _ in range(2)]
    graphs, streams = (
        [kind() for _ in inputs] for kind in (torch.cuda.CUDAGraph, torch.cuda.Stream)
    )
    results = []
    with tileops.mode("force", route=route):
        for x, graph in zip(inputs, graphs, strict=True):
            with torch.cuda.graph(graph):
                results.append(tileops.softmax(x, 1))
        for _, (graph, stream) in itertools.product(range(200), zip(graphs, streams, strict=True)):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert_same(results, [tileops.softmax(x, 1) for x in inputs])


@pytest.mark.parametrize("width", [7, 1000, 40_000])
def test_a_constant_row_of_the_lowest_float_normalises_to_zero(width, gpu):
    x = torch.full((3, width), torch.finfo(torch.float32).min, device=gpu)
    assert not tileops.layer_norm(x, [width]).any()
