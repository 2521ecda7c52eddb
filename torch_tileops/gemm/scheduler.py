"""Hands out the tiles of a product. Every matmul kernel finds its work here."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from ..primitives.arithmetic import divide_unsigned, select
from ..primitives.memory import load_global
from ..primitives.ptx import Value
from .params import ALONG_M, ENTRY_BYTES, Work


class Item(NamedTuple):
    """One CTA's share of an item."""

    plane: Value
    """Of the sink."""
    batch: Value
    group: Value
    """That of its rows, or -1 if none owns them."""
    row: Value
    row_stop: Value
    column: Value
    k_start: Value
    k_stop: Value


def is_paired(work: Work) -> Value:
    """1 if CTAs come in clusters of two, and otherwise 0."""
    return work.pairs[0] | work.pairs[1]


def rank(work: Work) -> Value:
    return cute.arch.block_idx()[0] & is_paired(work)


def own_items(work: Work) -> tuple[Value, Value, Value]:
    """The range of this CTA's. The clusters take turns."""
    shift = is_paired(work)
    return cute.arch.block_idx()[0] >> shift, work.items, cute.arch.grid_dim()[0] >> shift


def locate(work: Work, item: Value, config: Any) -> Item:
    """For groups it reads their table, which the kernel ahead must have finished."""
    whole, split = divide_unsigned(item, work.splits)
    batch, number = divide_unsigned(whole, work.tiles_m * work.tiles_n)
    band, index = divide_unsigned(number, work.band * work.tiles_n)
    across, down = divide_unsigned(index, cutlass.min(work.tiles_m - band * work.band, work.band))
    down, across = [
        (place << pair) + (rank(work) & pair)
        for place, pair in zip((band * work.band + down, across), work.pairs, strict=True)
    ]
    k_start = split * work.split_length
    k_stop = k_start + cutlass.min(work.k - k_start, work.split_length)
    row = cutlass.min(down * config.tile.rows, work.last_row)
    column = cutlass.min(across * work.width, work.last_column)
    found = Item(batch * work.splits + split, batch, batch, row, work.m, column, k_start, k_stop)
    if not config.grouping:
        return found
    entry = work.table + Int64(down if config.grouping == ALONG_M else batch) * ENTRY_BYTES
    words = load_global(entry, 8 * ENTRY_BYTES)[:3]
    group, start, stop = [cute.arch.make_warp_uniform(Int32(word)) for word in words]
    if config.grouping != ALONG_M:
        return found._replace(k_start=start, k_stop=stop)
    k_stop, batch = select(group < 0, k_start, k_stop), cutlass.max(group, 0)
    return found._replace(batch=batch, group=group, row=start, row_stop=stop, k_stop=k_stop)


def work_types() -> Work:
    work = Work._make([Int32(0) for _ in Work._fields])
    return work._replace(pairs=(Int32(0), Int32(0)), table=Int64(0))
