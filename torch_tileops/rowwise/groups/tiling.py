"""How CTAs share the planes of a call."""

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


class Tiling(NamedTuple):
    lanes: int
    """The threads along a vector's direction."""
    blocks: int
    """CTAs along the channels."""
    splits: int
    step: int
    """The pixels that a CTA covers with a vector for each thread."""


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

    def tiling(self, gpu: Gpu, loads: int) -> Tiling:
        lanes = self._lanes(loads)
        width, step = self._tile(lanes)
        blocks, batches = ceil_div(self.channels, width), ceil_div(self.pixels, step * loads)
        wanted = max(gpu.sms * CTAS_PER_SM // (self.samples * blocks), ceil_div(batches, MAX_TURNS))
        most = max(MAX_COUNT // (self.samples * self.channels), 1)
        return Tiling(lanes, blocks, _even(batches, min(wanted, most)), step)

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
