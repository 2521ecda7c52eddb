"""Steps that the matmul kernels share: finding an item's tile, and turning sums into results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Float64, Int32, Int64

from ..primitives.arithmetic import divide_unsigned, fma_if
from ..primitives.convert import ELEMENT_TYPES, pack, unpack
from ..primitives.memory import load_global, store_global
from ..primitives.ptx import Value
from .params import Config, Epilogue, Sink, Work


class Item(NamedTuple):
    plane: Value
    """Of the sink."""
    batch: Value
    row: Value
    column: Value
    k_start: Value
    k_stop: Value


class Cell(NamedTuple):
    """One element of a plane. It is neither read nor written unless it is `inside`."""

    row: Value
    column: Value
    inside: Value


def locate(work: Work, item: Value, config: Config) -> Item:
    whole, split = divide_unsigned(item, work.splits)
    batch, tile = divide_unsigned(whole, work.tiles_m * work.tiles_n)
    band, index = divide_unsigned(tile, work.band * work.tiles_n)
    across, down = divide_unsigned(index, cutlass.min(work.tiles_m - band * work.band, work.band))
    k_start = split * work.split_length
    k_stop = k_start + cutlass.min(work.k - k_start, work.split_length)
    row = cutlass.min((band * work.band + down) * config.tile[0], work.last_row)
    column = cutlass.min(across * work.width, work.last_column)
    return Item(batch * work.splits + split, batch, row, column, k_start, k_stop)


def out_address(sink: Sink, epilogue: Epilogue, plane: Value, row: Value, column: Value) -> Value:
    offset = (Int64(plane) * sink.m + row) * sink.pitch + column
    return sink.out + offset * epilogue.out.itemsize


def load_addend(sink: Sink, epilogue: Epilogue, cell: Cell, count: int = 1) -> list[Value]:
    """The words of `count` neighbours. If beta is 0 they are zeros, so that a NaN is not read."""
    assert epilogue.addend is not None
    size = epilogue.addend.itemsize
    offset = Int64(cell.row) * sink.addend_row_stride
    offset += Int64(cell.column) * (sink.addend_column_stride if count == 1 else 1)
    wanted = cell.inside & (Float32(sink.beta) != 0)
    return load_global(sink.addend + offset * size, 8 * size * count, wanted)


def addend_values(words: Sequence[Value], epilogue: Epilogue, count: int = 1) -> list[Value]:
    assert epilogue.addend is not None
    return unpack(words, ELEMENT_TYPES[epilogue.addend], count)


def scale_and_add(sink: Sink, sums: Sequence[Value], addends: Sequence[Value]) -> list[Value]:
    alpha, beta = Float32(sink.alpha), Float32(sink.beta)
    pairs = zip(sums, addends, strict=True)  # If alpha is 0, a NaN of the product is not added.
    return [fma_if(alpha != 0, alpha, total, beta * addend) for total, addend in pairs]


def emit(
    sink: Sink, epilogue: Epilogue, plane: Value, cells: Sequence[Cell], sums: Sequence[Value]
) -> None:
    """Finish and store scattered elements. All the loads are issued before the first store."""
    if epilogue.addend is not None:
        loaded = [load_addend(sink, epilogue, cell) for cell in cells]
        sums = scale_and_add(sink, sums, [addend_values(words, epilogue)[0] for words in loaded])
    element = ELEMENT_TYPES[epilogue.out]
    for cell, value in zip(cells, sums, strict=True):
        address = out_address(sink, epilogue, plane, cell.row, cell.column)
        store_global(address, pack([value], element), element.width, cell.inside)


def work_types() -> Work:
    return Work._make([Int32(0) for _ in Work._fields])


def sink_types() -> Sink:
    kinds: list[Any] = [Int64, Int32, Int32, Int32, Int64, Int64, Int64, Float64, Float64]
    return Sink._make([kind(0) for kind in kinds])
