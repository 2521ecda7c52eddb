"""Inputs that are read in the order in which the outputs are written."""

from cutlass import Constexpr, Int32, Uint32, cute

from ..primitives.ptx import Value
from ..primitives.sync import follow_previous_kernel
from ..runtime.compiler import Program
from . import steps
from .contract import Access, Config, Params


@cute.kernel
def rows_kernel(p: Params, setup: Constexpr) -> None:
    """Units are numbered along each row and then across rows, and a warp takes neighbours.

    A thread issues the loads of all its units before it uses any. In the gathered route the
    outputs are one row. In the strided route a unit is one element, so any strides do.
    """
    _run(p, setup.config, setup.arch)


def _run(p: Params, config: Config, arch: int) -> None:
    count, threads = config.units_per_thread, config.threads
    start = Uint32(cute.arch.block_idx()[0] * (count * threads) + cute.arch.thread_idx()[0])
    numbers = [start + Uint32(i * threads) for i in range(count)]
    find = _in_one_row if Access.GATHERED in config.accesses else _in_rows
    units = find(p, config, numbers)

    follow_previous_kernel(arch)
    tensors = steps.tensors_of(config)
    pending = [[steps.start_load(p, config, x, unit) for x in tensors] for unit in units]
    for unit, loads in zip(units, pending, strict=True):
        loaded = {
            x.position: steps.finish_load(p, config, x, unit, words)
            for x, words in zip(tensors, loads, strict=True)
        }
        steps.compute_and_store(p, config, unit, loaded)


def _in_rows(p: Params, config: Config, numbers: list[Value]) -> list[steps.Unit]:
    (places,), offsets = steps.locate(p, numbers, 1)
    return [
        steps.unit_at(p, config, offset, Int32(place) * config.vector, Int32(number) < p.count)
        for number, place, offset in zip(numbers, places, offsets, strict=True)
    ]


def _in_one_row(p: Params, config: Config, numbers: list[Value]) -> list[steps.Unit]:
    """The axes are those of single elements, which only the gathered inputs need."""
    moves = [True, *[x.access == Access.VECTOR for x in steps.tensors_of(config)]]
    units = []
    for number in numbers:
        first = Int32(number) * config.vector
        offsets = [first if move else Int32(0) for move in moves]
        unit = steps.unit_at(p, config, offsets, first, Int32(number) < p.count)
        _, elements = steps.locate(p, [Uint32(unit.first + i) for i in range(config.vector)], 1)
        units.append(unit._replace(elements=tuple(elements)))
    return units


def program(config: Config, arch: int) -> Program:
    setup = steps.Setup(config, arch)
    return Program(rows_kernel, steps.param_types(config), setup, config.threads)
