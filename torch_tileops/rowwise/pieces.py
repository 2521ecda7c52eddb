"""The pieces of a row that one thread holds, and how they are loaded and stored."""

from typing import Any, NamedTuple

from cutlass import Int32, Int64

from ..primitives.convert import ELEMENT_TYPES, join_elements, shift_down
from ..primitives.hardware import VECTOR_BYTES
from ..primitives.memory import (
    Words,
    load_cover,
    load_global,
    load_run,
    load_shared,
    store_global,
    store_shared,
)
from ..primitives.ptx import Value
from .params import (
    OUTER_AXES,
    SCALAR,
    SHIFTED,
    STAGED,
    STRIDED,
    Config,
    Layout,
    Operand,
    View,
)


class Piece(NamedTuple):
    """Adjacent columns: a vector, or one element of a row's head or tail."""

    column: Value
    length: int
    present: Value


class Cursor(NamedTuple):
    """An operand at the start of a row."""

    operand: Operand
    address: Value
    step: Value

    def at(self, column: Value) -> Value:
        step = self.step if self.operand.access == STRIDED else self.operand.dtype.itemsize
        return self.address + type(self.address)(column) * step


Cursors = dict[Operand, Cursor]


def load(cursor: Cursor, piece: Piece) -> Words:
    size, start = cursor.operand.dtype.itemsize, cursor.at(piece.column)
    if cursor.operand.access == STAGED:
        return load_shared(start, 8 * size, piece.present)
    if piece.length == 1 or cursor.operand.access == STRIDED:
        addresses = [start + k * cursor.step for k in range(piece.length)]
        return join_elements([load_global(at, 8 * size, piece.present) for at in addresses], size)

    total = size * piece.length
    block = min(total, VECTOR_BYTES)
    if cursor.operand.access != SHIFTED:
        return load_run(start, total, block, piece.present)
    shift = Int32(start) & (block - 1)
    return shift_down(load_cover(start, total, shift, piece.present), total // 4, shift, size)


def store(cursor: Cursor, piece: Piece, words: Words) -> None:
    """An output is aligned, or else the pieces are single elements."""
    dtype, address = cursor.operand.dtype, cursor.at(piece.column)
    bits = 8 * dtype.itemsize * piece.length
    if cursor.operand.access == STAGED:
        store_shared(address, words, bits, piece.present)
    else:
        store_global(address, words, bits)


def load_scalars(config: Config, cursors: Cursors, exists: Value) -> list[Words]:
    return [
        load_global(cursors[o].address, 8 * o.dtype.itemsize, exists) for o in config.named(SCALAR)
    ]


def param_types(config: Config) -> dict[str, Any]:
    """Those that both row kernels have."""

    def view(operand: Operand) -> View:
        axes = OUTER_AXES if operand.has_strides else 0
        return View(Int64(0), Int64(0), tuple(Int64(0) for _ in range(axes)))

    return {
        "views": tuple(view(operand) for operand in config.operands),
        "numbers": tuple(ELEMENT_TYPES[number.dtype](0) for number in config.numbers),
        "rows": Int32(0),
        "width": Int32(0),
        "layout": Layout(*[Int32(0) for _ in Layout._fields]),
    }
