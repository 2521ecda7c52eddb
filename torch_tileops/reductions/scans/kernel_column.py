"""Running sums along a first or middle dimension."""

import itertools
from typing import Any

from cutlass import Constexpr, cute

from ...primitives.memory import Words, load_global, store_global
from ...primitives.ptx import Value
from ...primitives.sync import follow_previous_kernel
from ...runtime.compiler import Program
from .params import Config, Params
from .tiles import Sums, Tiles, added, program_of


@cute.kernel
def column_kernel(p: Params, setup: Constexpr) -> None:
    """A thread has a vector of neighbouring columns, and `config.pieces` rows of each tile.

    The planner guarantees that the vectors are aligned, in the input and in the result.
    """
    _scan(p, *setup)


def _scan(p: Params, config: Config, arch: int) -> None:
    tiles = Tiles(p, config, config.vector, p.width_shift)
    size, out_size = config.dtype.itemsize, config.result.itemsize
    follow_previous_kernel(arch, tiles.x)

    def rows(tile: Value) -> list[tuple[Value, Value]]:
        """This thread's, each with whether it exists."""
        first = (tile * (tiles.lanes >> p.width_shift) + tiles.level) * config.pieces
        steps = [first + i for i in range(config.pieces)]
        return [(tiles.length - 1 - i if config.reverse else i, i < tiles.length) for i in steps]

    def load(tile: Value) -> list[Words]:
        bits, pitch = 8 * size * config.vector, p.source.step * size
        return [load_global(tiles.x + row * pitch, bits, exists) for row, exists in rows(tile)]

    def scan(tile: Value, loaded: Any, carry: Sums) -> Sums:
        values = [tiles.values(words, config.vector) for words in loaded]
        running = list(itertools.accumulate(values, added))
        before, in_warp = zip(*map(tiles.across_lanes, running[-1]), strict=True)
        earlier, totals = tiles.across_warps(list(in_warp))
        base = added(carry, added(earlier, list(before)))
        bits, pitch = 8 * out_size * config.vector, p.out_step * out_size
        for (row, exists), sums in zip(rows(tile), running, strict=True):
            words = tiles.words(added(base, sums))
            store_global(tiles.y + row * pitch, words, bits, exists & (p.y != 0))
        return totals

    tiles.run(load, scan)


def program(config: Config, arch: int) -> Program:
    return program_of(column_kernel, config, arch, 1 if config.vector > 4 else 2)
