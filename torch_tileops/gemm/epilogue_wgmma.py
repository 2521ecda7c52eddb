"""From one warp's WGMMA accumulators to its rows of the results, `span` columns at a time.

`primitives.wgmma` says which lane holds which sums: in every 8 columns, a pair in each of two rows.
Operands are brought into that layout, and the formula is evaluated there.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from ..primitives import async_copy
from ..primitives.arithmetic import divide_unsigned
from ..primitives.control import when
from ..primitives.convert import join_elements, split_elements
from ..primitives.hardware import WARP
from ..primitives.memory import load_global, store_global
from ..primitives.ptx import Value
from ..primitives.sync import read_lane
from . import staging as staged
from .epilogue import Cell, address_in, evaluate, load_cell, values_of
from .params import (
    COLUMN,
    GROUP,
    NUMBER,
    PAIRS,
    ROW,
    SHIFTED,
    STRIP_ROWS,
    TRANSPOSED,
    VECTORS,
    WARP_ROWS,
    Sink,
    View,
    WgmmaConfig,
    WgmmaParams,
)
from .scheduler import Item
from .staging import HALF, Block


class Chunk(NamedTuple):
    """Some columns of one strip."""

    strip: int
    start: int
    columns: int


def blocks_of(
    config: WgmmaConfig, p: WgmmaParams, item: Item, group: Value, warp: Value
) -> list[Block]:
    """One for each strip, of the `warp`-th warp of a warpgroup."""
    first = item.row + group * (config.strips * STRIP_ROWS) + warp * WARP_ROWS
    columns = cutlass.min(p.sink.n - item.column, p.work.width)
    plane, rows = (
        Int64(item.plane) * p.sink.m,
        [first + i * STRIP_ROWS for i in range(config.strips)],
    )
    return [
        Block(plane + row, item.column, item.row_stop - row, columns, item.group) for row in rows
    ]


def _chunks(config: WgmmaConfig) -> list[Chunk]:
    width, span = config.tile.columns, config.span
    starts = [(strip, start) for strip in range(config.strips) for start in range(0, width, span)]
    return [Chunk(strip, start, min(span, width - start)) for strip, start in starts]


def _buffer(
    config: WgmmaConfig, staging: Value, operand: int | None = None, chunk: int = 0
) -> Value:
    """An operand's for a chunk, or the results'."""
    before = config.epilogue.reads[:operand].count(VECTORS) * config.ahead
    return staging + (before + chunk % config.ahead) * config.buffer_bytes


def prepare(config: WgmmaConfig, sink: Sink, blocks: list[Block], staging: Value) -> list[Any]:
    """Start loading the operands, which then arrive while the tile is multiplied.

    Gives the loads of those that have few: a row's values, or the columns' spread over the lanes.
    """
    epilogue, lane, first, early = config.epilogue, cute.arch.lane_idx(), blocks[0], []
    for i, read in enumerate(epilogue.reads):
        cells = []
        if read in (COLUMN, GROUP):
            starts = range(0, config.tile.columns, 2 * WARP)
            places = [2 * lane + start + j for start in starts for j in range(2)]
            cells = [
                Cell(Int32(0), first.column + at, at < first.columns, first.group) for at in places
            ]
        elif read == ROW:
            rows = [(block, (lane >> 2) + down) for block in blocks for down in (0, HALF)]
            cells = [Cell(block.line + at, Int32(0), at < block.rows) for block, at in rows]
        early.append([load_cell(epilogue, sink, i, cell) for cell in cells])
    for number in range(config.ahead):
        _fetch(config, sink, blocks, number, staging)
    return early


def _fetch(
    config: WgmmaConfig, sink: Sink, blocks: list[Block], number: int, staging: Value
) -> None:
    """One group of copies, which past the last chunk is empty."""
    if VECTORS not in config.epilogue.reads:
        return
    cute.arch.sync_warp()
    for strip, start, _ in _chunks(config)[number:][:1]:
        for i, read in enumerate(config.epilogue.reads):
            if read == VECTORS:
                buffer = _buffer(config, staging, i, number)
                staged.fetch(config.span, sink.operands[i], blocks[strip], start, buffer)
    async_copy.commit_vectors()


def finish(
    config: WgmmaConfig,
    sink: Sink,
    blocks: list[Block],
    sums: list[Value],
    early: list[Any],
    staging: Value,
) -> None:
    epilogue, width, buffer = config.epilogue, config.tile.columns, _buffer(config, staging)
    row_words: list[Value] = []
    for number, chunk in enumerate(_chunks(config)):
        block = blocks[chunk.strip]
        if VECTORS in epilogue.reads:
            async_copy.wait_for_vectors(config.ahead - 1)
            cute.arch.sync_warp()
        operands = [
            _operand(config, sink, i, block, chunk, loads, _buffer(config, staging, i, number))
            for i, loads in enumerate(early)
        ]
        _fetch(config, sink, blocks, number + config.ahead, staging)
        first = chunk.strip * config.strip_sums + chunk.start // 2
        own = [
            sums[first + i * width // 2 :][: chunk.columns // 2] for i in range(epilogue.products)
        ]
        store = partial(_store, config, sink, block, chunk, buffer, own, operands)
        if SHIFTED in epilogue.writes:
            row_words += evaluate(epilogue, own, operands)[0]
            if chunk.start + chunk.columns == width:
                for half in range(2):
                    staged.store_shifted(
                        sink.results[0], block, half * HALF, row_words[half::2], buffer
                    )
                row_words = []
        elif epilogue.formula.expression.nodes[epilogue.products :]:
            # Without a branch between them, the assembler starts later chunks early, and spills.
            when(block.columns > chunk.start, store)
        else:
            store()


def _store(
    config: WgmmaConfig,
    sink: Sink,
    block: Block,
    chunk: Chunk,
    buffer: Value,
    sums: list[list[Value]],
    operands: list[list[Value]],
) -> None:
    epilogue = config.epilogue
    for i, words in enumerate(evaluate(epilogue, sums, operands)):
        write, view = epilogue.writes[i], sink.results[i]
        if write == VECTORS:
            staged.store_vectors(config.span, view, block, chunk.start, words, buffer)
            continue
        if write == TRANSPOSED:
            staged.store_transposed(view, block, chunk.start, words, buffer)
            continue
        size, count = epilogue.formula.output_dtypes[i].itemsize, 1 + (write == PAIRS)
        runs = split_elements(words, size * count, chunk.columns // 2 // count)
        places = _places(view, block, chunk, count, size if count > 1 else view.column_bytes)
        for run, (address, is_wanted) in zip(runs, places, strict=True):
            store_global(address, run, 8 * size * count, is_wanted)


def _operand(
    config: WgmmaConfig,
    sink: Sink,
    i: int,
    block: Block,
    chunk: Chunk,
    early: list[list[Value]],
    buffer: Value,
) -> list[Value]:
    epilogue = config.epilogue
    read, size = epilogue.reads[i], epilogue.operand_dtypes[i].itemsize
    if read == NUMBER:
        return [sink.operands[i]]
    if read == ROW:
        return values_of(epilogue, i, [early[2 * chunk.strip + j // 2] for j in range(4)])
    if read in (COLUMN, GROUP):
        loads, quarter = [], cute.arch.lane_idx() & 3
        for pair in range(chunk.start // 2, (chunk.start + chunk.columns) // 2, 4):
            held = join_elements(early[pair // WARP * 2 :][:2], size)
            loads += 2 * [[read_lane(word, pair % WARP + quarter) for word in held]]
        return values_of(epilogue, i, loads, 2)
    if read == VECTORS:
        words = staged.load_fetched(config.span, chunk.columns, buffer)
        return values_of(epilogue, i, [[word] for word in words], 2)
    count, view = 1 + (read == PAIRS), sink.operands[i]
    places = _places(view, block, chunk, count, size if read == PAIRS else view.column_bytes)
    loads = [load_global(address, 8 * size * count, inside) for address, inside in places]
    return values_of(epilogue, i, loads, count)


def _places(
    view: View, block: Block, chunk: Chunk, count: int, column_bytes: Value | int
) -> Iterator[tuple[Value, Value]]:
    """The address of each run of `count` sums, in their order, and whether it is wanted."""
    row, quarter = divide_unsigned(cute.arch.lane_idx(), 4)
    first = address_in(view, block.line + row, 0) + Int64(block.column + 2 * quarter) * column_bytes
    rows, columns = block.rows - row, block.columns - 2 * quarter
    for across in range(chunk.start, chunk.start + chunk.columns, 8):
        for down in (0, HALF):
            for at in range(across, across + 2, count):
                address = first + down * view.row_bytes + at * column_bytes
                yield address, (rows > down) & (columns > at)
