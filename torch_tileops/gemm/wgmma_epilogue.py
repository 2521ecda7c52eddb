"""From one warp's WGMMA accumulators to its 16 rows of the result.

`primitives.wgmma` says which lane holds which sums: in every 8 columns, a pair in each of two rows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from ..primitives import async_copy, wgmma
from ..primitives.arithmetic import divide_unsigned, select
from ..primitives.convert import ELEMENT_TYPES, pack, permute_bytes
from ..primitives.hardware import VECTOR_BYTES, WARP
from ..primitives.memory import load_global, load_shared, store_global, store_shared
from ..primitives.ptx import Value
from ..primitives.registers import update_in_place
from . import items
from .items import Cell
from .params import BOX, ITEMSIZE, VECTOR, WARP_ROWS, Config, Sink

HALF = WARP_ROWS // 2
ADDENDS_IN_FLIGHT = 32
"""Beside 128 accumulators, more would spill."""


class Block(NamedTuple):
    """Where a warp's rows start, and how many columns of the tile are wanted."""

    plane: Value
    row: Value
    column: Value
    columns: Value


def load_bias(config: Config, sink: Sink, column: Value) -> list[Value]:
    """A tile's bias, spread over the lanes in pairs. It arrives while the tile is multiplied."""
    if config.epilogue.access != "bias":
        return []
    first = column + 2 * cute.arch.lane_idx()
    columns = [first + i + j for i in range(0, config.tile[1], 2 * WARP) for j in range(2)]
    cells = [Cell(Int32(0), column, column < sink.n) for column in columns]
    return [items.load_addend(sink, config.epilogue, cell)[0] for cell in cells]


def store(
    config: Config,
    sink: Sink,
    block: Block,
    sums: list[Value],
    bias: list[Value],
    staging: Value,
    out_map: Any,
) -> None:
    if config.epilogue.access == "bias":
        sums = items.scale_and_add(sink, sums, _spread_bias(config, bias))
    elif config.epilogue.addend is not None:
        sums = _add_matrix(config, sink, block, sums)
    if config.epilogue.out.itemsize > ITEMSIZE:
        _store_directly(config, sink, block, sums)
        return
    words = pack(sums, ELEMENT_TYPES[config.epilogue.out])
    if config.variant == "boxes":
        _store_boxes(block, words, staging, out_map)
    else:
        for half in range(2):
            _store_shifted(config, sink, block, block.row + half * HALF, words[half::2], staging)


def _places(config: Config, count: int) -> Iterator[tuple[int, int]]:
    """Where each run of `count` sums starts, relative to the lane's first, in their order."""
    for across in range(0, config.tile[1], 8):
        for down in (0, HALF):
            for j in range(0, 2, count):
                yield down, across + j


def _first_cell(sink: Sink, block: Block) -> tuple[Value, Value, Value, Value]:
    """The lane's first row and column, and how many of each are left from there."""
    down, quarter = divide_unsigned(cute.arch.lane_idx(), 4)
    row, across = block.row + down, 2 * quarter
    return row, block.column + across, sink.m - row, block.columns - across


