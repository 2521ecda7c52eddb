"""Running sums along the last dimension."""

import itertools
from functools import partial
from typing import NamedTuple

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from ...primitives.arithmetic import maximum, minimum
from ...primitives.control import replace_if, when
from ...primitives.convert import join_elements, split_elements
from ...primitives.hardware import WARP
from ...primitives.memory import Words, load_global, store_global
from ...primitives.ptx import Value
from ...primitives.sync import follow_previous_kernel
from ...runtime.compiler import Program
from .params import Config, Params
from .tiles import Sums, Tiles, program_of

FAR = 2**20
"""Elements. It is more than a tile has, so an end of the row that is further off is moved here."""


class Window(NamedTuple):
    """A thread's view of a row. Places count from index `origin`, and so fit 32 bits."""

    origin: Value
    start: Value
    end: Value

    def has_all(self, at: Value, count: int = 1) -> Value:
        return (at >= self.start) & (at + count <= self.end)

    def has_any(self, at: Value, count: int) -> Value:
        return (at + count > self.start) & (at < self.end)


@cute.kernel
def row_kernel(p: Params, setup: Constexpr) -> None:
    """A warp has a stretch of a tile, and its lanes take that stretch's vectors in turn.

    The vectors are those of the result, whose rows have no gaps. Where one sticks out of the row,
    or the input is aligned otherwise, its elements are moved singly.
    """
    _scan(p, *setup)


def _scan(p: Params, config: Config, arch: int) -> None:
    tiles = Tiles(p, config, 1, 0)
    vector, size, out_size = config.vector, config.dtype.itemsize, config.result.itemsize
    direction = -1 if config.reverse else 1
    first = -(tiles.out_offset & (vector - 1))  # The index at which the first vector starts.
    is_aligned = (p.source.step == 1) & ((tiles.x + first * size) & (vector * size - 1) == 0)
    if config.reverse:
        first += (tiles.length - 1 - first) & -vector
    first += ((tiles.lane & -WARP) * config.pieces + (tiles.lane & (WARP - 1))) * direction * vector
    places = [tiles.span * (i * direction * vector) for i in range(config.pieces)]
    follow_previous_kernel(arch, tiles.x)

    def load(tile: Value) -> tuple[Window, list[Words]]:
        origin = first + tile * (tiles.lanes * (config.pieces * direction * vector))
        ends = [maximum(minimum(n - origin, Int64(FAR)), Int64(-FAR)) for n in (0, tiles.length)]
        window, loaded, is_missing = Window(origin, *map(Int32, ends)), [], Boolean(False)
        for at in places:
            is_easy = is_aligned & window.has_all(at, vector)
            loaded.append(load_global(tiles.x + (origin + at) * size, 8 * size * vector, is_easy))
            is_missing |= window.has_any(at, vector) & ~is_easy

        def singly(at: Value) -> Words:
            address, step = tiles.x + (origin + at) * p.source.step * size, p.source.step * size
            elements = [(address + i * step, window.has_all(at + i)) for i in range(vector)]
            return join_elements([load_global(x, 8 * size, has) for x, has in elements], size)

        return window, replace_if(is_missing, loaded, lambda _: [singly(at) for at in places])

    def store(window: Window, at: Value, words: Words) -> None:
        address, is_whole = tiles.y + (window.origin + at) * out_size, window.has_all(at, vector)

        def singly() -> None:
            for i, element in enumerate(split_elements(words, out_size, vector)):
                store_global(address + i * out_size, element, 8 * out_size, window.has_all(at + i))

        store_global(address, words, 8 * out_size * vector, is_whole)
        when(window.has_any(at, vector) & ~is_whole, singly)

    def scan(tile: Value, loaded: tuple[Window, list[Words]], carry: Sums) -> Sums:
        running, bases, so_far = [], [], tiles.acc(0)
        for words in loaded[1]:
            running.append(list(itertools.accumulate(tiles.values(words, vector)[::direction])))
            before, total = tiles.across_lanes(running[-1][-1])
            bases.append(so_far + before)
            so_far += total
        (earlier,), totals = tiles.across_warps([so_far])

        def finish(window: Window) -> None:
            for at, sums, base in zip(places, running, bases, strict=True):
                base = carry[0] + (earlier + base)
                store(window, at, tiles.words([base + value for value in sums][::direction]))

        when(p.y != 0, partial(finish, loaded[0]))
        return totals

    tiles.run(load, scan)


def program(config: Config, arch: int) -> Program:
    return program_of(row_kernel, config, arch)
