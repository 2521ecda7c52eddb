"""From each thread's sums over its rows to its team's, in a fixed order."""

from functools import partial
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ..primitives.arithmetic import minimum, select
from ..primitives.control import repeat, when
from ..primitives.convert import to_words
from ..primitives.memory import store_global
from ..primitives.ptx import Value
from .contract import SUM, loop_threads
from .place import Place
from .share import Piece

Sums = list[list[list[Value]]]
"""A thread's accumulators: by piece, then by operand, then by column."""


def zeros(place: Place) -> Sums:
    operands = place.config.named(SUM)
    return [[[Float32(0) for _ in range(p.length)] for _ in operands] for p in place.pieces]


def _spread(index: Any) -> Any:
    """A gap after every 32 values puts the vectors of neighbouring lanes in different banks."""
    return index + (index >> 5)


def store_for_team(place: Place, sums: Sums, smem: Any) -> None:
    """Groups may hold different columns in the same lane, so they meet in a table by column."""
    p, config = place.p, place.config
    lanes, groups, span, splits, _ = p.layout
    size = _spread(loop_threads(config.pieces) * sum(piece.length for piece in place.pieces))
    views = [place.views[operand] for operand in config.named(SUM)]
    tables = [smem.allocate_array(Float32, size).raw_ptr() for _ in views]

    def boundary(part: Value) -> Value:
        return place.head + minimum(part * span, place.vectors) * config.vector

    begin = select(place.part == 0, Int32(0), boundary(place.part))
    count = select(place.part == splits - 1, p.width, boundary(place.part + 1)) - begin

    def enter(piece: Piece, own: list[list[Value]]) -> None:
        for k in range(piece.length):
            slot = _spread(place.group * count + piece.column - begin + k)
            for table, values in zip(tables, own, strict=True):
                (table + slot).store(values[k])

    def add_group(carried: Any) -> Any:
        index, totals = carried
        loaded = [(table + _spread(index)).load() for table in tables]
        return index + count, [a + b for a, b in zip(totals, loaded, strict=True)]

    def add_up(column: Value) -> Value:
        start = column, [Float32(0) for _ in tables]
        _, totals = repeat(lambda carried: carried[0] < groups * count, start, add_group)
        offset = 4 * (Int64(place.team) * p.width + begin + column)
        for view, total in zip(views, totals, strict=True):
            store_global(view.address + offset, to_words(total), 32)
        return column + groups * lanes

    for piece, own in zip(place.pieces, sums, strict=True):
        when(piece.present, partial(enter, piece, own))
    cute.arch.sync_threads()
    repeat(lambda column: column < count, place.thread, add_up)
