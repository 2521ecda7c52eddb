"""Products of fp8 operands, and of 16-bit inputs with an 8-bit weight."""

import dataclasses
from functools import partial

import torch
from torch import Tensor, bfloat16
from torch.nn import functional as F

import torch_tileops as tileops

from ..case import FLOPS_PER_US, Case, Margins, Recipe, Shape

GROUP, MARGINS = "8-bit products", Margins(1.03, 1.25, 2.5)
FP8_FLOPS_PER_US = 1520e6


def _one_scale(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, scale_a[0, 0], scale_b[0, 0], out_dtype=bfloat16)


def scaled_mm(sizes: Shape, target: float | None = None) -> Case:
    """All scales are equal, so that cuBLAS's faster kernel for one scale gives the result."""
    m, n, k = sizes

    def inputs(device: str) -> tuple[Tensor, ...]:
        a, b = (torch.randn(rows, k, device=device).to(torch.float8_e4m3fn) for rows in (m, n))
        return a, b.T, *[torch.full(shape, 0.3, device=device) for shape in ((m, 1), (1, n))]

    return Case(
        GROUP,
        f"scaled_mm fp8 m{m} n{n} k{k}",
        inputs,
        partial(tileops.scaled_mm, out_dtype=bfloat16),
        partial(torch._scaled_mm, out_dtype=bfloat16),
        target,
        flops=round(2 * m * n * k * FLOPS_PER_US / FP8_FLOPS_PER_US),
        peers={"cublaslt": lambda: _one_scale},
        recipe=Recipe(
            lambda sizes, _: scaled_mm((sizes[0], *[x // 16 * 16 for x in sizes[1:]])),
            sizes,
            bfloat16,
            (bfloat16,),
        ),
        margins=MARGINS,
    )


def _widened(x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, values.to(x.dtype)) * scales[:, 0].to(x.dtype)


def int8_weight(sizes: Shape, target: float | None = None) -> Case:
    m, n, k = sizes

    def inputs(device: str) -> tuple[Tensor, ...]:
        values = torch.randint(-127, 128, (n, k), dtype=torch.int8, device=device)
        return (
            torch.randn(m, k, dtype=bfloat16, device=device),
            values,
            torch.rand(n, 1, device=device) / 100,
        )

    return Case(
        GROUP,
        f"bf16 x int8 weight m{m} n{n} k{k}",
        inputs,
        tileops.quantized_linear,
        _widened,
        target,
        flops=2 * m * n * k,
        recipe=Recipe(lambda sizes, _: int8_weight(sizes), sizes, bfloat16, (bfloat16,)),
        margins=MARGINS,
    )


def beside_16_bits(sizes: Shape) -> Case:
    """With many tokens, the peer is the product with a weight that was widened beforehand."""
    case = int8_weight(sizes)

    def inputs(device: str) -> tuple[Tensor, ...]:
        x, values, scales = case.inputs(device)
        return x, values, scales, (values * scales).to(x.dtype)

    return dataclasses.replace(
        case,
        name=f"{case.name} beside bf16",
        inputs=inputs,
        ours=lambda x, values, scales, wide: tileops.quantized_linear(x, values, scales),
        eager=lambda x, values, scales, wide: F.linear(x, wide),
        is_compilable=False,
        recipe=None,
        margins=Margins(1.15, 1.5, 2.5),
    )


CASES = [
    scaled_mm((8192, 14336, 4096), 714.7),
    scaled_mm((4096, 4096, 4096), 106.2),
    scaled_mm((512, 4096, 14336), 47.3),
    scaled_mm((16, 14336, 4096), 24.9),
    int8_weight((1, 14336, 4096), 22.9),
    int8_weight((16, 4096, 14336), 27.9),
    *map(beside_16_bits, [(512, 14336, 4096), (8192, 14336, 4096), (8192, 3072, 1024)]),
]
