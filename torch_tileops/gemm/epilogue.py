"""Evaluates a product's epilogue in registers, for every matmul kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float64, Int32, Int64

from ..expr.emit import Elements, apply
from ..primitives.convert import split_elements
from ..primitives.memory import load_global, store_global
from ..primitives.ptx import Value
from .params import GROUP, NUMBER, Epilogue, Sink, View


class Cell(NamedTuple):
    """One element of the sink. It is neither read nor written unless it is `inside`."""

    line: Value
    """Its row, among those of all planes."""
    column: Value
    inside: Value
    group: Value = None


def address_in(view: View, line: Value, column: Value | int) -> Value:
    return view.address + Int64(line) * view.row_bytes + Int64(column) * view.column_bytes


def load_cell(epilogue: Epilogue, sink: Sink, operand: int, cell: Cell) -> list[Value]:
    if epilogue.reads[operand] == GROUP:
        cell = Cell(cell.group, cell.column, cell.inside & (cell.group >= 0))
    address = address_in(sink.operands[operand], cell.line, cell.column)
    return load_global(address, 8 * epilogue.operand_dtypes[operand].itemsize, cell.inside)


def values_of(
    epilogue: Epilogue, operand: int, loads: Sequence[list[Value]], count: int = 1
) -> list[Value]:
    """From accesses of `count` elements each."""
    formula, value = epilogue.formula, epilogue.products + operand
    return [x for words in loads for x in Elements.loaded(formula, value, words, count).raw]


def evaluate(
    epilogue: Epilogue, sums: Sequence[Sequence[Value]], operands: Sequence[Sequence[Value]]
) -> list[list[Value]]:
    """The words of each result. An operand with fewer values than the sums is repeated."""
    formula = epilogue.formula
    values = [Elements(formula, formula.types[i], list(own)) for i, own in enumerate(sums)]
    values += [Elements.of(formula, i, given) for i, given in enumerate(operands, len(sums))]
    for value, node in formula.expression.numbered():
        values.append(apply(formula, value, [values[arg] for arg in node.args], is_brief=True))
    return [values[output].words(len(sums[0])) for output in formula.expression.outputs]


def finish_cells(
    epilogue: Epilogue, sink: Sink, cells: Sequence[Cell], sums: Sequence[Sequence[Value]]
) -> None:
    """Of scattered elements. All the loads are issued before the first store."""
    operands = [
        [sink.operands[i]]
        if read == NUMBER
        else values_of(epilogue, i, [load_cell(epilogue, sink, i, cell) for cell in cells])
        for i, read in enumerate(epilogue.reads)
    ]
    results = evaluate(epilogue, sums, operands)
    for view, dtype, words in zip(
        sink.results, epilogue.formula.output_dtypes, results, strict=True
    ):
        elements = split_elements(words, dtype.itemsize, len(cells))
        for cell, element in zip(cells, elements, strict=True):
            address = address_in(view, cell.line, cell.column)
            store_global(address, element, 8 * dtype.itemsize, cell.inside)


def sink_types(epilogue: Epilogue) -> Sink:
    def view() -> Any:
        return View(Int64(0), Int64(0), Int64(0))

    operands = [
        view() if read != NUMBER else Float64(0) if dtype.is_floating_point else Int64(0)
        for read, dtype in zip(epilogue.reads, epilogue.operand_dtypes, strict=True)
    ]
    return Sink(Int32(0), Int32(0), tuple(operands), tuple([view() for _ in epilogue.writes]))
