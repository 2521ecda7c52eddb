from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, bfloat16, float32
from torch.nn import functional

import torch_tileops as tileops

from ..case import SHORT_NAMES, Case, Function

COUNT = 2**26
GATED = (4096, 14336)


def normal(*shapes: Any, dtype: torch.dtype = bfloat16, grad: bool = False) -> Callable[[str], Any]:
    return lambda device: tuple(
        torch.randn(shape, dtype=dtype, device=device, requires_grad=grad) for shape in shapes
    )


def unary(op: str, dtype: torch.dtype, target: float, low: float, high: float) -> Case:
    precise = getattr(torch, op.removeprefix("fast_"))
    return Case(
        "elementwise",
        f"{op} 2^26 {SHORT_NAMES[dtype]}",
        lambda device: (torch.empty(COUNT, dtype=dtype, device=device).uniform_(low, high),),
        getattr(tileops, op),
        lambda x: precise(x),
        target,
    )


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return functional.silu(a) * b


def liger_swiglu() -> Function:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply


def chain(x: Tensor, y: Tensor) -> Tensor:
    return torch.tanh(x * y + 0.5) * torch.sigmoid(y) - x


CASES = [
    unary("fast_exp", bfloat16, 94.0, -4, 4),
    unary("fast_sin", bfloat16, 93.7, -3, 3),
    unary("fast_tan", bfloat16, 93.7, -1.27, 1.27),
    unary("fast_log10", bfloat16, 94.9, 0.3, 4.3),
    unary("fast_exp", float32, 185.4, -4, 4),
    unary("tanh", bfloat16, 93.8, -3, 3),
    Case(
        "elementwise", "lt 2^26 bf16", normal(COUNT, COUNT), tileops.lt, lambda a, b: a < b, 113.1
    ),
    Case(
        "elementwise",
        "add 16384x4096+4096 bf16",
        normal((16384, 4096), 4096),
        tileops.add,
        lambda a, b: a + b,
        93.9,
    ),
    Case(
        "elementwise",
        "swiglu 4096x14336 bf16",
        normal(GATED, GATED),
        tileops.swiglu,
        swiglu,
        119.9,
        peers={"liger": liger_swiglu},
    ),
    Case(
        "elementwise",
        "pointwise chain of six 2^26 bf16",
        normal(COUNT, COUNT),
        tileops.pointwise(chain),
        chain,
    ),
    Case(
        "row-wise, forward and backward",
        "swiglu fwd+bwd 4096x14336 bf16",
        normal(GATED, GATED, grad=True),
        tileops.swiglu,
        swiglu,
        320.1,
        bytes_moved=8 * GATED[0] * GATED[1] * bfloat16.itemsize,
        peers={"liger": liger_swiglu},
    ),
]
