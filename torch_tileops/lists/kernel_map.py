"""Evaluates an expression, in place, on every element of lists of dense tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from cutlass import Constexpr, Float64, Int32, Int64, cute

from ..elementwise.compute import compute
from ..elementwise.params import Access
from ..primitives.arithmetic import minimum, select
from ..primitives.control import when
from ..primitives.convert import join_elements
from ..primitives.memory import Words, load_global, store_global
from ..primitives.ptx import Value
from ..primitives.sync import follow_previous_kernel
from ..primitives.table import Table
from ..runtime.compiler import Program
from .entries import own_entry
from .params import THREADS, MapConfig


class Setup(NamedTuple):
    config: MapConfig
    arch: int


@cute.kernel
def map_kernel(shared: tuple[Any, ...], table: Table, setup: Constexpr) -> None:
    """A CTA takes a run of one tensor's units, and a warp takes neighbours.

    Units start at the aligned addresses of the outputs, which are all aligned alike. A tensor's
    first CTA also takes the elements before and after the units, one for each thread. `shared`
    are the numbers and addresses of the inputs that all tensors have in common.
    """
    _run(shared, table, setup.config, setup.arch)


def _run(shared: Sequence[Value], table: Table, config: MapConfig, arch: int) -> None:
    entry, thread = own_entry(table, config.listed), cute.arch.thread_idx()[0]
    inputs, part = [*entry.addresses, *shared], cute.arch.block_idx()[0] - entry.first
    vector, count = config.unit.vector, config.unit.units_per_thread
    shift = config.unit.formula.output_dtypes[0].itemsize.bit_length() - 1
    head = minimum(-inputs[config.written[0]] >> shift & vector - 1, entry.length)
    tail = head + (entry.length - head & -vector)
    start = head + (Int64(part) * (count * THREADS) + thread) * vector
    places = [start + turn * THREADS * vector for turn in range(count)]

    follow_previous_kernel(arch, start, tail)
    _update(config, inputs, vector, [(place, place < tail) for place in places])
    if vector > 1:
        is_ahead = thread < Int32(head)
        place = select(is_ahead, Int64(thread), tail - head + thread)
        edge = partial(_update, config, inputs, 1, [(place, None)])
        when((part == 0) & (place < entry.length), edge)


def _update(
    config: MapConfig, inputs: Sequence[Value], vector: int, units: Sequence[tuple[Value, Any]]
) -> None:
    """Each unit is its first element, and whether it exists.

    The formula takes them as one long vector, so that what they share is computed once.
    """
    unit = config.unit._replace(vector=vector * len(units))
    sizes = [kind.dtype.itemsize for kind in unit.formula.types]
    loaded = [
        _load(x, size, access, vector, units)
        for x, size, access in zip(inputs, sizes, unit.accesses, strict=False)
    ]
    for i, words in zip(config.written, compute(unit, loaded)[0], strict=True):
        bits = 8 * vector * sizes[i]
        for turn, (place, live) in enumerate(units):
            word, shift = divmod(turn * bits, 32)
            own = words[word : word + bits // 32] if bits >= 32 else [words[word] >> shift]
            store_global(inputs[i] + place * sizes[i], own, bits, live)


def _load(
    x: Value, size: int, access: Access, vector: int, units: Sequence[tuple[Value, Any]]
) -> Words | Value:
    if access == Access.SCALAR:
        return x
    if access == Access.ELEMENT:
        return load_global(x, 8 * size)
    run = vector if access == Access.VECTOR else 1
    runs = [
        load_global(x + (place + i) * size, 8 * size * run, live)
        for place, live in units
        for i in range(0, vector, run)
    ]
    return join_elements(runs, size * run)


def program(config: MapConfig, arch: int) -> Program:
    unit = config.unit
    shared = [
        Float64(0) if access == Access.SCALAR and kind.dtype.is_floating_point else Int64(0)
        for access, kind in zip(unit.accesses, unit.formula.types, strict=False)
    ]
    params, setup = tuple(shared[config.listed :]), Setup(config, arch)
    return Program(map_kernel, params, setup, THREADS, unit.resident, has_table=True)
