"""Outputs that are one row, of any length and at any alignment."""

from typing import Any

from cutlass import Constexpr, Int32, Uint32, cute

from ..primitives.arithmetic import select
from ..primitives.control import replace_if
from ..primitives.convert import join_elements, shift_down
from ..primitives.hardware import VECTOR_BYTES
from ..primitives.memory import Words, load_cover, load_global
from ..primitives.ptx import Value
from ..primitives.sync import follow_previous_kernel
from ..runtime.compiler import Program
from . import access
from .access import TensorInput, Unit
from .params import Access, Config, Params


@cute.kernel
def flat_kernel(p: Params, setup: Constexpr) -> None:
    """Units start at aligned output addresses, and a warp takes neighbours.

    The body is the units that are at least a unit away from both ends of the row, so the aligned
    accesses that cover one lie within every input. The first CTA takes the other elements, one
    for each thread. The axes are those of single elements, which only gathered inputs need.
    """
    follow_previous_kernel(setup.arch)
    if cute.arch.block_idx()[0] == 0:
        _ends(p, setup.config)
    else:
        _body(p, setup.config)


def _ahead(p: Params, config: Config) -> Value:
    """The elements by which the first unit starts ahead of the row."""
    return access.output_position(p, config) & config.vector - 1


def _is_in_body(p: Params, config: Config, first: Value) -> Value:
    return (first >= config.vector) & (first <= p.length - 2 * config.vector)


def _ends(p: Params, config: Config) -> None:
    thread, reach = cute.arch.thread_idx()[0], 2 * config.vector
    element = select(thread < reach, thread, p.length - 2 * reach + thread)
    live = (element < p.length) & ((thread < reach) | (element >= reach))
    first = element - (element + _ahead(p, config) & config.vector - 1)
    tensors, (located,) = access.tensors_of(config), access.locate(p, [Uint32(element)], 0)[1]
    offsets = [element if x.access == Access.VECTOR else located[x.column] for x in tensors]
    unit = Unit([element, *offsets], element, p.length, live & ~_is_in_body(p, config, first))
    loaded = {x.position: _load_element(p, x, unit.offsets, unit) for x in tensors}
    access.compute_and_store(p, config._replace(vector=1), unit, loaded)


def _body(p: Params, config: Config) -> None:
    """The long loads go first, so that finding the gathered elements overlaps them."""
    count, threads = config.units_per_thread, config.threads
    start = (cute.arch.block_idx()[0] - 1) * (count * threads) + cute.arch.thread_idx()[0]
    tensors, units = access.tensors_of(config), []
    for turn in range(count):
        first = (start + turn * threads) * config.vector - _ahead(p, config)
        offsets = [first if x.access == Access.VECTOR else Int32(0) for x in tensors]
        units.append(Unit([first, *offsets], first, p.length, _is_in_body(p, config, first)))

    runs = [x for x in tensors if access.is_shiftable(config, x)]
    covers = [[_load_cover(p, config, x, unit) for x in runs] for unit in units]
    others = [_load_singly(p, config, [x for x in tensors if x not in runs], u) for u in units]
    for unit, cover, elements in zip(units, covers, others, strict=True):
        loaded = {x.position: join_elements(each, x.itemsize) for x, each in elements.items()}
        loaded |= {x.position: _cut(p, config, x, w) for x, w in zip(runs, cover, strict=True)}
        access.compute_and_store(p, config, unit, loaded)


def _shift(p: Params, config: Config, x: TensorInput) -> Value:
    """The bytes by which the input's runs are misaligned, which is the same for them all."""
    start = Int32(p.inputs[x.position]) - _ahead(p, config) * x.itemsize
    return start & min(config.vector * x.itemsize, VECTOR_BYTES) - 1


def _load_cover(p: Params, config: Config, x: TensorInput, unit: Unit) -> Words:
    address = access.address_in(p, x, unit.offsets)
    return load_cover(address, config.vector * x.itemsize, _shift(p, config, x), unit.live)


def _cut(p: Params, config: Config, x: TensorInput, cover: Words) -> Words:
    """Mostly there is no shift, and long formulas have no time to spare for its selects."""
    count, shift = config.vector * x.itemsize // 4, _shift(p, config, x)
    return replace_if(
        shift != 0, cover[:count], lambda _: shift_down(cover, count, shift, x.itemsize)
    )


def _load_singly(
    p: Params, config: Config, tensors: list[TensorInput], unit: Unit
) -> dict[TensorInput, list[Words]]:
    numbers = [Uint32(unit.first + i) for i in range(config.vector)]
    places: dict[Access, list[Any]] = {
        Access.ELEMENT: [unit.offsets],
        Access.VECTOR: [[offset + i for offset in unit.offsets] for i in range(config.vector)],
        Access.GATHERED: access.locate(p, numbers, min(config.minor_axes, 1))[1],
    }
    return {x: [_load_element(p, x, at, unit) for at in places[x.access]] for x in tensors}


def _load_element(p: Params, x: TensorInput, offsets: list[Value], unit: Unit) -> Words:
    return load_global(access.address_in(p, x, offsets), 8 * x.itemsize, unit.live)


def program(config: Config, arch: int) -> Program:
    return access.program(flat_kernel, config, arch)
