"""Writes a plan as the list of integers that `csrc/plan.h` reads."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch

from .kernels import Kernel
from .plan import Launch, Plan, Reference, TensorMap

MAX_GRID = 2**31 - 1
TENSOR_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # The driver's unsigned type of each width.
TENSOR_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


def no_plan(is_forced: bool, counters: int) -> list[int]:
    return [False, is_forced, counters, 0, 0, 0, 0]


def encode(
    plan: Plan, kernels: Sequence[Kernel], is_forced: bool = True, counters: int = 0
) -> list[int]:
    """Raises OverflowError if a number does not fit the place it is meant for."""
    buffers = (*plan.outputs, *plan.scratch)
    words = [True, is_forced, counters, len(plan.outputs), len(buffers)]
    for buffer in buffers:
        if buffer is None:
            words += (-1, 0, 0)
        else:
            shape, strides, dtype = buffer
            words += (_dtype_code(dtype), len(shape), *shape, len(strides), *strides)
    words.append(len(plan.launches))
    for launch, kernel in zip(plan.launches, kernels, strict=True):
        words += _encode_launch(launch, kernel)
    words.append(len(plan.bounds))
    for slot, *ends in plan.bounds:
        words += (slot, *struct.unpack("qq", struct.pack("dd", *ends)))
    return words


def _encode_launch(launch: Launch, kernel: Kernel) -> list[int]:
    spec, grid, block, params, cluster, shared_bytes = launch
    if grid > MAX_GRID:
        raise OverflowError(f"{grid} CTAs do not fit a grid")
    constants: list[int] = []
    references: list[int] = []
    views: list[list[int]] = []
    _sort_params(params, constants, references, views)
    if len(constants) != len(kernel.params.format):
        raise TypeError(f"{spec.name} takes {len(kernel.params.format)} parameters")
    try:
        kernel.params.pack(*constants)
    except struct.error:
        raise OverflowError("a size or a stride does not fit a 32-bit kernel parameter") from None

    words = [kernel.handle, grid, block, cluster, kernel.shared_bytes + shared_bytes]
    words += [kernel.overlaps, len(constants), *constants]
    words += [len(references) // 4, *references, len(views)]
    for view in views:
        words += view
    return words


def _sort_params(
    params: Sequence[Any], constants: list[int], references: list[int], views: list[list[int]]
) -> None:
    """Append each parameter to `constants`, as 0 if one of the other two lists has its value."""
    for param in params:
        kind = type(param)
        if kind is int or kind is bool:
            constants.append(param)
        elif kind is Reference:
            references += (len(constants), param.source, param.index, param.offset)
            constants.append(0)
        elif kind is TensorMap:
            views.append(_encode_view(len(constants), param))
            constants.append(0)
        else:
            _sort_params(param, constants, references, views)


def _encode_view(position: int, view: TensorMap) -> list[int]:
    base, sizes, strides, box = view.base, view.sizes, view.strides, view.box
    kind, swizzle = TENSOR_MAP_TYPES[view.itemsize], TENSOR_MAP_SWIZZLES[view.swizzle]
    words = [position, base.source, base.index, base.offset, kind, swizzle]
    return [*words, len(sizes), *sizes, len(strides), *strides, len(box), *box]


@functools.cache
def _dtype_code(dtype: torch.dtype) -> int:
    return int(torch.ops._tileops.dtype_code(dtype))
