"""Plans a graph over samples, groups, channels and pixels as passes and merges."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...copies.planner import copy_launches
from ...elementwise.problem import axis
from ...expr.fusion import Fusion, Size
from ...primitives.hardware import MAX_THREADS, VECTOR_BYTES, WARP
from ...runtime.dims import Sizes, coalesce
from ...runtime.geometry import Geometry, Target
from ...runtime.layout import dense_strides
from ...runtime.plan import (
    Decline,
    KernelSpec,
    Launch,
    Plan,
    PlanBuilder,
    Reference,
    ceil_div,
    ceil_power_of_two,
    float64_bits,
)
from . import ROUTES
from .params import (
    FIELDS,
    MAX_WIDTH,
    THREADS,
    Access,
    Merge,
    MergeParams,
    PassConfig,
    PassParams,
    Tensor,
)
from .passes import Fold, Pass, passes_of

PASS_KERNEL, MERGE_KERNEL = f"{__package__}.kernel_pass", f"{__package__}.kernel_merge"
MAX_COUNT = 2**30
"""Of pixels, and of planes. Their numbers are 32-bit, with room for threads past the end."""
LOADS = 4
"""Vectors that a thread has in flight."""
MIN_LOADS = 2
CTAS_PER_SM = 8
"""A pass is split into at least so many, if it has the work."""
RESIDENT = 4
MAX_TURNS = 8
"""More would leave multiprocessors idle at the end, for little saving at the start."""
LINE_BYTES = 128
"""What a warp reads of a pixel, at least."""
ALTERNATES = True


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


def plan(
    name: str,
    target: Target,
    fusion: Fusion,
    frame: Frame,
    inputs: Sequence[Site | Size | Reference],
    outputs: Sequence[Site],
    builder: PlanBuilder,
) -> Plan | Decline:
    """The builder holds the results. A bare `Reference` is a number, of 64 bits."""
    passes, results = passes_of(fusion, target.gpu.arch), len(builder.buffers)
    if isinstance(passes, Decline):
        return passes
    samples, groups, depth, pixels = frame.counts()
    if not 0 < min(frame.sizes) <= max(pixels, samples * groups * depth) <= MAX_COUNT:
        return Decline("the input is empty, or has over 2^30 pixels or planes")
    stored = {i: outputs[i] for i in passes[-1].stores if fusion.runs_along_row(fusion.outputs[i])}
    read = {i: x for i, x in enumerate(inputs) if isinstance(x, Site) and _varies(frame, x)}
    call = _Call(name, target, frame, builder, [*read.values(), *stored.values()])

    given: dict[Any, tuple[Access, Any]] = {}
    for i, x in enumerate(inputs):
        if isinstance(x, Size):
            value = x.of(samples * groups, depth * pixels)
            given[i] = Access.NUMBER, value if x.form == "bound" else float64_bits(value)
        elif isinstance(x, Site):
            given[i] = call.elements(x, is_read=True) if i in read else call.planes(x)
        else:
            given[i] = Access.NUMBER, x
    for number, each in enumerate(passes):
        stores = [
            call.elements(stored[i], is_read=False) if i in stored else call.planes(outputs[i])
            for i in each.stores
        ]
        backwards = ALTERNATES and number % 2 == 1
        splits, partials = call.add_pass(each, [given[x] for x in each.inputs], stores, backwards)
        if each.folds:
            given |= call.add_merge(each.folds, partials, splits, outputs)
    return builder.plan(ROUTES[call.across_channels], results, call.launches + call.copies_out)


def _varies(frame: Frame, x: Site) -> bool:
    """Whether it must be read element by element."""
    strides = frame.strides(x, *frame.ends, None)
    extent = sum((size - 1) * step for size, step in zip(frame.sizes, x.strides, strict=True))
    return strides is None or strides[3] != 0 or extent > MAX_COUNT


class _Call:
    """Vectors run in one direction in all tensors. Any that has another layout is copied."""

    def __init__(
        self, name: str, target: Target, frame: Frame, builder: PlanBuilder, tensors: list[Site]
    ) -> None:
        self.name, self.gpu, self.frame, self.builder = name, target.gpu, frame, builder
        self.samples, self.groups, self.depth, self.pixels = frame.counts()
        self.channels = self.groups * self.depth
        self.launches, self.copies_out = list[Launch](), list[Launch]()

        layouts = [frame.element_strides(x) or (0, 0, 0) for x in tensors]
        votes = [sum(own[column] == 1 for own in layouts) for column in (2, 1)]
        self.across_channels = self.pixels == 1 or votes[1] > votes[0]
        if target.route:
            self.across_channels = target.route == ROUTES[1]
        self.length, self.column = (self.channels, 1) if self.across_channels else (self.pixels, 2)
        self.itemsize = max([x.dtype.itemsize for x in tensors], default=4)
        self.vector = math.gcd(VECTOR_BYTES // self.itemsize, self.length)
        for x, own in zip(tensors, layouts, strict=True):
            if self._suits(own):
                others = own[: self.column] + own[self.column + 1 :]
                self.vector = math.gcd(self.vector, x.misalignment // x.dtype.itemsize, *others)

    def _suits(self, strides: Sizes | None) -> bool:
        return strides is not None and (strides[self.column] == 1 or self.length == 1)

    def planes(self, x: Site) -> tuple[Access, Tensor]:
        return Access.PLANE, Tensor(x.address, self.frame.strides(x, *self.frame.ends))

    def elements(self, x: Site, *, is_read: bool) -> tuple[Access, Tensor]:
        sizes, (first, _, end) = self.frame
        if not self._suits(self.frame.element_strides(x)):
            order = list(range(len(sizes)))
            if self.across_channels:
                order = [*range(first), *range(end, len(sizes)), *range(first, end)]
            scratch = self.builder.scratch(math.prod(sizes) * x.dtype.itemsize)
            own, x = x, Site(scratch, x.dtype, 0, dense_strides(sizes, order[::-1]))
            pairs = [
                (Geometry(sizes, y.strides, y.dtype, y.misalignment), y.address) for y in (own, x)
            ]
            source, destination = pairs if is_read else pairs[::-1]
            copies = self.launches if is_read else self.copies_out
            copies += copy_launches(self.gpu, *source, *destination)
        strides = self.frame.element_strides(x)
        return Access.ELEMENT, Tensor(x.address, (strides[0], strides[3 - self.column]))

    def _lanes(self, loads: int) -> int:
        """The threads along a vector's direction."""
        vectors = self.length // self.vector
        if not self.across_channels:
            return min(ceil_power_of_two(ceil_div(vectors, loads)), WARP)
        line = LINE_BYTES // (self.vector * self.itemsize)
        lanes = max(line, vectors & -vectors)  # More than a line only if no thread then idles.
        return min(lanes, ceil_power_of_two(vectors), WARP, MAX_WIDTH // self.vector)

    def add_pass(
        self, own: Pass, inputs: list[Any], stores: list[Any], backwards: bool
    ) -> tuple[int, list[Reference]]:
        """Returns its splits, and where each fold leaves its partial states."""
        accesses = tuple([access for access, _ in inputs])
        loads = max(LOADS // max(accesses.count(Access.ELEMENT), 1), MIN_LOADS)
        lanes = self._lanes(loads)
        along, rows = lanes * self.vector, THREADS // lanes
        width, step = (along, rows) if self.across_channels else (rows, along)
        blocks, batches = ceil_div(self.channels, width), ceil_div(self.pixels, step * loads)
        wanted = self.gpu.sms * CTAS_PER_SM // (self.samples * blocks)
        most = max(MAX_COUNT // (self.samples * self.channels), 1)
        turns = ceil_div(batches, min(max(wanted, ceil_div(batches, MAX_TURNS)), most))
        splits = ceil_div(batches, turns)
        slots = self.samples * splits * self.channels
        partials = [self.builder.scratch(4 * FIELDS[fold.kind] * slots) for fold in own.folds]

        kinds = tuple([access for access, _ in stores]), tuple([fold.kind for fold in own.folds])
        shape = self.across_channels, self.vector, loads, RESIDENT - (len(own.folds) > 2)
        config = PassConfig(own.formula, accesses, *kinds, *shape)
        params = PassParams(
            *[tuple([x for _, x in each]) for each in (inputs, stores)],
            tuple(partials),
            slots,
            self.channels,
            self.pixels,
            axis(self.depth, ())[:3],
            blocks,
            splits,
            turns,
            lanes.bit_length() - 1,
            backwards,
        )
        spec = KernelSpec(f"{self.name}_{ROUTES[self.across_channels]}", PASS_KERNEL, config)
        self.launches.append(Launch(spec, self.samples * blocks * splits, THREADS, params))
        return splits, partials

    def add_merge(
        self, folds: Sequence[Fold], partials: list[Reference], splits: int, outputs: Sequence[Site]
    ) -> dict[Any, tuple[Access, Tensor]]:
        """Returns how later passes read the values of the groups."""
        boxes = []
        for fold in folds:
            down = self.samples if "n" in fold.kept else 1
            across = self.channels if "d" in fold.kept else self.groups if "g" in fold.kept else 1
            lines, width = self.samples // down * splits, self.channels // across
            boxes.append((down * across, across, lines, width))
        largest = max(lines * width for _, _, lines, width in boxes)
        lanes = min(ceil_power_of_two(ceil_div(largest, 4)), MAX_THREADS // 2)
        threads = lanes if lanes > WARP else THREADS

        found, merges, params, grid = {}, [], [], 0
        for fold, address, box in zip(folds, partials, boxes, strict=True):
            if fold.output is None:
                count = 1 + (fold.kind == "moments")
                results = [(self.builder.scratch(4 * box[0]), torch.float32) for _ in range(count)]
                for i, (result, _) in enumerate(results):
                    found[fold, i] = Access.PLANE, Tensor(result, (self.groups, 1, 0))
            else:
                results = [outputs[fold.output][:2]]
            addresses, dtypes = zip(*results, strict=True)
            end = grid + ceil_div(box[0] * lanes, threads)
            merges.append(Merge(fold.kind, dtypes))
            params.append(MergeParams(address, addresses, grid, end, *box))
            grid = end
        shared = self.samples * splits * self.channels, self.channels, lanes.bit_length() - 1
        spec = KernelSpec(f"{self.name}_merge", MERGE_KERNEL, tuple(merges))
        self.launches.append(Launch(spec, grid, threads, (tuple(params), *shared)))
        return found
