"""Evaluates a formula on one row: the values that the row has one of, and those of a piece.

A value is computed where it is first needed. One that a branch has computed is of no use after
it, so a row's values are made ready before the branches of its pieces, and a branch gets a copy.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from cutlass import Int32, Uint64

from ..expr.emit import Elements, apply
from ..primitives.control import require
from ..primitives.memory import Words, store_global
from ..primitives.ptx import Value
from .params import COLUMN, INPUT, SCALAR, STATISTIC, TABLE, Config, Operand
from .pieces import Cursors, Piece, load


class Row:
    def __init__(
        self, config: Config, p: Any, cursors: Cursors, scalars: Sequence[Words], exists: Value
    ) -> None:
        self.config, self.cursors, self.exists = config, cursors, exists
        self.formula = formula = config.formula
        self.values = {
            o.value: Elements.of(formula, o.value, [number])
            for o, number in zip(config.numbers, p.numbers, strict=True)
        }
        for o, words in zip(config.named(SCALAR), scalars, strict=True):
            self.values[o.value] = Elements.loaded(formula, o.value, words, 1)

    def knowing(self, results: Mapping[int, Value]) -> "Row":
        row = copy.copy(self)
        row.values = self.values | {
            v: Elements.of(self.formula, v, [x]) for v, x in results.items()
        }
        return row

    def prepare(self, targets: Collection[int]) -> None:
        """Compute the row's own values that `targets` need."""
        for value in self._missing(targets):
            if not self.config.varies[value]:
                self._compute(value, self.values)
                _ = self.values[value].rounded

    def on_piece(
        self, targets: Sequence[int], piece: Piece, words: Callable[[Operand], Words]
    ) -> list[Elements]:
        values, inputs = dict(self.values), self.config.named(INPUT, COLUMN, TABLE)
        operands = {operand.value: operand for operand in inputs}
        for value in self._missing(targets):
            if value in operands:
                loaded = words(operands[value])
                values[value] = Elements.loaded(self.formula, value, loaded, piece.length)
            elif self.formula.expression.node(value).op == "column":
                columns = [piece.column + k for k in range(piece.length)]
                values[value] = Elements.of(self.formula, value, columns)
            else:
                self._compute(value, values)
        return [values[target] for target in targets]

    def store_statistics(self, number: Value) -> None:
        row, operands = self.knowing({}), self.config.named(STATISTIC)
        row.prepare([operand.value for operand in operands])
        for operand in operands:
            cursor, words = self.cursors[operand], row.values[operand.value].words(1)
            store_global(cursor.at(number), words, 8 * operand.dtype.itemsize, cursor.address != 0)

    def _missing(self, targets: Collection[int]) -> list[int]:
        """In an order in which they can be computed. A gather finds its own element."""
        expression, needed = self.formula.expression, set(targets) - self.values.keys()
        for value, (op, args, _) in reversed(list(expression.numbered())):
            if value in needed:
                needed |= set(args[1:] if op == "gather" else args) - self.values.keys()
        return sorted(needed)

    def _compute(self, value: int, values: dict[int, Elements]) -> None:
        op, args, fault = self.formula.expression.node(value)
        if op != "gather":
            values[value] = apply(self.formula, value, [values[arg] for arg in args])
            return
        (at,), (bound,) = values[args[1]].raw, values[args[2]].raw
        is_inside = Uint64(at) < Uint64(bound)
        require(is_inside | ~self.exists, fault)
        piece = Piece(Int32(at), 1, is_inside & self.exists)
        self.prepare(args[:1])
        (values[value],) = self.on_piece(args[:1], piece, lambda o: load(self.cursors[o], piece))
