"""One thread's share of a row: which columns it has, and how they are loaded and stored."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32

from ..primitives.arithmetic import minimum, select
from ..primitives.control import replace_if
from ..primitives.convert import ELEMENT_TYPES, pack, permute_bytes, unpack
from ..primitives.memory import Words, load_global, store_global
from ..primitives.ptx import Value, instruction
from ..primitives.sync import WARP
from ..reductions.steps import combine_in_warp
from ..reductions.traits import State, Trait
from .contract import SHIFTED, STRIDED, VECTOR_BYTES, Config, Operand

Values = dict[str, Any]
"""What a formula knows of a row, or of one element and its row, by name."""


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
        return self.address + Int64(column) * step


def load(cursor: Cursor, piece: Piece) -> Words:
    size, start = cursor.operand.dtype.itemsize, cursor.at(piece.column)
    if piece.length == 1 or cursor.operand.access == STRIDED:
        addresses = [start + k * cursor.step for k in range(piece.length)]
        words = [load_global(address, 8 * size, piece.present)[0] for address in addresses]
        if size == 4 or piece.length == 1:
            return words
        return [permute_bytes(words[k], words[k + 1], 0x5410) for k in range(0, piece.length, 2)]

    total = size * piece.length
    block = min(total, VECTOR_BYTES)
    if cursor.operand.access != SHIFTED:
        return _load_blocks(start, total, block, piece.present)
    # Both ends lie in blocks that hold an element of the piece, so no other page is touched.
    skip = Int32(start) & (block - 1)
    start -= skip
    words = _load_blocks(start, total, block, piece.present)
    words += load_global(start + total, 8 * block, piece.present & (skip != 0))
    return _drop_bytes(words, skip, block, size)[: total // 4]


def _load_blocks(start: Value, total: int, block: int, present: Value) -> Words:
    return [w for at in range(0, total, block) for w in load_global(start + at, 8 * block, present)]


def _drop_bytes(words: Words, count: Value, limit: int, unit: int) -> Words:
    """Shift out `count` bytes, a multiple of `unit` below `limit`, one bit of it at a time."""
    for distance in (2, 1):
        if 4 * distance < limit:
            moves = (count & 4 * distance) != 0
            words = [select(moves, b, a) for a, b in zip(words, words[distance:], strict=False)]
    if unit == 4:
        return words
    bits = Uint32(8 * count)
    pairs = itertools.pairwise(words)
    return [instruction("shf.r.wrap.b32", Uint32, low, high, bits) for low, high in pairs]


def store(cursor: Cursor, piece: Piece, values: Sequence[Value]) -> None:
    """An output is aligned, or else the pieces are single elements."""
    dtype = cursor.operand.dtype
    words = pack(values, ELEMENT_TYPES[dtype])
    store_global(cursor.at(piece.column), words, 8 * dtype.itemsize * piece.length)


class Share:
    """The pieces that a thread holds in registers, still packed as they were in memory."""

    def __init__(
        self,
        config: Config,
        pieces: Sequence[Piece],
        words: Mapping[str, Sequence[Words]],
        lanes: Value,
        row: Values,
    ) -> None:
        self.pieces, self.row = pieces, row
        self._words, self._lanes = words, minimum(lanes, Int32(WARP))
        self._types = {operand.name: ELEMENT_TYPES[operand.dtype] for operand in config.operands}

    def elements(self, index: int, **further: Words) -> list[Values]:
        """Those of one piece, with the `further` operands that were loaded for it."""
        column, count, _ = self.pieces[index]
        elements = [self.row | {"start": column, "place": k} for k in range(count)]
        held = {name: words[index] for name, words in self._words.items()}
        for name, words in (held | further).items():
            values = unpack(words, self._types[name], count)
            for element, value in zip(elements, values, strict=True):
                element[name] = value
        return elements

    def reduce(self, trait: Trait, term: Callable[[Values], Any]) -> State:
        """Reduce `term(element)` over those threads of the warp that hold the same row."""

        def fold(index: int, state: State) -> State:
            terms = [term(element) for element in self.elements(index)]
            return trait.fold(state, terms, lambda place: None)

        state = trait.identity()
        for index, piece in enumerate(self.pieces):
            state = replace_if(piece.present, state, partial(fold, index))
        return combine_in_warp(trait, state, self._lanes)
