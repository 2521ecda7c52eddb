"""Loads and stores whose instructions have exactly the width asked for.

Data travels as a list of 32-bit words. A value of 8 or 16 bits is the low end of one word.
An address is a pointer, or an integer: `Int64` for global memory, `Int32` for shared memory.
It must be aligned to the width of the access.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Uint32

from .hardware import VECTOR_BYTES, WIDE_ACCESS_ARCH
from .ptx import Value, inline, require_arch

Words = list[Value]

WIDTHS = {"global": (8, 16, 32, 64, 128, 256), "shared": (8, 16, 32, 64, 128)}


def load_global(
    pointer: Any, bits: int, predicate: Value | None = None, *, streams: bool = False
) -> Words:
    """A false `predicate` reads nothing and gives zeros. What `streams` leaves the cache first."""
    return _load("global", pointer, bits, predicate, ".cs" * streams)


def store_global(
    pointer: Any,
    words: Sequence[Value],
    bits: int,
    predicate: Value | None = None,
    *,
    streams: bool = False,
) -> None:
    """A false `predicate` writes nothing. There is no branch around the store."""
    _store("global", pointer, words, bits, predicate, ".cs" * streams)


def load_run(address: Value, size: int, width: int, predicate: Value | None) -> Words:
    """`size` bytes of global memory, in accesses of `width` bytes."""
    places = range(0, size, width)
    return [word for at in places for word in load_global(address + at, 8 * width, predicate)]


def load_cover(address: Value, size: int, shift: Value, predicate: Value) -> Words:
    """The aligned accesses around `size` bytes that are misaligned by `shift`, for `shift_down`."""
    width = min(size, VECTOR_BYTES)
    start = address & -width
    words = load_run(start, size, width, predicate)
    return words + load_global(start + size, 8 * width, predicate & (shift != 0))


def load_shared(pointer: Any, bits: int, predicate: Value | None = None) -> Words:
    return _load("shared", pointer, bits, predicate)


def store_shared(
    pointer: Any, words: Sequence[Value], bits: int, predicate: Value | None = None
) -> None:
    _store("shared", pointer, words, bits, predicate)


def _load(space: str, pointer: Any, bits: int, predicate: Value | None, hint: str = "") -> Words:
    count, suffix, registers = _shape(space, bits)
    text = f"ld.{space}{hint}.{suffix} {registers}, [${count}];"
    if predicate is None:
        return inline(text, [Uint32] * count, [pointer], pure=False)
    zeros = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
    guarded = f"{zeros}@${count + 1} {text}"
    return inline(guarded, [Uint32] * count, [pointer, Boolean(predicate)], pure=False)


def _store(
    space: str,
    pointer: Any,
    words: Sequence[Value],
    bits: int,
    predicate: Value | None,
    hint: str = "",
) -> None:
    count, suffix, registers = _shape(space, bits)
    if len(words) != count:
        raise ValueError(f"a store of {bits} bits takes {count} words, but got {len(words)}")
    text = f"st.{space}{hint}.{suffix} [${count}], {registers};"
    if predicate is None:
        inline(text, [], [*words, pointer], pure=False)
    else:
        inline(f"@${count + 1} {text}", [], [*words, pointer, Boolean(predicate)], pure=False)


def _shape(space: str, bits: int) -> tuple[int, str, str]:
    """The number of words, the instruction's suffix, and its data operand."""
    if bits not in WIDTHS[space]:
        raise ValueError(f"a {space} access has one of {WIDTHS[space]} bits, but got {bits}")
    if bits == 256:
        require_arch(WIDE_ACCESS_ARCH, "a 256-bit access")
    if bits <= 32:
        return 1, f"b{bits}", "$0"
    count = bits // 32
    return count, f"v{count}.b32", "{" + ", ".join(f"${i}" for i in range(count)) + "}"
