"""Warp-level matrix multiplication, D = A @ B + C, on 16 x 16 x 16 tiles with f32 accumulation.

A fragment is one lane's registers of a tile, in an order that the hardware does not document.
All 32 lanes of a warp must make each call together, with the same pointer and stride.

A pointer is to global or shared memory and is aligned to 32 bytes. A stride is the number of
elements from one row of a "row" tile, or one column of a "col" tile, to the next, and must come
to a multiple of 16 bytes.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import BFloat16, Float16, Float32, Int32, Uint32

from .ptx import Value, ValueType, inline
from .registers import register_list

__all__ = ["SIDE", "Fragment", "load_a", "load_b", "load_c", "mma", "store_d", "zeros"]

Fragment = list[Value]

SIDE = 16
_ACCUMULATORS = 8
_INPUTS = {Float16: ("f16", 8), BFloat16: ("bf16", 4)}  # PTX's name, and registers per fragment.
_SPACES = {int(cutlass.AddressSpace.gmem): "global", int(cutlass.AddressSpace.smem): "shared"}


def load_a(pointer: Any, stride: Value | int, layout: str) -> Fragment:
    """An M x K tile of `Float16` or `BFloat16`, whichever `pointer` points to."""
    name, count = _input_type(pointer.dtype)
    return _load("a", pointer, stride, layout, name, [Uint32] * count)


def load_b(pointer: Any, stride: Value | int, layout: str) -> Fragment:
    """A K x N tile of `Float16` or `BFloat16`, whichever `pointer` points to."""
    name, count = _input_type(pointer.dtype)
    return _load("b", pointer, stride, layout, name, [Uint32] * count)


def load_c(pointer: Any, stride: Value | int, layout: str) -> Fragment:
    """An M x N tile of `Float32`."""
    _check_accumulator(pointer)
    return _load("c", pointer, stride, layout, "f32", [Float32] * _ACCUMULATORS)


def zeros() -> Fragment:
    """A C fragment to start a sum from."""
    return [Float32(0) for _ in range(_ACCUMULATORS)]


def mma(
    a: Fragment, b: Fragment, c: Fragment, a_layout: str, b_layout: str, element: ValueType
) -> Fragment:
    """`a @ b + c`. The layouts and the element type are those that A and B were loaded with."""
    name, count = _input_type(element)
    lengths = (_ACCUMULATORS, count, count, _ACCUMULATORS)
    if (len(a), len(b), len(c)) != lengths[1:]:
        raise ValueError(
            f"A, B and C fragments of {name} have {lengths[1:]} registers, "
            f"but got {(len(a), len(b), len(c))}"
        )
    types = "f32.f32" if element is Float16 else f"f32.{name}.{name}.f32"
    lists = ", ".join(register_list(sum(lengths[:i]), n) for i, n in enumerate(lengths))
    layouts = f"{_checked(a_layout)}.{_checked(b_layout)}"
    text = f"wmma.mma.sync.aligned.{layouts}.m16n16k16.{types} {lists};"
    return inline(text, [Float32] * _ACCUMULATORS, [*a, *b, *c], pure=False)


def store_d(pointer: Any, d: Fragment, stride: Value | int, layout: str) -> None:
    """Store an M x N tile of `Float32`. An empty fragment emits nothing."""
    if not d:
        return
    _check_accumulator(pointer)
    if len(d) != _ACCUMULATORS:
        raise ValueError(f"a D fragment has {_ACCUMULATORS} registers, but got {len(d)}")
    name = f"wmma.store.d.sync.aligned.{_checked(layout)}.m16n16k16.{_space(pointer)}.f32"
    text = f"{name} [$0], {register_list(2, len(d))}, $1;"
    inline(text, [], [pointer, Int32(stride), *d], pure=False)


def _load(
    matrix: str,
    pointer: Any,
    stride: Value | int,
    layout: str,
    element: str,
    registers: Sequence[ValueType],
) -> Fragment:
    count = len(registers)
    name = f"wmma.load.{matrix}.sync.aligned.{_checked(layout)}.m16n16k16.{_space(pointer)}"
    text = f"{name}.{element} {register_list(0, count)}, [${count}], ${count + 1};"
    return inline(text, registers, [pointer, Int32(stride)], pure=False)


def _input_type(element: ValueType) -> tuple[str, int]:
    if element not in _INPUTS:
        raise TypeError(f"A and B hold Float16 or BFloat16, but got {element}")
    return _INPUTS[element]


def _check_accumulator(pointer: Any) -> None:
    if pointer.dtype is not Float32:
        raise TypeError(f"C and D hold Float32, but got {pointer.dtype}")


def _checked(layout: str) -> str:
    if layout not in ("row", "col"):
        raise ValueError(f"layout must be 'row' or 'col', but got {layout!r}")
    return layout


def _space(pointer: Any) -> str:
    if int(pointer.memspace) not in _SPACES:
        raise ValueError(f"a tile lies in global or shared memory, but got {pointer.memspace}")
    return _SPACES[int(pointer.memspace)]
