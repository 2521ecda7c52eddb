"""`quantized_linear`, `scaled_mm` and `QuantizedLinear`."""

from pathlib import Path

import pytest
import torch
from gemm import plain

import torch_tileops as tileops
from fuzz.guards import Guarded
from support import meta
from support.accuracy import assert_accurate, assert_same, check_accuracy
from support.fused import with_gradients
from torch_tileops.gemm import params, tiling
from torch_tileops.nn import QuantizedLinear

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
each_weight = pytest.mark.parametrize("kind", [torch.int8, E4M3], ids=str)
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@each_half
@pytest.mark.parametrize("kind", [torch.int8, E4M3, E5M2], ids=str)
def test_every_byte_is_widened_exactly_in_every_place(kind, dtype, device):
    values = ((torch.arange(256)[:, None] + torch.arange(256)) % 256).to(torch.uint8).view(kind)
    values = values.float().nan_to_num(0, 0, 0).to(kind).to(device)
    y = tileops.quantized_linear(
        torch.eye(256, device=device).to(dtype), values, torch.ones(256, device=device)
    )
    assert_same(y, values.to(dtype).T)


@each_weight
@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [(1, 2100, 528), (16, 200, 4100), (7, 33, 45), (50, 1100, 400), (700, 2100, 272)],
)
def test_results_and_gradients_are_accurate(kind, tokens, n, k, device):
    x, bias = (
        torch.randn(shape, device=device).bfloat16().requires_grad_()
        for shape in ((tokens, k), (n,))
    )
    values, scales = tileops.quantize_rowwise(torch.randn(n, k, device=device), kind)
    found = [
        with_gradients(lambda x, bias, f=module.quantized_linear: f(x, values, scales, bias), *args)
        for module, args in (
            (tileops, (x, bias)),
            (plain, (x, bias)),
            (plain, (x.double(), bias.double())),
        )
    ]
    assert_accurate(*found)


@pytest.mark.parametrize("shape", tiling.WIDENING_SHAPES, ids=str)
@pytest.mark.parametrize(("n", "write"), [(1000, params.TRANSPOSED), (1003, params.SINGLY)])
def test_every_tile_puts_each_result_in_its_place(n, write, shape, gpu, monkeypatch):
    monkeypatch.setattr(tiling, "WIDENING_SHAPES", (shape,))
    x, values, bias = (
        torch.randint(-1, 2, size, device=gpu).half() for size in ((301, 400), (n, 400), (n,))
    )
    scales = 2.0 ** torch.randint(2, (n, 1), device=gpu)
    with tileops.mode("force", route="wgmma"), Guarded() as guarded:
        y = tileops.quantized_linear(x, values.to(torch.int8), scales, bias)
    guarded.check()
    (kernel,) = guarded.kernels
    assert (kernel.config.tile[:2], kernel.config.epilogue.writes) == (shape[:2], (write,))
    assert_same(y, torch.nn.functional.linear(x, values * scales.half(), bias))


def test_a_product_that_overflows_float16_before_its_scale_is_right(device):
    x = torch.full((2, 8192), 8.0, device=device).half()
    values = torch.full((16, 8192), 127, dtype=torch.int8, device=device)
    assert (
        tileops.quantized_linear(x, values, torch.full((16, 1), 2.0**-13, device=device)) == 1016
    ).all()


def test_few_tokens_make_no_wide_copy_and_other_gpus_decline():
    args = meta(4, 4096), meta(14336, 4096, dtype=torch.int8), meta(14336, 1, dtype=torch.float32)
    assert "scratch: 0 bytes" in repr(tileops.explain("quantized_linear", *args, arch="sm_90"))
    assert "sm_90" in tileops.explain("quantized_linear", *args, arch="sm_80").reason


