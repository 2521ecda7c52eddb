from functools import partial

import torch
from torch import Tensor, bfloat16, float8_e4m3fn, float32

import torch_tileops as tileops

from ..case import SHORT_NAMES, Case, Recipe, Shape, label

FLAT = (2**26,)
DESTINATIONS = {"bf16": bfloat16, "float32": float32, "float8_e4m3fn": float8_e4m3fn}


def clone(shape: Shape, dtype: torch.dtype, target: float | None = None) -> Case:
    return Case(
        "copies",
        f"clone {label(shape, dtype)}",
        lambda device: (torch.randn(shape, dtype=dtype, device=device),),
        tileops.clone,
        lambda x: x.clone(),
        target,
        recipe=Recipe(clone, shape, dtype),
    )


def cast(
    to: str, shape: Shape, source: torch.dtype, target: float | None = None, offset: int = 0
) -> Case:
    dtype = DESTINATIONS[to]
    sources = tuple(other for other in SHORT_NAMES if other != dtype)
    return Case(
        "copies",
        f"cast {label(shape, source)}->{to}{f' offset {offset}' if offset else ''}",
        lambda device: (torch.randn(shape[0] + offset, dtype=source, device=device)[offset:],),
        lambda x: tileops.cast(x, dtype),
        lambda x: x.to(dtype),
        target,
        recipe=Recipe(partial(cast, to, offset=offset), shape, source, sources),
    )


def rearrange(shape: Shape, dtype: torch.dtype, target: float | None = None) -> Case:
    """Transposes a matrix, or swaps the tokens and the heads of attention's four dimensions."""
    sizes, is_matrix = "x".join(map(str, shape)), len(shape) == 2
    name = f"transpose {sizes}" if is_matrix else f"permute {sizes} bshd->bhsd"

    def inputs(device: str) -> tuple[Tensor]:
        x = torch.randn(shape, dtype=dtype, device=device)
        return (x.t() if is_matrix else x.transpose(1, 2),)

    return Case(
        "copies",
        f"{name} {SHORT_NAMES[dtype]}",
        inputs,
        tileops.contiguous,
        lambda x: x.contiguous(),
        target,
        recipe=Recipe(rearrange, shape, dtype),
    )


def masked_copy(shape: Shape, dtype: torch.dtype) -> Case:
    def inputs(device: str) -> tuple[Tensor, ...]:
        destination, source = (torch.randn(shape, dtype=dtype, device=device) for _ in range(2))
        return destination, source, torch.rand(shape, device=device) < 0.5

    return Case(
        "copies",
        f"copy_ {label(shape, dtype)} random mask",
        inputs,
        lambda destination, source, mask: tileops.copy_(destination, source, mask=mask),
        lambda destination, source, mask: torch.where(mask, source, destination),
        recipe=Recipe(masked_copy, shape, dtype),
    )


CASES = [
    clone(FLAT, bfloat16, 93.7),
    cast("bf16", FLAT, float32, 136.9),
    cast("float32", FLAT, bfloat16, 142.0),
    cast("float8_e4m3fn", FLAT, bfloat16, 69.6),
    cast("bf16", FLAT, float32, 136.3, offset=1),
    rearrange((8192, 8192), bfloat16, 97.9),
    rearrange((8191, 8193), float32, 200.2),
    rearrange((8, 4096, 32, 128), bfloat16, 189.3),
    masked_copy((2**25,), bfloat16),
]
