"""Moves 16-bit values between the layout of WGMMA's sums and whole vectors of global memory.

They pass through a buffer in shared memory that belongs to one warp: 16 rows of `span` elements,
swizzled against bank conflicts. A word holds two neighbours, in the order of the sums.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from ..primitives import async_copy, wgmma
from ..primitives.arithmetic import divide_unsigned, select
from ..primitives.convert import permute_bytes
from ..primitives.hardware import VECTOR_BYTES, WARP
from ..primitives.memory import load_shared, store_global, store_shared
from ..primitives.ptx import Value
from .epilogue import address_in
from .params import HALF_BYTES, LINE_BYTES, VECTOR, WARP_ROWS, View

HALF = WARP_ROWS // 2


class Block(NamedTuple):
    """Where a warp's 16 rows of a tile start, and how many rows and columns are wanted."""

    line: Value
    """The first row, among those of all planes."""
    column: Value
    rows: Value
    columns: Value
    group: Value


def _place(span: int, buffer: Value, row: Value, vector: Value) -> Value:
    pitch = span * HALF_BYTES
    swizzle = (row >> (LINE_BYTES // pitch - 1).bit_length()) & (span // VECTOR - 1)
    return buffer + row * pitch + (vector ^ swizzle) * VECTOR_BYTES


def _matrices(span: int, columns: int, buffer: Value) -> list[Value]:
    """The lane's address for each 16 columns."""
    half, row = divide_unsigned(cute.arch.lane_idx(), WARP_ROWS)
    return [_place(span, buffer, row, 2 * i + half) for i in range(columns // 16)]


def _vectors(
    span: int, view: View, block: Block, start: int, buffer: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """The lane's: the address in the buffer and in the view, and whether it is wanted."""
    row, vector = divide_unsigned(cute.arch.lane_idx(), span // VECTOR)
    column = Int64(block.column + vector * VECTOR)
    first = address_in(view, block.line + row, 0) + column * HALF_BYTES + start * HALF_BYTES
    rows, is_inside = block.rows - row, block.columns - vector * VECTOR > start
    for down in range(0, WARP_ROWS, WARP * VECTOR // span):
        shared = _place(span, buffer, row + down, vector)
        yield shared, first + down * view.row_bytes, is_inside & (rows > down)


def fetch(span: int, view: View, block: Block, start: int, buffer: Value) -> None:
    for shared, address, is_wanted in _vectors(span, view, block, start, buffer):
        async_copy.copy_vector(shared, address, Int32(VECTOR_BYTES), is_wanted)


def load_fetched(span: int, columns: int, buffer: Value) -> list[Value]:
    return [word for at in _matrices(span, columns, buffer) for word in wgmma.load_matrices(at)]


def store_vectors(
    span: int, view: View, block: Block, start: int, words: list[Value], buffer: Value
) -> None:
    cute.arch.sync_warp()
    for i, address in enumerate(_matrices(span, 4 * len(words), buffer)):
        wgmma.store_matrices(address, words[4 * i : 4 * i + 4])
    cute.arch.sync_warp()
    places = list(_vectors(span, view, block, start, buffer))
    vectors = [load_shared(shared, 8 * VECTOR_BYTES) for shared, _, _ in places]
    for vector, (_, address, is_wanted) in zip(vectors, places, strict=True):
        store_global(address, vector, 8 * VECTOR_BYTES, is_wanted)


def store_transposed(
    view: View, block: Block, start: int, words: list[Value], buffer: Value
) -> None:
    """For a view whose columns are contiguous. A line of the buffer is a column of two vectors."""
    lane, starts = cute.arch.lane_idx(), range(0, 4 * len(words), 16)
    own = (lane >> 4) * HALF + (lane & 7), lane >> 3 & 1
    cute.arch.sync_warp()
    for at in starts:
        address = _place(WARP_ROWS, buffer, own[0] + at, own[1])
        wgmma.store_matrices(address, words[at // 4 :][:4], transposed=True)
    cute.arch.sync_warp()
    column, half = divide_unsigned(lane, 2)
    first = address_in(view, block.line + half * HALF, block.column + column)
    places = [_place(WARP_ROWS, buffer, column + at, half) for at in starts]
    vectors = [load_shared(place, 8 * VECTOR_BYTES) for place in places]
    for at, vector in zip(starts, vectors, strict=True):
        is_wanted = (block.rows > half * HALF) & (block.columns - column > start + at)
        store_global(first + (start + at) * view.column_bytes, vector, 8 * VECTOR_BYTES, is_wanted)


def store_shifted(view: View, block: Block, row: int, words: list[Value], staging: Value) -> None:
    """Eight whole rows of a tile, from the block's `row`-th, at any alignment.

    Each is staged at the offset from 16 bytes that it has in the result, so that all but its two
    ends can leave in aligned vectors.
    """
    lane, rows, row_bytes = cute.arch.lane_idx(), block.rows - row, view.row_bytes
    down, quarter = divide_unsigned(lane, 4)
    pitch, length = (len(words) + 1) * VECTOR_BYTES, block.columns * HALF_BYTES
    first = address_in(view, block.line + row, 0) + Int64(block.column) * HALF_BYTES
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
        is_whole = (ahead >= 0) & (ahead + VECTOR_BYTES <= length) & (i < rows)
        store_global(address + ahead, vector, 128, is_whole)

    # The four lanes of a row share its head and its tail, two elements each.
    body = select(shift > 0, Int32(VECTOR_BYTES), Int32(0))
    stop = select(down < rows, shift + length, Int32(0))
    tail = cutlass.max(stop & -VECTOR_BYTES, body)
    for offset, limit in ((4 * quarter, cutlass.min(body, stop)), (tail + 4 * quarter, stop)):
        (word,) = load_shared(line + offset, 32)
        for j, element in enumerate((word, word >> 16)):
            at = offset + j * HALF_BYTES
            store_global(start + (at - shift), [element], 16, (at >= shift) & (at < limit))
