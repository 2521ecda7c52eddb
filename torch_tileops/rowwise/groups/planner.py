"""Plans a graph over samples, groups, channels and pixels as passes and merges."""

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
    ClusterConfig,
    Merge,
    MergeParams,
    PassConfig,
    PassParams,
    Tensor,
)
from .passes import Fold, Pass, passes_of
from .tiling import MAX_COUNT, Planes, Tiling

PASS, MERGE, CLUSTER = (f"{__package__}.kernel_{name}" for name in ("pass", "merge", "cluster"))
LOADS, MIN_LOADS = 4, 2
"""Vectors that a thread has in flight: in all, and of each input."""
RESIDENT = 4
"""CTAs on a multiprocessor, which leaves a thread 128 registers. Several folds get more."""
MERGE_THREADS = 512
STREAMS = True
"""Whether the last pass spares the cached elements that it has yet to read. Not measured."""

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

    loads, tiling = max(LOADS // max(len(read), 1), MIN_LOADS), None
    if len(passes) > 1 and target.route != "split":
        size = sum(x.dtype.itemsize for x in read.values())
        tiling = layout.planes.in_clusters(target.gpu, loads, size, target.route == "cluster")
    if tiling:
        route, launches = "cluster", call.in_one_launch(passes, tiling, loads)
    elif target.route == "cluster":
        return Decline("the route 'cluster' does not suit these groups")
    else:
        route, launches = (
            "split",
            call.in_turn(passes, layout.planes.in_passes(target.gpu, loads), loads),
        )
    return builder.plan(route, results, layout.copies_in + launches + layout.copies_out)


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
            launches.append(Launch(spec, self._grid(tiling), THREADS, params))
            launches += self._merge(list(merges.values()), params)
        return launches

    def in_one_launch(self, passes: Sequence[Pass], tiling: Tiling, loads: int) -> list[Launch]:
        """Sums over more than a group are merged after it."""
        configs, params, merges = zip(
            *[self._pass(each, tiling, loads, False) for each in passes], strict=True
        )
        inner = [[m for fold, m in own.items() if fold.output is None] for own in merges]
        outer = [m for own in merges for fold, m in own.items() if fold.output is not None]
        kinds, boxes = [tuple([tuple([m[i] for m in own]) for own in inner]) for i in range(2)]
        shift = min(_lanes_for([m for own in inner for m in own]), WARP).bit_length() - 1
        spec = KernelSpec(f"{self.name}_cluster", CLUSTER, ClusterConfig(configs, kinds))
        launch = Launch(spec, self._grid(tiling), THREADS, (params, boxes, shift), tiling.cluster)
        return [launch, *self._merge(outer, params[0])]

    def _grid(self, tiling: Tiling) -> int:
        return self.planes.samples * tiling.blocks * tiling.splits

    def _pass(
        self, own: Pass, tiling: Tiling, loads: int, backwards: bool
    ) -> tuple[PassConfig, PassParams, dict[Fold, Merging]]:
        planes, stores = self.planes, self.stores if own.stores else []
        inputs = [self.known[x] for x in own.inputs]
        slots = planes.samples * tiling.splits * planes.channels
        merges = {fold: self._merging(fold, tiling.splits, slots) for fold in own.folds}
        config = PassConfig(
            own.formula,
            tuple([access for access, _ in inputs]),
            tuple([access for access, _ in stores]),
            tuple([fold.kind for fold in own.folds]),
            planes.across_channels,
            planes.vector,
            loads,
            RESIDENT - (len(own.folds) > 2),
            STREAMS and bool(own.stores),
        )
        params = PassParams(
            tuple([x for _, x in inputs]),
            tuple([y for _, y in stores]),
            tuple([box.partials for _, box in merges.values()]),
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
                self.known[fold, i] = Access.PLANE, Tensor(address, (planes.groups, 1, 0))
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
