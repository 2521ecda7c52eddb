import importlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, bfloat16, float32
from torch.nn import functional as F

import torch_tileops as tileops

from ..case import SHORT_NAMES, Case, Function, Recipe

EPS, SOFTCAP = 1e-6, 30.0
LIGER = "liger_kernel.transformers.functional"

Peers = Mapping[str, Callable[[], Function]]


def peer(module: str, name: str, **options: Any) -> Callable[[], Function]:
    return lambda: partial(getattr(importlib.import_module(module), name), **options)


def over_rows(norm: Function) -> Function:
    return lambda x, *parameters: norm(x, x.shape[-1:], *parameters, eps=EPS)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, total.shape[-1:], weight, EPS), total


def quack_add_rms_norm() -> Function:
    rmsnorm = peer("quack", "rmsnorm", eps=EPS, prenorm=True)()
    return lambda x, residual, weight: rmsnorm(x, weight, residual=residual)


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    limit = torch.finfo(dtype).max if dtype.is_floating_point else 127
    scale = (x.abs().amax(-1, keepdim=True).float() / limit).clamp(min=2.0**-126)
    return (x / scale if dtype.is_floating_point else (x / scale).round()).to(dtype), scale


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]

    return rotate(q), rotate(k)


# Ours, eager, the peers, and after the first input "x" for another like it, "w" for a vector of
# its width and "t" for class indices.
OPS: dict[str, tuple[Function, Function, Peers, str]] = {
    "softmax": (
        partial(tileops.softmax, dim=-1),
        partial(torch.softmax, dim=-1),
        {"quack": peer("quack", "softmax"), "liger": peer(LIGER, "liger_softmax")},
        "",
    ),
    "rms_norm": (
        over_rows(tileops.rms_norm),
        over_rows(F.rms_norm),
        {
            "quack": peer("quack", "rmsnorm", eps=EPS),
            "liger": peer(LIGER, "liger_rms_norm", eps=EPS, in_place=False),
        },
        "w",
    ),
    "layer_norm": (
        over_rows(tileops.layer_norm),
        over_rows(F.layer_norm),
        {"liger": peer(LIGER, "liger_layer_norm", eps=EPS)},
        "ww",
    ),
    "add_rms_norm": (
        partial(tileops.add_rms_norm, eps=EPS),
        add_rms_norm,
        {
            "quack": quack_add_rms_norm,
            "liger": peer(LIGER, "liger_fused_add_rms_norm", eps=EPS, in_place=False),
        },
        "xw",
    ),
    "cross_entropy": (
        tileops.cross_entropy,
        F.cross_entropy,
        {"quack": peer("quack", "cross_entropy"), "liger": peer(LIGER, "liger_cross_entropy")},
        "t",
    ),
    "capped cross_entropy": (
        partial(tileops.cross_entropy, softcap=SOFTCAP),
        lambda x, target: F.cross_entropy(torch.tanh(x / SOFTCAP) * SOFTCAP, target),
        {},
        "t",
    ),
    **{
        f"quantize_rowwise {name}": (
            partial(tileops.quantize_rowwise, dtype=dtype),
            partial(quantize, dtype=dtype),
            {},
            "",
        )
        for name, dtype in (("fp8", torch.float8_e4m3fn), ("int8", torch.int8))
    },
}


def row_op(
    op: str,
    shape: tuple[int, int],
    target: float | None = None,
    dtype: torch.dtype = bfloat16,
    passes: int | None = None,
) -> Case:
    """With `passes`, the fewest bytes in units of the first input, backward is timed too."""
    ours, eager, peers, further = OPS[op]

    def draw(kind: str, device: str) -> Tensor:
        if kind == "t":
            return torch.randint(shape[1], shape[:1], device=device)
        size = shape if kind == "x" else shape[1:]
        return torch.randn(size, dtype=dtype, device=device, requires_grad=passes is not None)

    if op == "layer_norm" and not passes:
        peers = {**peers, "quack": quack_layer_norm}
    return Case(
        "row-wise, forward and backward" if passes else "row-wise, forward",
        f"{op}{' fwd+bwd' if passes else ''} {shape[0]}x{shape[1]} {SHORT_NAMES[dtype]}",
        lambda device: tuple(draw(kind, device) for kind in f"x{further}"),
        ours,
        eager,
        target,
        bytes_moved=passes and passes * shape[0] * shape[1] * dtype.itemsize,
        peers=peers,
        few_rows=shape[0] <= 16,
        recipe=Recipe(lambda shape, dtype: row_op(op, shape, None, dtype, passes), shape, dtype),
    )