@pytest.mark.parametrize("kinds", [(E4M3, E4M3), (E5M2, E4M3)], ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(3, 1040, 528), (40, 32, 8208), (300, 272, 144), (2100, 2064, 400)]
)
def test_scaled_mm_is_as_accurate_as_eagers(kinds, m, n, k, gpu):
    a, b = (
        torch.randn(rows, k, device=gpu).to(kind) for rows, kind in zip((m, n), kinds, strict=True)
    )
    bias = torch.randn(n, device=gpu).bfloat16()
    for shapes, extra, dtype in (
        ([(m, 1), (1, n)], [bias], torch.bfloat16),
        ([(), ()], [], torch.float32),
    ):
        args = a, b.T, *[torch.rand(shape, device=gpu) + 0.5 for shape in shapes], *extra
        truth = plain.scaled_mm(*args, out_dtype=torch.float64)
        for is_fast in (False, True):
            # cuBLAS has no kernel for some of these with a scale for each row.
            one = torch.ones((), device=gpu)
            sums = torch._scaled_mm(a, b.T, one, one, None, None, torch.float32, is_fast)
            eager = (sums * args[2] * args[3] + sum(extra)).to(dtype)
            ours = tileops.scaled_mm(*args, out_dtype=dtype, use_fast_accum=is_fast)
            assert_accurate(ours, eager, truth)


def test_a_long_fp8_sum_keeps_its_small_terms(device):
    a, b = (torch.ones(rows, 2**15, device=device) for rows in (128, 256))
    a[:, :128] = 448
    one = torch.ones((), device=device)
    with tileops.mode("force" if device == "cuda" else "auto", route="wgmma"):
        y = tileops.scaled_mm(a.to(E4M3), b.to(E4M3).T, one, one, out_dtype=torch.float32)
    assert (y == 448 * 128 + 2**15 - 128).all()


def test_other_scalings_decline():
    a, b = meta(256, 256, dtype=E4M3), meta(256, 256, dtype=E4M3).T
    blocks = meta(256, 2, dtype=torch.float32), meta(2, 2, dtype=torch.float32)
    found = tileops.explain("scaled_mm", a, b, *blocks, out_dtype=torch.bfloat16, arch="sm_90")
    assert "scales" in found.reason


def small_linear(device="cpu"):
    linear = torch.nn.Linear(32, 6, device=device, dtype=torch.bfloat16)
    with torch.no_grad():
        linear.weight.copy_(torch.arange(6 * 32).view(6, 32).mul(7).remainder(23).sub(11) / 16)
        linear.bias.copy_(torch.arange(6) / 4)
    return linear


@each_weight
def test_a_module_follows_its_linear_layer_and_trains_its_input_and_bias(kind, device):
    linear = small_linear(device)
    module, x = (
        QuantizedLinear.from_linear(linear, kind),
        torch.randn(5, 32, device=device).bfloat16(),
    )
    check_accuracy(
        module,
        lambda x: plain.quantized_linear(x, module.values, module.scales, module.bias.to(x)),
        x,
    )
    assert (module(x) - linear(x)).norm() < 0.05 * linear(x).norm()
    module(x.requires_grad_()).sum().backward()
    assert x.grad.any() and (module.bias.grad == 5).all() and linear.bias.grad is None


@each_weight
def test_casting_a_module_leaves_its_weight_alone(kind):
    module = QuantizedLinear.from_linear(small_linear(), kind)
    values, scales = module.values.float(), module.scales.clone()
    module.half()
    assert (module.values.dtype, module.bias.dtype) == (kind, torch.float16)
    assert_same((module.values.float(), module.scales), (values, scales))


@each_weight
def test_a_saved_state_dict_loads_whole(kind):
    saved = torch.load(Path(__file__).with_name("quantized_linear.pt"))[str(kind)]
    assert {key: x.dtype for key, x in saved.items()} == {
        "values": kind,
        "scales": torch.float32,
        "bias": torch.bfloat16,
    }
    module = QuantizedLinear(32, 6, dtype=kind, bias_dtype=torch.bfloat16)
    module.load_state_dict(saved)
    x = torch.randn(5, 32).bfloat16()
    assert_same(module(x), QuantizedLinear.from_linear(small_linear(), kind)(x))
    with pytest.raises(RuntimeError, match=f"values is {kind}, but the module has"):
        QuantizedLinear(32, 6, dtype=E5M2).load_state_dict(saved)


@pytest.mark.parametrize("dtype", [torch.int8, E4M3], ids=str)
def test_no_cast_or_idle_move_touches_a_modules_weight(dtype):
    module = tileops.nn.QuantizedLinear.from_linear(torch.nn.Linear(16, 8), dtype)
    values, scales = module.values, module.scales
    with torch.inference_mode():
        module.to("cpu")
    module.type(torch.half).type(torch.float64).bfloat16()
    assert module.values is values and module.scales is scales
    assert module.bias.dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match=r"scales is torch\.float16"):
        module.load_state_dict(module.state_dict() | {"scales": scales.half()}, assign=True)
