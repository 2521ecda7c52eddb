"""The steps that the kernels are made of: locate a unit, load it, store it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float64, Int32, Int64, Uint32, const_expr, cute

from ..primitives.arithmetic import divide_unsigned, select
from ..primitives.control import when
from ..primitives.convert import join_elements, shift_down, split_elements
from ..primitives.hardware import VECTOR_BYTES, WARP
from ..primitives.indexing import advanced, divide_by_multiplier
from ..primitives.memory import Words, load_cover, load_global, load_run, store_global
from ..primitives.ptx import Value, ValueType
from ..primitives.sync import any_in_warp, read_lane
from ..runtime.compiler import Program
from .compute import compute
from .params import Access, Axis, Config, Params


class Setup(NamedTuple):
    """A kernel's compile-time argument."""

    config: Config
    arch: int


class TensorInput(NamedTuple):
    """An input that is in memory."""

    position: int
    """Among the inputs."""
    column: int
    """In a tuple of strides."""
    itemsize: int
    access: Access


class Unit(NamedTuple):
    """Neighbouring elements, of which those from 0 to `length` in their row exist."""

    offsets: list[Value]
    """Of the first, in each operand."""
    first: Value
    """Its place in the row. Negative if it lies ahead of the row."""
    length: Value
    live: Value
    """Whether any exists."""


def tensors_of(config: Config) -> list[TensorInput]:
    found = [(i, access) for i, access in enumerate(config.accesses) if access != Access.SCALAR]
    types = config.formula.types
    return [
        TensorInput(i, column, types[i].dtype.itemsize, access)
        for column, (i, access) in enumerate(found, 1)
    ]


def program(kernel: Any, config: Config, arch: int) -> Program:
    setup = Setup(config, arch)
    return Program(kernel, _param_types(config), setup, config.threads, config.resident)


def _param_types(config: Config) -> Params:
    def integers(count: int, kind: ValueType = Int32) -> tuple[Value, ...]:
        return tuple([kind(0) for _ in range(count)])

    tensors = len(tensors_of(config))
    inputs = [
        Float64(0) if access == Access.SCALAR and kind.dtype.is_floating_point else Int64(0)
        for access, kind in zip(config.accesses, config.formula.types, strict=False)
    ]
    minor = [
        Axis(Uint32(0), Uint32(0), Uint32(0), integers(1 + tensors))
        for _ in range(config.minor_axes)
    ]
    return Params(
        integers(len(config.formula.expression.outputs), Int64),
        tuple(inputs),
        integers(tensors if config.peel else 0),
        tuple(minor),
        integers(1 + tensors),
        integers(1 + tensors if config.tile else 0),
        Int32(0),
        Int32(0),
    )


@cute.jit
def locate(p: Params, numbers: list[Any], named: Constexpr) -> tuple[list[Any], list[Any]]:
    """For each number, its first `named` digits, and its offset in every operand."""
    digits = []
    offsets = [[Int32(0) for _ in p.major] for _ in numbers]
    for i in cutlass.range_constexpr(len(p.minor)):
        axis = p.minor[i]
        if const_expr(i < named):
            numbers, digit, offsets = _take_digit(axis, numbers, offsets)
            digits.append(digit)
        elif axis.size > 1:
            numbers, _, offsets = _take_digit(axis, numbers, offsets)
    return [*digits, numbers][:named], _advanced(offsets, numbers, p.major)


def _take_digit(axis: Axis, numbers: list[Value], offsets: list[Any]) -> tuple[Any, Any, Any]:
    pairs = [divide_by_multiplier(n, axis.size, axis.multiplier, axis.shift) for n in numbers]
    rest, digits = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return rest, digits, _advanced(offsets, digits, axis.strides)


def _advanced(offsets: list[Any], digits: list[Value], strides: Sequence[Value]) -> list[Any]:
    return [advanced(each, digit, strides) for each, digit in zip(offsets, digits, strict=True)]


def output_position(p: Params, config: Config) -> Value:
    """The low bits of the first output's address, in elements."""
    return Int32(p.outputs[0] >> config.formula.output_dtypes[0].itemsize.bit_length() - 1)


def unit_at(p: Params, config: Config, offsets: list[Value], first: Value, live: Value) -> Unit:
    """If peeled, a row's units move back so that the first starts at an aligned output address."""
    if config.peel:
        back = output_position(p, config) + offsets[0] - first & config.peel - 1
        moves = [True, *[tensor.access == Access.VECTOR for tensor in tensors_of(config)]]
        offsets = [x - back if move else x for x, move in zip(offsets, moves, strict=True)]
        first -= back
        live &= (first > -config.vector) & (first < p.length)
    return Unit(offsets, first, p.length, live)


def address_in(p: Params, tensor: TensorInput, offsets: Sequence[Value]) -> Value:
    return p.inputs[tensor.position] + Int64(offsets[tensor.column]) * tensor.itemsize


def start_load(p: Params, config: Config, tensor: TensorInput, unit: Unit) -> list[Any]:
    """Issue the loads of a unit. Nothing waits for them until `finish_load`."""
    address, size = address_in(p, tensor, unit.offsets), config.vector * tensor.itemsize
    if tensor.access == Access.ELEMENT:
        return load_global(address, 8 * tensor.itemsize, unit.live)
    if not config.peel:
        return load_run(address, size, min(size, config.access_bytes), unit.live)
    if not is_shiftable(config, tensor):
        return _load_singly(p, config, tensor, unit)
    shift, inside = _cover(p, config, tensor, unit)
    return load_cover(address, size, shift, unit.live & inside)