def quack_layer_norm() -> Function:
    """It has no backward. It takes float32 parameters, whose cast stays out of the timing."""
    layer_norm = peer("quack.rmsnorm", "layernorm_fwd", eps=EPS)()
    widened: list[Tensor] = []

    def call(x: Tensor, *parameters: Tensor) -> Tensor:
        if not torch.cuda.is_current_stream_capturing():
            widened[:] = [parameter.float() for parameter in parameters]
        return layer_norm(x, *widened)

    return call


def rotary(shape: tuple[int, int], dtype: torch.dtype = bfloat16, backward: bool = False) -> Case:
    (samples, tokens), heads, width = shape, (32, 8), 128

    def inputs(device: str) -> tuple[Tensor, ...]:
        draw = partial(torch.randn, dtype=dtype, device=device)
        q, k = (draw(samples, tokens, count, width).transpose(1, 2) for count in heads)
        angles = draw(1, tokens, width // 2).repeat(1, 1, 2)
        return q.requires_grad_(backward), k.requires_grad_(backward), angles.cos(), angles.sin()

    forward_bytes = 2 * dtype.itemsize * (samples * sum(heads) + 1) * tokens * width
    return Case(
        "row-wise, forward and backward" if backward else "row-wise, forward",
        f"rope{' fwd+bwd' * backward} {samples}x{tokens}x(32+8)x{width} {SHORT_NAMES[dtype]}",
        inputs,
        tileops.rope,
        rope,
        bytes_moved=forward_bytes * (1 + backward),
        peers={"liger": peer(LIGER, "liger_rope")},
        recipe=Recipe(partial(rotary, backward=backward), shape, dtype),
    )


CASES = [
    row_op("softmax", (1, 128256), 4.6, float32),
    row_op("softmax", (16, 151936), 11.3, float32),
    row_op("softmax", (4096, 50257), 304.8),
    row_op("softmax", (2048, 131072), 370.5),
    row_op("softmax", (16384, 4096), 93.1),
    row_op("softmax", (262144, 197), 79.6),
    row_op("rms_norm", (16, 4096), 2.5),
    row_op("rms_norm", (16384, 4096), 94.5),
    row_op("rms_norm", (524288, 128), 94.0),
    row_op("layer_norm", (65536, 768), 72.1),
    row_op("cross_entropy", (4096, 128256), 344.5),
    row_op("cross_entropy", (4096, 50257), 154.5),
    row_op("capped cross_entropy", (4096, 50257)),
    row_op("layer_norm", (65536, 769)),
    row_op("add_rms_norm", (16384, 4096)),
    row_op("quantize_rowwise fp8", (16384, 4096)),
    row_op("quantize_rowwise int8", (16384, 4096)),
    rotary((4, 4096)),
    row_op("rms_norm", (16384, 4096), 249.1, passes=5),
    row_op("rms_norm", (524288, 128), 249.2, passes=5),
    row_op("layer_norm", (25216, 768), 74.9, passes=5),
    row_op("softmax", (16384, 4096), 232.2, passes=5),
    row_op("cross_entropy", (4096, 128256), 1121, passes=3),
    row_op("cross_entropy", (8192, 50257), 906.1, passes=3),
    row_op("add_rms_norm", (16384, 4096), passes=8),
    rotary((4, 4096), backward=True),
]
