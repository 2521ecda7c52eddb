"""Reduces any tensor and set of dimensions to the fewest axes that describe the same work."""

import math
from collections.abc import Collection

from ..runtime.dims import Sizes, coalesce, join
from ..runtime.geometry import Geometry
from ..runtime.plan import Decline
from .params import MINOR_AXES, Axis, Outer

SPARE_AXIS = Axis(1, 0, 0)
TOO_MANY_AXES = Decline(
    "the input has too many dimensions that are not adjacent in memory; pass a contiguous tensor"
)


def split_axes(
    x: Geometry, dims: Collection[int], keep_order: bool
) -> tuple[list[Axis], list[Axis]]:
    """The kept and the reduced axes, each fastest first, without those of size 1.

    Kept axes are in the order of the input's memory, and have their strides in a contiguous
    output. With `keep_order`, which an index needs, reduced axes stay in their logical order.
    """
    kept: list[Axis] = []
    reduced: list[Axis] = []
    out_stride = 1
    for dim in range(len(x.shape) - 1, -1, -1):
        size = x.shape[dim]
        if size == 1:
            continue
        if dim in dims:
            reduced.append(Axis(size, x.strides[dim], 0))
        else:
            kept.append(Axis(size, x.strides[dim], out_stride))
            out_stride *= size
    if len(kept) > 1:
        kept = _join(in_memory_order(kept))
    if len(reduced) > 1:
        reduced = _join(reduced if keep_order else in_memory_order(reduced))
    return kept, reduced


def along(x: Geometry, dim: int, out_strides: Sizes) -> tuple[Axis, list[Axis]] | Decline:
    """For an op that works along one dimension: that one, and the others, last first."""
    axes = [*map(Axis, x.shape, x.strides, out_strides)] or [Axis(1, 1, 1)]
    if not -len(axes) <= dim < len(axes):
        return Decline("the dimension is out of range")
    inner = axes.pop(dim)
    sizes, *strides = zip(*axes or [SPARE_AXIS], strict=True)
    others = [Axis(size, *steps) for size, steps in coalesce(sizes, strides)]
    return (inner, others) if len(others) <= MINOR_AXES + 1 else TOO_MANY_AXES


def as_outer(axes: list[Axis]) -> Outer:
    """Without axes of size 1, since the kernels take one for the end of the minor axes."""
    *minor, (size, stride, out_stride) = [x for x in axes if x.size != 1] or [SPARE_AXIS]
    count = size * math.prod([axis.size for axis in minor])
    return Outer((*minor, *[SPARE_AXIS] * (MINOR_AXES - len(minor))), stride, out_stride, count)


def in_memory_order(axes: list[Axis]) -> list[Axis]:
    """Expanded axes go last: stepping along one reads nothing new."""
    return sorted(axes, key=lambda axis: (axis.stride == 0, axis.stride))


def _join(axes: list[Axis]) -> list[Axis]:
    return [Axis(size, *strides) for size, strides in join([(a[0], a[1:]) for a in axes])]
