"""Plans a graph over samples, groups, channels and pixels as passes and merges.

One launch, in which a cluster makes all passes over its groups, measured 9% to 35% slower.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ...elementwise.problem import axis
from ...expr.fusion import Fusion, Size
from ...primitives.hardware import WARP
from ...reductions.params import VECTORS_IN_FLIGHT
from ...runtime.geometry import Target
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
from .operands import Frame, Layout, Operand, Site
from .params import (
    FIELDS,
    THREADS,
    Access,
    Merge,
    MergeParams,
    PassConfig,
    PassParams,
    Strided,
)
from .passes import Fold, Pass, passes_of
from .tiling import MAX_COUNT, Planes, Tiling

PASS, MERGE = (f"{__package__}.kernel_{name}" for name in ("pass", "merge"))
LOADS, MIN_LOADS = 4, 2
"""Vectors that a thread has in flight: in all, and of each input."""
RESIDENT = 4
"""CTAs on a multiprocessor, which leaves a thread 128 registers. Several folds get more."""
MERGE_THREADS = 512

Merging = tuple[Merge, MergeParams]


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
    read = {i: x for i, x in enumerate(inputs) if isinstance(x, Site) and frame.varies(x)}
    layout = Layout(target.gpu, frame, builder, [*read.values(), *stored.values()])
    call = _Call(name, layout.planes, builder, outputs)
    for i, x in enumerate(inputs):
        if isinstance(x, Size):
            value = x.of(samples * groups, depth * pixels)
            call.known[i] = Access.NUMBER, value if x.form == "bound" else float64_bits(value)
        elif isinstance(x, Site):
            call.known[i] = layout.by_element(x, is_read=True) if i in read else frame.by_plane(x)
        else:
            call.known[i] = Access.NUMBER, x
    for i in passes[-1].stores:
        y = outputs[i]
        call.stores.append(
            layout.by_element(y, is_read=False) if i in stored else frame.by_plane(y)
        )

    loads = max(LOADS // max(len(read), 1), MIN_LOADS)
    launches = call.in_turn(passes, layout.planes.tiling(target.gpu, loads), loads)
    return builder.plan("split", results, layout.copies_in + launches + layout.copies_out)


class _Call:
    def __init__(
        self, name: str, planes: Planes, builder: PlanBuilder, outputs: Sequence[Site]
    ) -> None:
        self.name, self.planes, self.builder, self.outputs = name, planes, builder, outputs
        self.known: dict[Any, Operand] = {}
        """By what `Pass.inputs` calls them."""
        self.stores: list[Operand] = []

    def in_turn(self, passes: Sequence[Pass], tiling: Tiling, loads: int) -> list[Launch]:
        launches = []
        for number, each in enumerate(passes):
            config, params, merges = self._pass(each, tiling, loads, number % 2 == 1)
            spec = KernelSpec(f"{self.name}_split", PASS, config)
            grid = self.planes.samples * tiling.blocks * tiling.splits
            launches.append(Launch(spec, grid, THREADS, params))
            launches += self._merge(merges, params)
        return launches

    def _pass(
        self, own: Pass, tiling: Tiling, loads: int, backwards: bool
    ) -> tuple[PassConfig, PassParams, list[Merging]]:
        planes, stores = self.planes, self.stores if own.stores else []
        inputs = [self.known[x] for x in own.inputs]
        slots = planes.samples * tiling.splits * planes.channels
        merges = [self._merging(fold, tiling.splits, slots) for fold in own.folds]
        config = PassConfig(
            own.formula,
            tuple([access for access, _ in inputs]),
            tuple([access for access, _ in stores]),
            tuple([fold.kind for fold in own.folds]),
            planes.across_channels,
            planes.vector,
            loads,
            RESIDENT - (len(own.folds) > 2),
            bool(own.stores),
        )
        params = PassParams(
            tuple([x for _, x in inputs]),
            tuple([y for _, y in stores]),
            tuple([box.partials for _, box in merges]),
            axis(planes.depth, ())[:3],
            slots,
            planes.channels,
            planes.pixels,
            tiling.blocks,
            tiling.splits,
            ceil_div(planes.pixels, tiling.step * loads * tiling.splits),
            tiling.lanes.bit_length() - 1,
            backwards,
        )
        return config, params, merges

    def _merging(self, fold: Fold, splits: int, slots: int) -> Merging:
        """Values of the groups become known to the later passes."""
        planes, kept = self.planes, fold.kept
        down = planes.samples if "n" in kept else 1
        across = planes.channels if "d" in kept else planes.groups if "g" in kept else 1
        if fold.output is None:
            count = 1 + (fold.kind == "moments")
            results = [
                (self.builder.scratch(4 * down * across), torch.float32) for _ in range(count)
            ]
            for i, (address, _) in enumerate(results):
                self.known[fold, i] = Access.PLANE, Strided(address, (planes.groups, 1, 0))
        else:
            results = [self.outputs[fold.output][:2]]
        addresses, dtypes = zip(*results, strict=True)
        partials = self.builder.scratch(4 * FIELDS[fold.kind] * slots)
        box = down * across, across, planes.samples // down * splits, planes.channels // across
        return Merge(fold.kind, dtypes), MergeParams(partials, addresses, 0, 0, *box)

    def _merge(self, merges: Sequence[Merging], after: PassParams) -> list[Launch]:
        if not merges:
            return []
        lanes, boxes, grid = min(_lanes_for(merges), MERGE_THREADS), [], 0
        threads = lanes if lanes > WARP else THREADS
        for _, box in merges:
            boxes.append(box._replace(first=grid, end=grid + ceil_div(box.count * lanes, threads)))
            grid = boxes[-1].end
        params = tuple(boxes), after.slots, after.channels, lanes.bit_length() - 1
        spec = KernelSpec(f"{self.name}_merge", MERGE, tuple([merge for merge, _ in merges]))
        return [Launch(spec, grid, threads, params)]


def _lanes_for(merges: Sequence[Merging]) -> int:
    """Enough to load the largest box at once."""
    largest = max(box.lines * box.width for _, box in merges)
    return ceil_power_of_two(ceil_div(largest, VECTORS_IN_FLIGHT))