@cute.jit
def finish_load(
    p: Params, config: Constexpr, tensor: Constexpr, unit: Unit, loaded: list[Any]
) -> Words:
    """The elements as words. A misaligned run is cut out of the aligned accesses that cover it."""
    words = loaded
    if const_expr(config.peel and is_shiftable(config, tensor)):
        shift, inside = _cover(p, config, tensor, unit)
        words = shift_down(loaded, config.vector * tensor.itemsize // 4, shift, tensor.itemsize)
        if unit.live & ~inside:
            words = join_elements(_load_singly(p, config, tensor, unit), tensor.itemsize)
    elif const_expr(config.peel and tensor.access == Access.VECTOR):
        words = join_elements(loaded, tensor.itemsize)
    return words


def is_shiftable(config: Config, tensor: TensorInput) -> bool:
    """One element needs no shift, and a run of less than a word is too short for one."""
    is_long = config.vector > 1 and config.vector * tensor.itemsize >= 4
    return is_long and tensor.access == Access.VECTOR


def _cover(p: Params, config: Config, tensor: TensorInput, unit: Unit) -> tuple[Value, Value]:
    """The bytes by which a run is misaligned, and whether its cover lies within the tensor."""
    width = min(config.vector * tensor.itemsize, VECTOR_BYTES)
    log2 = tensor.itemsize.bit_length() - 1
    shift = Int32(address_in(p, tensor, unit.offsets)) & width - 1
    start = unit.offsets[tensor.column] - (shift >> log2)
    last_start = p.extents[tensor.column - 1] - config.vector - (width >> log2)
    return shift, (start >= 0) & (start <= last_start)


def _load_singly(p: Params, config: Config, tensor: TensorInput, unit: Unit) -> list[Words]:
    start, size = address_in(p, tensor, unit.offsets), tensor.itemsize
    return [load_global(start + i * size, 8 * size, _has(unit, i)) for i in range(config.vector)]


def _has(unit: Unit, i: int) -> Value:
    return unit.live & (Uint32(unit.first + i) < Uint32(unit.length))


def compute_and_store(p: Params, config: Config, unit: Unit, loaded: dict[int, Words]) -> None:
    """`loaded` has the words of each tensor input, by its position."""
    inputs = [loaded.get(i, parameter) for i, parameter in enumerate(p.inputs)]
    results, mask = compute(config, inputs)
    whole = unit.live
    if config.peel:
        whole &= (unit.first >= 0) & (unit.first <= unit.length - config.vector)
    for is_set in mask:
        whole &= is_set

    stores = []
    for base, dtype, words in zip(p.outputs, config.formula.output_dtypes, results, strict=True):
        address = base + Int64(unit.offsets[0]) * dtype.itemsize
        store_global(address, words, 8 * config.vector * dtype.itemsize, whole)
        stores.append((address, words))
    if len(mask) > 1 and not config.tile:
        part = unit._replace(live=unit.live & ~whole)
        when(any_in_warp(part.live), lambda: _scatter_by_warp(p, config, part, results[0], mask))
    elif config.vector > 1 and (config.peel or len(mask) > 1):
        _store_part(config, unit, whole, stores, mask)


@cute.jit
def _store_part(
    config: Constexpr, unit: Unit, whole: Boolean, stores: list[Any], mask: list[Any]
) -> None:
    if unit.live & ~whole:
        _scatter(config, unit, stores, mask)


def _scatter(config: Config, unit: Unit, stores: list[Any], mask: list[Value]) -> None:
    for (address, words), dtype in zip(stores, config.formula.output_dtypes, strict=True):
        for i, element in enumerate(split_elements(words, dtype.itemsize, config.vector)):
            wanted = _has(unit, i) if config.peel else unit.live
            wanted = wanted & mask[i % len(mask)] if mask else wanted
            store_global(address + i * dtype.itemsize, element, 8 * dtype.itemsize, wanted)


def _scatter_by_warp(
    p: Params, config: Config, unit: Unit, words: Words, mask: list[Value]
) -> None:
    """In each store, neighbouring lanes take neighbouring elements of the warp's units.

    If each lane stored its own, a store would touch every sector, and the L2 would not keep up.
    """
    vector, size = config.vector, config.formula.output_dtypes[0].itemsize
    wants = [(_has(unit, i) if config.peel else unit.live) & mask[i] for i in range(vector)]
    flags = sum([select(x, Uint32(1 << i), Uint32(0)) for i, x in enumerate(wants)], Uint32(0))
    first, place = divide_unsigned(cute.arch.lane_idx(), vector)
    for owner in (first + i for i in range(0, WARP, WARP // vector)):
        offset, wanted, *held = [read_lane(x, owner) for x in (unit.offsets[0], flags, *words)]
        while 4 * len(held) > max(size, 4):
            half = len(held) // 2
            is_high = (place * size & 4 * half) != 0
            held = [select(is_high, b, a) for a, b in zip(held, held[half:], strict=False)]
        element = held if size >= 4 else [held[0] >> Uint32(8 * (place * size & 3))]
        address = p.outputs[0] + Int64(offset + place) * size
        store_global(address, element, 8 * size, (wanted >> Uint32(place) & 1) != 0)
