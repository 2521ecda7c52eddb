"""Where a call's tensors lie, and the one direction in which vectors run in all of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...copies.planner import copy_launches
from ...primitives.hardware import VECTOR_BYTES
from ...runtime.dims import Sizes, coalesce
from ...runtime.geometry import Geometry, Gpu
from ...runtime.layout import dense_strides
from ...runtime.plan import Launch, PlanBuilder, Reference
from .params import Access, Strided
from .tiling import MAX_COUNT, Planes

Operand = tuple[Access, Any]
"""With the kernel's parameters for it."""


class Site(NamedTuple):
    """Where a tensor lies. Its strides are along the frame's axes, and 0 where it is broadcast."""

    address: Reference
    dtype: torch.dtype
    misalignment: int
    strides: Sizes


class Frame(NamedTuple):
    sizes: Sizes
    ends: tuple[int, int, int]
    """Of the axes that number the samples, the groups, and a group's channels. Pixels follow."""

    def counts(self) -> list[int]:
        """Of samples, groups, channels in a group, and pixels."""
        cuts = 0, *self.ends, None
        return [math.prod(self.sizes[cuts[i] : cuts[i + 1]]) for i in range(4)]

    def strides(self, x: Site, *cuts: int | None) -> Any:
        """One for the axes between each two cuts, or None if those are not evenly spaced."""
        spans = [slice(a, b) for a, b in zip((0, *cuts), cuts, strict=False)]
        runs = [coalesce(self.sizes[span], [x.strides[span]]) for span in spans]
        if any(len(run) > 1 for run in runs):
            return None
        return tuple([run[0].strides[0] if run else 0 for run in runs])

    def element_strides(self, x: Site) -> Any:
        return self.strides(x, self.ends[0], self.ends[2], None)

    def varies(self, x: Site) -> bool:
        """Whether it must be read element by element."""
        strides = self.strides(x, *self.ends, None)
        extent = sum((size - 1) * step for size, step in zip(self.sizes, x.strides, strict=True))
        return strides is None or strides[3] != 0 or extent > MAX_COUNT

    def by_plane(self, x: Site) -> Operand:
        return Access.PLANE, Strided(x.address, self.strides(x, *self.ends))


class Layout:
    """That of most of the `tensors`. Any that has another is copied, through scratch."""

    def __init__(
        self, gpu: Gpu, frame: Frame, builder: PlanBuilder, tensors: Sequence[Site]
    ) -> None:
        self.gpu, self.frame, self.builder = gpu, frame, builder
        self.copies_in, self.copies_out = list[Launch](), list[Launch]()
        samples, groups, depth, pixels = frame.counts()
        layouts = [frame.element_strides(x) or (0, 0, 0) for x in tensors]
        votes = [sum(own[column] == 1 for own in layouts) for column in (2, 1)]
        across_channels = pixels == 1 or votes[1] > votes[0]
        self.length, self.column = (groups * depth, 1) if across_channels else (pixels, 2)
        itemsize = max([x.dtype.itemsize for x in tensors], default=4)
        vector = math.gcd(VECTOR_BYTES // itemsize, self.length)
        for x, own in zip(tensors, layouts, strict=True):
            if self._suits(x):
                others = own[0], own[3 - self.column]
                vector = math.gcd(vector, x.misalignment // x.dtype.itemsize, *others)
        self.planes = Planes(samples, groups, depth, pixels, across_channels, vector, itemsize)

    def _suits(self, x: Site) -> bool:
        strides = self.frame.element_strides(x)
        return strides is not None and (strides[self.column] == 1 or self.length == 1)

    def by_element(self, x: Site, *, is_read: bool) -> Operand:
        sizes, (first, _, end) = self.frame
        if not self._suits(x):
            order = list(range(len(sizes)))
            if self.planes.across_channels:
                order = [*range(first), *range(end, len(sizes)), *range(first, end)]
            scratch = self.builder.scratch(math.prod(sizes) * x.dtype.itemsize)
            own, x = x, Site(scratch, x.dtype, 0, dense_strides(sizes, order[::-1]))
            pairs = [
                (Geometry(sizes, y.strides, y.dtype, y.misalignment), y.address) for y in (own, x)
            ]
            source, destination = pairs if is_read else pairs[::-1]
            copies = self.copies_in if is_read else self.copies_out
            copies += copy_launches(self.gpu, *source, *destination)
        strides = self.frame.element_strides(x)
        return Access.ELEMENT, Strided(x.address, (strides[0], strides[3 - self.column]))
