"""Plans ATen's `cat`, which `stack` calls too, as a copy of each input into its place."""

import functools
import math
from collections.abc import Sequence

import torch

from ..runtime.dims import Sizes, coalesce
from ..runtime.geometry import Geometry, Target
from ..runtime.layout import contiguous_strides, dense_strides
from ..runtime.operands import FLOATS
from ..runtime.plan import Buffer, Decline, Launch, Plan, buffer_address
from .planner import CHANNELS_LAST, route_copy

MIN_BYTES, FEW = 2**21, 8
"""Each input takes a launch, and eager one for all. So inputs must be so large on average, or in
`force` mode so few."""


def plan_cat(
    target: Target, tensors: Sequence[Geometry], dim: int, out: Geometry | None = None
) -> Plan | Decline:
    rank = len(tensors[0].shape) if tensors else 0
    if not -rank <= dim < rank:
        return Decline("there is no input, or dim is out of range")
    first, dim, dtypes = tensors[0], dim % rank, {x.dtype for x in tensors}
    others = {(len(x.shape), x.shape[:dim], x.shape[dim + 1 :]) for x in tensors}
    if len(others) > 1 or any(0 in x.shape for x in tensors):
        return Decline("an input is empty, or the sizes differ outside dim")
    if len(dtypes) > 1 and not dtypes <= set(FLOATS):
        return Decline("the dtypes differ, and not all are float16, bfloat16 or float32")
    dtype = functools.reduce(torch.promote_types, dtypes)
    shape = (*first.shape[:dim], sum(x.shape[dim] for x in tensors), *first.shape[dim + 1 :])
    is_large = math.prod(shape) * dtype.itemsize >= MIN_BYTES * len(tensors)
    if not is_large and (not target.force or len(tensors) > FEW):
        return Decline("eager is faster on small inputs")

    orders = [
        order for order in CHANNELS_LAST.values() if all(_suggests(x, order) for x in tensors)
    ]
    layout = functools.partial(dense_strides, order=orders[0]) if orders else contiguous_strides
    y = out or Geometry(shape, layout(shape), dtype)
    if (y.shape, y.dtype) != (shape, dtype):
        return Decline("out has another shape or dtype than the result")
    is_usual = all(_has_strides(x, layout(x.shape)) for x in (*tensors, y))
    if is_usual and len(dtypes) == 1 and not target.force:
        return Decline("eager is as fast on inputs of one dtype and of the result's layout")

    launches, offset = list[Launch](), 0
    for x in tensors:
        place = Geometry(x.shape, y.strides, dtype, (y.misalignment + offset) % 32)
        address = (out.address if out else buffer_address(0)) + offset
        routed = route_copy("cat", target, place, address, [x])
        if isinstance(routed, Decline):
            return routed
        launches += routed[1]
        offset += x.shape[dim] * y.strides[dim] * dtype.itemsize
    return Plan(routed[0], () if out else (Buffer(*y[:3]),), tuple(launches))


def _has_strides(x: Geometry, strides: Sizes) -> bool:
    return all(own == wanted for _, (own, wanted) in coalesce(x.shape, [x.strides, strides]))


def _suggests(x: Geometry, order: Sequence[int]) -> bool:
    """Whether eager takes these strides for a channels-last `order`, gaps or not."""
    if len(order) != len(x.shape) or not x.strides[1]:
        return False
    reach = x.strides[1]
    for dim in order:
        # With one element in a sample, the strides fit both layouts, and contiguous wins.
        if x.strides[dim] < reach or (dim == 0 and reach == x.strides[1]):
            return False
        reach = x.strides[dim] * x.shape[dim]
    return True
