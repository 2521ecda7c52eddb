import dataclasses
import functools

import torch
from torch import Tensor
from torch.nn import functional

import torch_tileops as tileops

from .. import quack_products
from ..case import SHORT_NAMES, Case, Recipe, Shape

DTYPES = torch.float16, torch.bfloat16


def _draw(
    m: int, n: int, k: int, dtype: torch.dtype, grad: bool, device: str
) -> tuple[Tensor, ...]:
    return tuple(
        torch.randn(rows, k, dtype=dtype, device=device, requires_grad=grad) for rows in (m, n)
    )


def linear(sizes: Shape, target: float | None = None, dtype: torch.dtype = torch.bfloat16) -> Case:
    m, n, k = sizes
    return Case(
        "matmul",
        f"linear m{m} n{n} k{k} {SHORT_NAMES[dtype]}",
        functools.partial(_draw, m, n, k, dtype, False),
        tileops.linear,
        functional.linear,
        target,
        flops=2 * m * n * k,
        peers={"quack": quack_products.linear},
        recipe=Recipe(lambda sizes, dtype: linear(sizes, None, dtype), sizes, dtype, DTYPES),
    )


def linear_with_backward(sizes: Shape, dtype: torch.dtype = torch.bfloat16) -> Case:
    (m, n, k), case = sizes, linear(sizes, None, dtype)
    return dataclasses.replace(
        case,
        name=case.name.replace("linear", "linear fwd+bwd"),
        inputs=functools.partial(_draw, m, n, k, dtype, True),
        bytes_moved=2 * (2 * m * n + 3 * (m + n) * k),
        flops=3 * case.flops,
        peers={},
        recipe=Recipe(linear_with_backward, sizes, dtype, DTYPES),
    )


CASES = [
    linear((4096, 4096, 4096), 183.0),
    linear((8192, 8192, 8192), 1433),
    linear((8192, 14336, 4096), 1260),
    linear((1, 4096, 4096), 19.1),
    linear((16, 14336, 4096), 45.4),
    linear((16, 4096, 14336), 47.3),
    linear((128, 4096, 4096), 19.4),
    linear((8192, 50257, 768), 1111),
    linear((4095, 4097, 4093), 244.9),
    linear((64, 64, 262144), 34.4),
    linear((128, 4096, 4093)),
    linear_with_backward((8192, 50257, 768)),
]
