"""How CTAs share the planes of a call, and with that its route."""

import math
from typing import NamedTuple

from ...primitives.hardware import WARP
from ...runtime.geometry import Gpu
from ...runtime.plan import ceil_div, ceil_power_of_two
from .params import MAX_WIDTH, THREADS

MAX_COUNT = 2**30
"""Of pixels, planes and partial states. Their numbers are 32-bit, with room for idle threads."""
CTAS_PER_SM = 8
"""A pass is split into about so many, if it has the work. From 4 to 16, times differ by 3%."""
MAX_TURNS = 8
"""More would leave multiprocessors idle at the end, for little saving at the start."""
LINE_BYTES = 128
"""What a warp reads of a pixel, at least."""
MIN_LINE_BYTES = 64
"""The same in a cluster, where narrow CTAs let fewer of them make whole groups."""
CLUSTER_BYTES, MAX_CLUSTER_BYTES = 2**15, 3 * 2**14
"""What a CTA of a cluster reads: if possible, and at most. Those that run must fit the L2.
Neither is measured."""


class Tiling(NamedTuple):
    lanes: int
    """The threads along a vector's direction."""
    blocks: int
    """CTAs along the channels."""
    splits: int
    step: int
    """The pixels that a CTA covers with a vector for each thread."""
    cluster: int = 1


class Planes(NamedTuple):
    samples: int
    groups: int
    depth: int
    pixels: int
    across_channels: bool
    vector: int
    itemsize: int
    """The largest."""

    @property
    def channels(self) -> int:
        return self.groups * self.depth

    def in_passes(self, gpu: Gpu, loads: int) -> Tiling:
        lanes = self._lanes(loads)
        width, step = self._tile(lanes)
        blocks, batches = ceil_div(self.channels, width), ceil_div(self.pixels, step * loads)
        wanted = max(gpu.sms * CTAS_PER_SM // (self.samples * blocks), ceil_div(batches, MAX_TURNS))
        most = max(MAX_COUNT // (self.samples * self.channels), 1)
        return Tiling(lanes, blocks, _even(batches, min(wanted, most)), step)

    def in_clusters(self, gpu: Gpu, loads: int, read: int, is_asked: bool) -> Tiling | None:
        """`read` is the bytes of an element in all inputs. None if a group is too large."""
        found, widest = [], self._lanes(loads)
        narrowest = min(widest, MIN_LINE_BYTES // (self.vector * self.itemsize))
        for lanes in [widest >> i for i in range(widest.bit_length())]:
            if lanes < (narrowest if self.across_channels else widest):
                break
            width, step = self._tile(lanes)
            blocks, batches = ceil_div(self.channels, width), ceil_div(self.pixels, step * loads)
            together = min(math.lcm(self.depth, width) // width, blocks)
            blocks, room = (
                together * ceil_div(blocks, together),
                gpu.max_cluster // together,
            )
            size = min(width, self.channels) * self.pixels * read
            wanted = max(ceil_div(size, CLUSTER_BYTES), 2 * gpu.sms // (self.samples * blocks), 1)
            if room and self.samples * self.channels * room <= MAX_COUNT:
                splits = _even(batches, min(wanted, room))
                tiling = Tiling(lanes, blocks, splits, step, together * splits)
                found.append((max(size // splits, CLUSTER_BYTES), -lanes, tiling))
        if not found or (min(found)[0] > MAX_CLUSTER_BYTES and not is_asked):
            return None
        return min(found)[-1]

    def _lanes(self, loads: int) -> int:
        if not self.across_channels:
            return min(ceil_power_of_two(ceil_div(self.pixels // self.vector, loads)), WARP)
        vectors, line = self.channels // self.vector, LINE_BYTES // (self.vector * self.itemsize)
        lanes = max(line, vectors & -vectors)  # More than a line only if no thread then idles.
        return min(lanes, ceil_power_of_two(vectors), WARP, MAX_WIDTH // self.vector)

    def _tile(self, lanes: int) -> tuple[int, int]:
        """A CTA's channels and its step."""
        along, rows = lanes * self.vector, THREADS // lanes
        return (along, rows) if self.across_channels else (rows, along)


def _even(batches: int, splits: int) -> int:
    """At most so many splits, none of which is empty."""
    return ceil_div(batches, ceil_div(batches, splits))