def _spread_bias(config: Config, bias: list[Value]) -> list[Value]:
    quarter = cute.arch.lane_idx() & 3
    held = [items.addend_values([word], config.epilogue)[0] for word in bias]
    values = []
    for pair in range(0, config.tile[1] // 2, 4):
        mine = held[pair // WARP * 2 :][:2]
        values += 2 * [Float32(cute.arch.shuffle_sync(x, pair % WARP + quarter)) for x in mine]
    return values


def _add_matrix(config: Config, sink: Sink, block: Block, sums: list[Value]) -> list[Value]:
    epilogue = config.epilogue
    assert epilogue.addend is not None
    count, size = 2 if epilogue.access == "pairs" else 1, epilogue.addend.itemsize
    row, column, rows, columns = _first_cell(sink, block)
    rows = select(Float32(sink.beta) != 0, rows, Int32(0))
    row_bytes = sink.addend_row_stride * size
    column_bytes = size if count == 2 else sink.addend_column_stride * size
    first = sink.addend + row * row_bytes + cutlass.Int64(column) * column_bytes
    places, results = list(_places(config, count)), []
    for start in range(0, len(sums), ADDENDS_IN_FLIGHT):
        addends = []
        for down, across in places[start // count : (start + ADDENDS_IN_FLIGHT) // count]:
            address = first + down * row_bytes + across * column_bytes
            words = load_global(address, 8 * size * count, (rows > down) & (columns > across))
            addends += items.addend_values(words, epilogue, count)
        batch = items.scale_and_add(sink, sums[start : start + len(addends)], addends)
        results += update_in_place("", batch, [])  # Pins these sums ahead of the next loads.
    return results


def _store_directly(config: Config, sink: Sink, block: Block, sums: list[Value]) -> None:
    """Four lanes hold 32 contiguous bytes of f32, a whole sector, so nothing is staged."""
    count = 2 if config.variant == "pairs" else 1
    row, column, rows, columns = _first_cell(sink, block)
    starts = [
        items.out_address(sink, config.epilogue, block.plane, row + down, column)
        for down in (0, HALF)
    ]
    for i, (down, across) in enumerate(_places(config, count)):
        words = pack(sums[i * count : (i + 1) * count], Float32)
        inside = (rows > down) & (columns > across)
        store_global(starts[down // HALF] + 4 * across, words, 32 * count, inside)


@cute.jit
def _store_boxes(block: Block, words: list[Value], staging: Int32, out_map: Any) -> None:
    """Boxes of 16 x 64 go to TMA through two swizzled buffers, in turn."""
    lane, boxes = cute.arch.lane_idx(), len(words) * 4 // BOX
    for box in cutlass.range_constexpr(boxes):
        buffer = staging + box % 2 * WARP_ROWS * wgmma.LINE_BYTES
        # After an odd number of boxes, the next tile starts with the buffer that was used last.
        async_copy.wait_for_stores(0 if box == 0 and boxes % 2 else 1)
        cute.arch.sync_warp()
        for i in cutlass.range_constexpr(BOX // 16):
            vector, first = (2 * i + (lane >> 4)) ^ (lane & 7), (box * BOX // 16 + i) * 4
            address = buffer + (lane & 15) * wgmma.LINE_BYTES + vector * VECTOR_BYTES
            wgmma.store_matrices(address, words[first : first + 4])
        async_copy.publish_shared()
        cute.arch.sync_warp()
        if lane == 0:
            corner = (block.column + box * BOX, block.row, block.plane)
            async_copy.store_box(out_map, corner, buffer)
            async_copy.commit_stores()


def _store_shifted(
    config: Config, sink: Sink, block: Block, row: Value, words: list[Value], staging: Value
) -> None:
    """Eight rows of any alignment.

    Each is staged at the offset from 16 bytes that it has in the result, so that all but its two
    ends can leave in aligned vectors.
    """
    lane = cute.arch.lane_idx()
    down, quarter = divide_unsigned(lane, 4)
    pitch, length = (config.tile[1] + VECTOR) * ITEMSIZE, block.columns * ITEMSIZE
    first = items.out_address(sink, config.epilogue, block.plane, row, block.column)
    row_bytes = cutlass.Int64(sink.pitch) * ITEMSIZE
    start = first + down * row_bytes
    shift, line = Int32(start) & (VECTOR_BYTES - 1), staging + down * pitch

    # At an odd shift, a word is the left neighbour's second element and this lane's first.
    selector = select((shift & 2) != 0, Uint32(0x5432), Uint32(0x7654))
    neighbour, target = (lane & ~3) | ((lane - 1) & 3), line + (shift & ~3) + 4 * quarter
    shifted = []
    for before, word in zip([words[0], *words], [*words, words[-1]], strict=True):
        left = cute.arch.shuffle_sync(select(quarter == 3, before, word), neighbour)
        shifted.append(permute_bytes(left, word, selector))
    cute.arch.sync_warp()
    for i, word in enumerate(shifted):
        store_shared(
            target + i * VECTOR_BYTES, [word], 32, quarter == 0 if i == len(words) else None
        )
    cute.arch.sync_warp()

    offset = lane * VECTOR_BYTES
    vectors = [load_shared(staging + i * pitch + offset, 128, offset < pitch) for i in range(HALF)]
    for i, vector in enumerate(vectors):
        address = first + i * row_bytes
        ahead = offset - (Int32(address) & (VECTOR_BYTES - 1))
        is_whole = (ahead >= 0) & (ahead + VECTOR_BYTES <= length) & (row + i < sink.m)
        store_global(address + ahead, vector, 128, is_whole)

    # The four lanes of a row share its head and its tail, two elements each.
    body = select(shift > 0, Int32(VECTOR_BYTES), Int32(0))
    stop = select(row + down < sink.m, shift + length, Int32(0))
    tail = cutlass.max(stop & -VECTOR_BYTES, body)
    for offset, limit in ((4 * quarter, cutlass.min(body, stop)), (tail + 4 * quarter, stop)):
        (word,) = load_shared(line + offset, 32)
        for j, element in enumerate((word, word >> 16)):
            at = offset + j * ITEMSIZE
            store_global(start + (at - shift), [element], 16, (at >= shift) & (at < limit))
