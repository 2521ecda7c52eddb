"""Steps that PyTorch has no function for. Each runs on tensors, and the tracer knows it by name."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..runtime.operands import HALVES
from .operations import OPERATIONS

LAST = (-1,)


def _intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any) -> Any:
        tensors = [x for x in args if isinstance(x, Tensor)]
        if has_torch_function(args):
            return handle_torch_function(call, tensors, *args)
        return function(*args)

    return call


@_intrinsic
def wide(x: Tensor) -> Tensor:
    """A 16-bit float as float32. In a kernel, a value that was just computed is not rounded."""
    return x.float() if x.dtype in HALVES else x


@_intrinsic
def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `wide`."""
    return x.to(dtype)


@_intrinsic
def primitive(op: str, *operands: Any) -> Tensor:
    """An elementwise row of `OPERATIONS`."""
    reference = OPERATIONS[op].reference
    assert reference
    return reference(*operands)


@_intrinsic
def sum_exp(x: Tensor, dims: list[int]) -> Tensor:
    """Of `x` less its maximum. It has no derivative of its own: see `derived`."""
    return (x - x.detach().amax(dims, keepdim=True)).exp().sum(dims, keepdim=True)


@_intrinsic
def moments(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """The mean, and the sum of the squared distances from it."""
    mean = x.mean(dims, keepdim=True)
    return mean, (x - mean).square().sum(dims, keepdim=True)


@_intrinsic
def count(x: Tensor, dims: Sequence[int] = LAST) -> Any:
    return float(math.prod([x.shape[dim] for dim in dims]))


@_intrinsic
def share(x: Tensor, dims: Sequence[int] = LAST) -> Any:
    """One over `count`."""
    return 1 / (math.prod([x.shape[dim] for dim in dims]) or 1)


@_intrinsic
def derived(name: str, dims: Sequence[int], value: Tensor, *sources: Any) -> Tensor:
    """`value`, whose gradient goes to the first source as `STATED[name]` says, along `dims`."""
    return value


@_intrinsic
def in_groups(x: Tensor) -> Tensor:
    """Says that the dimensions are samples, groups, a group's channels and then those of pixels."""
    return x


@_intrinsic
def columns(x: Tensor) -> Tensor:
    """The number of each of the last dimension's positions."""
    return torch.arange(x.shape[-1], dtype=torch.int32, device=x.device)


@_intrinsic
def take(x: Tensor, at: Tensor, fault: str) -> Tensor:
    """One element of each row. `at` has a last dimension of 1. `fault` is the assertion's text."""
    return x.expand(*at.shape[:-1], -1).gather(-1, at)
