"""Writes a plan as the list of integers that `csrc/plan.h` reads."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .kernels import Kernel
from .plan import Launch, Plan, Reference

SERVED, DECLINED, REFUSED = range(3)
MAX_GRID = 2**31 - 1
TENSOR_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # The driver's unsigned type of each width.
TENSOR_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


def no_plan(verdict: int) -> list[int]:
    return [verdict, 0, 0, 0]


def encode(plan: Plan, kernels: Sequence[Kernel]) -> list[int]:
    """Raises OverflowError if a number does not fit the place it is meant for."""
    buffers = (*plan.outputs, *plan.scratch)
    words = [SERVED, len(plan.outputs), len(buffers)]
    for buffer in buffers:
        if buffer is None:
            words += (-1, 0, 0)
        else:
            shape, strides, dtype = buffer
            words += (_dtype_code(dtype), len(shape), *shape, len(strides), *strides)
    words.append(len(plan.launches))
    for launch, kernel in zip(plan.launches, kernels, strict=True):
        words += _encode_launch(launch, kernel)
    return words


def flatten(params: tuple[Any, ...]) -> list[Any]:
    flat = []
    for param in params:
        if isinstance(param, tuple):
            flat += flatten(param)
        else:
            flat.append(param)
    return flat


def _encode_launch(launch: Launch, kernel: Kernel) -> list[int]:
    if launch.grid > MAX_GRID:
        raise OverflowError(f"{launch.grid} CTAs do not fit a grid")
    constants = flatten(launch.params)
    if len(constants) != len(kernel.param_bytes):
        raise TypeError(f"{launch.kernel.name} takes {len(kernel.param_bytes)} parameters")

    references: list[int] = []
    views: list[list[int]] = []
    for position, param in enumerate(constants):
        if isinstance(param, int):
            if not -(2**31) <= param < 2**31 and kernel.param_bytes[position] < 8:
                raise OverflowError(f"{param} does not fit a 32-bit kernel parameter")
            continue
        constants[position] = 0
        if isinstance(param, Reference):
            references += (position, param.source, param.index, param.offset)
        else:
            view = [position, param.base.source, param.base.index, param.base.offset]
            view += (TENSOR_MAP_TYPES[param.itemsize], TENSOR_MAP_SWIZZLES[param.swizzle])
            for values in (param.sizes, param.strides, param.box):
                view += (len(values), *values)
            views.append(view)

    shared_bytes = kernel.shared_bytes + launch.shared_bytes
    words = [kernel.handle, launch.grid, launch.block, launch.cluster, shared_bytes]
    words += (kernel.overlaps, len(constants), *constants)
    words += (len(references) // 4, *references, len(views))
    for view in views:
        words += view
    return words


@functools.cache
def _dtype_code(dtype: torch.dtype) -> int:
    return int(torch.ops._tileops.dtype_code(dtype))
