"""Reduces any tensor and set of dimensions to the fewest axes that describe the same work."""

from collections.abc import Collection

from ..runtime.dims import join
from ..runtime.geometry import Geometry
from .params import Axis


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


def in_memory_order(axes: list[Axis]) -> list[Axis]:
    """Expanded axes go last: stepping along one reads nothing new."""
    return sorted(axes, key=lambda axis: (axis.stride == 0, axis.stride))


def _join(axes: list[Axis]) -> list[Axis]:
    return [Axis(size, *strides) for size, strides in join([(a[0], a[1:]) for a in axes])]
