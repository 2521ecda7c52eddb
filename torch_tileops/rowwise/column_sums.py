"""From each thread's sums over its rows to its team's, in a fixed order."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cutlass import Float32, Int64, cute

from ..expr.emit import Elements
from ..primitives.control import repeat, when
from ..primitives.convert import to_words
from ..primitives.memory import load_shared, store_global, store_shared
from ..primitives.ptx import Value
from ..reductions.traits import total
from .params import SUM, Config, Layout
from .pieces import Piece

GROUPS_AT_ONCE = 8
"""Added as a tree. In one chain, the 256 groups of short rows would err more than eager does."""

Sums = list[list[list[Value]]]
"""A thread's accumulators: by piece, then by operand, then by column."""


def zeros(config: Config, pieces: Sequence[Piece]) -> Sums:
    return [[[Float32(0) for _ in range(p.length)] for _ in config.named(SUM)] for p in pieces]


def added(before: list[list[Value]], terms: Sequence[Elements]) -> list[list[Value]]:
    """One piece's accumulators, after each has got its term."""
    return [
        [so_far + term for so_far, term in zip(old, new.repeated(len(old)), strict=True)]
        for old, new in zip(before, terms, strict=True)
    ]


def store(
    sums: Sums,
    pieces: Sequence[Piece],
    group: Value,
    layout: Layout,
    begin: Value,
    count: Value,
    table: Value,
    outputs: Sequence[Value],
) -> None:
    """The CTA has `count` columns from `begin` on, and `outputs` are its team's rows of sums.

    Groups may hold different columns in the same lane, so they meet in a `table` by column, in
    shared memory of `table_bytes`.
    """
    entries = layout.groups * count

    def entry(index: Value, operand: int) -> Value:
        # A gap after every 32 values puts the vectors of neighbouring lanes in different banks.
        index = index * len(outputs) + operand
        return table + 4 * (index + (index >> 5))

    def enter(piece: Piece, own: list[list[Value]]) -> None:
        for operand, values in enumerate(own):
            for k, value in enumerate(values):
                index = group * count + piece.column - begin + k
                store_shared(entry(index, operand), to_words(value), 32)

    def add_groups(carried: Any) -> Any:
        index, totals = carried
        places = [index + i * count for i in range(GROUPS_AT_ONCE)]

        def batch(operand: int) -> Value:
            loads = [load_shared(entry(at, operand), 32, at < entries) for at in places]
            return total([words[0].bitcast(Float32) for words in loads])

        return places[-1] + count, [so_far + batch(i) for i, so_far in enumerate(totals)]

    def add_up(column: Value) -> Value:
        start = column, [Float32(0) for _ in outputs]
        _, totals = repeat(lambda carried: carried[0] < entries, start, add_groups)
        for output, value in zip(outputs, totals, strict=True):
            store_global(output + 4 * Int64(begin + column), to_words(value), 32)
        return column + layout.groups * layout.lanes

    for piece, own in zip(pieces, sums, strict=True):
        when(piece.present, partial(enter, piece, own))
    cute.arch.sync_threads()
    repeat(lambda column: column < count, cute.arch.thread_idx()[0], add_up)
