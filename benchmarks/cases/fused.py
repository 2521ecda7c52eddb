from functools import partial

import torch
from torch import Tensor, bfloat16
from torch.nn import functional as F

import torch_tileops as tileops

from ..case import SHORT_NAMES, Case, Function, Margins, Recipe

SAMPLES = 8
"""Of `modulate`, each with a scale and a shift of its own."""


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def normalize(x: Tensor) -> Tensor:
    return x / x.square().sum(-1, keepdim=True).sqrt().clamp_min(1e-12)


def entropy(x: Tensor) -> Tensor:
    log_p = x.float().log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def divergence(x: Tensor, y: Tensor) -> Tensor:
    log_p, log_q = x.float().log_softmax(-1), y.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


PASSES = {modulate: 5, normalize: 5, entropy: 3, divergence: 6}
"""With the backward, the fewest bytes in units of the first input."""


def fused(
    function: Function,
    shape: tuple[int, int],
    target: float | None = None,
    dtype: torch.dtype = bfloat16,
    backward: bool = False,
) -> Case:
    rows, width = shape
    shapes: list[tuple[int, ...]] = [shape] * (2 if function is divergence else 1)
    if function is modulate:
        shapes = [(SAMPLES, -(-rows // SAMPLES), width), *[(SAMPLES, 1, width)] * 2]
    draw = partial(torch.randn, dtype=dtype, requires_grad=backward)
    return Case(
        "fused rows",
        f"{function.__name__}{' fwd+bwd' * backward} {rows}x{width} {SHORT_NAMES[dtype]}",
        lambda device: tuple(draw(each, device=device) for each in shapes),
        tileops.fuse(function),
        function,
        target,
        bytes_moved=PASSES[function] * rows * width * dtype.itemsize if backward else None,
        few_rows=rows <= 16,
        recipe=Recipe(
            lambda shape, dtype: fused(function, shape, None, dtype, backward), shape, dtype
        ),
        margins=Margins(1.03, 1.5, 3.5),
    )


CASES = [
    fused(modulate, (32768, 1152), 64.5),
    fused(modulate, (32768, 1152), 185.5, backward=True),
    fused(normalize, (262144, 129), 134.9, backward=True),
    fused(entropy, (4096, 50257), 201.8),
    fused(entropy, (8, 151936), 6.9),
    fused(entropy, (2048, 151936), 894.8, backward=True),
    fused(divergence, (2048, 128256), 506.1),
    fused(divergence, (4096, 50257), 1182, backward=True),
]
