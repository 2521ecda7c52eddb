"""What the ops of several families ask of their arguments."""

import functools
import math
from typing import Any

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def autocasts(x: Any) -> bool:
    """Whether CUDA autocast converts this argument."""
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64


def narrowed(x: Any) -> Any:
    """An argument as CUDA autocast gives it to an op that it runs in 16 bits."""
    return x.to(torch.get_autocast_dtype("cuda")) if autocasts(x) else x


def float32_under_autocast(x: torch.Tensor, *args: Any) -> tuple[Any, ...]:
    """The `Op.autocast` of an op that autocast runs in float32, and whose dtype comes last."""
    return x, *args[:-1], torch.float32 if args[-1] is None and autocasts(x) else args[-1]


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that is computed in: one of the same kind, with at least 32 bits."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


@functools.cache
def range_of(dtype: torch.dtype) -> tuple[float, float]:
    """Of the finite numbers that eager converts to this dtype without an error."""
    if dtype == torch.bool:
        return -math.inf, math.inf
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min or -info.max, info.max  # A negative number wraps into an unsigned dtype.


def unwrapped(number: Any) -> Any:
    """PyTorch's functions take NumPy's scalars, and a schema's `Scalar` does not."""
    if type(number) in (int, float) or torch.compiler.is_dynamo_compiling():
        return number
    return number.item() if type(number).__module__ == "numpy" and not number.ndim else number


def check_out_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and not dtype.is_floating_point:
        raise ValueError(f"out_dtype must be a floating-point dtype, but got {dtype}")
