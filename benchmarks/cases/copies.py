from collections.abc import Callable

import torch
from torch import Tensor, bfloat16, float8_e4m3fn, float32

import torch_tileops as tileops

from ..case import Case

COUNT = 2**26


def cast(
    name: str, source: torch.dtype, dtype: torch.dtype, target: float, offset: int = 0
) -> Case:
    return Case(
        "copies",
        f"cast 2^26 {name}",
        lambda device: (torch.randn(COUNT + offset, dtype=source, device=device)[offset:],),
        lambda x: tileops.cast(x, dtype),
        lambda x: x.to(dtype),
        target,
    )


def rearrange(
    name: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    view: Callable[[Tensor], Tensor],
    target: float,
) -> Case:
    return Case(
        "copies",
        name,
        lambda device: (view(torch.randn(shape, dtype=dtype, device=device)),),
        tileops.contiguous,
        lambda x: x.contiguous(),
        target,
    )


CASES = [
    Case(
        "copies",
        "clone 2^26 bf16",
        lambda device: (torch.randn(COUNT, dtype=bfloat16, device=device),),
        tileops.clone,
        lambda x: x.clone(),
        93.7,
    ),
    cast("f32->bf16", float32, bfloat16, 136.9),
    cast("bf16->float32", bfloat16, float32, 142.0),
    cast("bf16->float8_e4m3fn", bfloat16, float8_e4m3fn, 69.6),
    cast("f32->bf16 offset 1", float32, bfloat16, 136.3, offset=1),
    rearrange("transpose 8192x8192 bf16", (8192, 8192), bfloat16, Tensor.t, 97.9),
    rearrange("transpose 8191x8193 f32", (8191, 8193), float32, Tensor.t, 200.2),
    rearrange(
        "permute 8x4096x32x128 bshd->bhsd bf16",
        (8, 4096, 32, 128),
        bfloat16,
        lambda x: x.transpose(1, 2),
        189.3,
    ),
]
