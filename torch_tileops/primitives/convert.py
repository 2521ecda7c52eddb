"""Element types, and the ways between words in memory and values in registers."""

from collections.abc import Sequence

import cutlass
import torch
from cutlass import (
    BFloat16,
    Float8E4M3FN,
    Float8E5M2,
    Float16,
    Float32,
    Int32,
    Uint16,
    Uint32,
    Uint64,
)

from .arithmetic import select
from .hardware import FP8_ARCH
from .ptx import Value, ValueType, inline, instruction, require_arch

ELEMENT_TYPES: dict[torch.dtype, ValueType] = {
    torch.bool: cutlass.Uint8,
    torch.int8: cutlass.Int8,
    torch.uint8: cutlass.Uint8,
    torch.int16: cutlass.Int16,
    torch.int32: Int32,
    torch.int64: cutlass.Int64,
    torch.float8_e4m3fn: Float8E4M3FN,
    torch.float8_e5m2: Float8E5M2,
    torch.float16: Float16,
    torch.bfloat16: BFloat16,
    torch.float32: Float32,
    torch.float64: cutlass.Float64,
}

_PAIRS = {Float16: "f16x2", BFloat16: "bf16x2", Float8E4M3FN: "e4m3x2", Float8E5M2: "e5m2x2"}
# The least f32 that rounds past the largest finite value. 464 is a tie that rounds down.
_FP8_OVERFLOW = {Float8E4M3FN: 464 + 2.0**-15, Float8E5M2: 61440.0}


def unpack(words: Sequence[Value], element: ValueType, count: int) -> list[Value]:
    """The first `count` elements in `words`. Narrow ones are widened, exactly, to 32 bits."""
    if element.width == 64:
        return [from_words(words[2 * i : 2 * i + 2], element) for i in range(count)]
    per_word = 32 // element.width
    return [_extract(words[i // per_word], element, i % per_word) for i in range(count)]


def _extract(word: Value, element: ValueType, position: int) -> Value:
    if element.width == 32:
        return word.bitcast(element)
    if element is BFloat16:
        return (word & Uint32(0xFFFF0000) if position else word << 16).bitcast(Float32)
    if element is Float16:
        return Float32(_halves(word)[position].bitcast(Float16))
    if element in _FP8_OVERFLOW:
        require_arch(FP8_ARCH, "an fp8 conversion")
        pair = instruction(f"cvt.rn.f16x2.{_PAIRS[element]}", Uint32, _halves(word)[position // 2])
        return _extract(pair, Float16, position % 2)
    if element.signed:
        return (word << 32 - element.width * (position + 1)).bitcast(Int32) >> 32 - element.width
    return ((word >> element.width * position) & (1 << element.width) - 1).bitcast(Int32)


def _halves(word: Value) -> list[Value]:
    return inline("mov.b32 {$0, $1}, $2;", [Uint16, Uint16], [word])


def widen_pair(word: Value, narrow: ValueType, wide: ValueType) -> Value:
    """The two 8-bit elements at the low end of a word as a pair of 16-bit floats, exactly."""
    if narrow in _FP8_OVERFLOW:
        pair = instruction(f"cvt.rn.f16x2.{_PAIRS[narrow]}", Uint32, _halves(word)[0])
        return pair if wide is Float16 else pack(unpack([pair], Float16, 2), wide)[0]
    # As the last bits of a float whose unit is 1, a byte is its low seven bits less its top one.
    base = Uint32(0x64006400 if wide is Float16 else 0x43004300)
    spread = permute_bytes(word, word, 0x1100)
    text = "lop3.b32 $0, $1, $2, $3, 0xEA;"  # (a & b) | c
    low, top = (inline(text, [Uint32], [spread, Uint32(x), base])[0] for x in (0x7F007F, 0x800080))
    if wide is Float16:
        return instruction("sub.f16x2", Uint32, low, top)
    return instruction("fma.rn.bf16x2", Uint32, top, Uint32(0xBF80BF80), low)  # Times -1.


def extremum_of_pairs(name: str, a: Value, b: Value, element: ValueType) -> Value:
    """The "max" or "min" of words that hold two 16-bit floats, half by half. NaN wins."""
    return instruction(f"{name}.NaN.{_PAIRS[element]}", Uint32, a, b)


def pack(values: Sequence[Value], element: ValueType, *, saturate: bool = True) -> list[Value]:
    """The inverse of `unpack`. Bits past the last element are unspecified.

    Narrow floats are given as `Float32` and are rounded to the nearest, ties to even. Narrow
    integers are given as `Int32` and keep their low bits. An fp8 overflow gives the largest finite
    value if `saturate`, and otherwise infinity (e5m2) or NaN (e4m3fn).
    """
    if element.width >= 32:
        return [word for value in values for word in to_words(element(value))]
    per_word = 32 // element.width
    padded = [*values, *[values[-1]] * (-len(values) % per_word)]
    groups = [padded[i : i + per_word] for i in range(0, len(padded), per_word)]
    if element in _FP8_OVERFLOW:
        return [_pack_fp8(group, element, saturate) for group in groups]
    if element in _PAIRS:
        return [instruction(f"cvt.rn.{_PAIRS[element]}.f32", Uint32, b, a) for a, b in groups]
    if element.width == 16:
        return [permute_bytes(a, b, 0x5410) for a, b in groups]
    pairs = [(permute_bytes(a, b, 0x40), permute_bytes(c, d, 0x40)) for a, b, c, d in groups]
    return [permute_bytes(low, high, 0x5410) for low, high in pairs]


def _pack_fp8(values: Sequence[Value], element: ValueType, saturate: bool) -> Value:
    require_arch(FP8_ARCH, "an fp8 conversion")
    name = f"cvt.rn.satfinite.{_PAIRS[element]}.f32"
    halves = [instruction(name, Uint16, values[i + 1], values[i]) for i in (0, 2)]
    word = inline("mov.b32 $0, {$1, $2};", [Uint32], halves)[0]
    if not saturate:
        # The hardware only saturates. In both formats, the next code is the one wanted.
        for i, value in enumerate(values):
            overflows = instruction("abs.f32", Float32, value) >= _FP8_OVERFLOW[element]
            word = select(overflows, word + Uint32(1 << 8 * i), word)
    return word


def truncate(x: Value, kind: ValueType) -> Value:
    """A float as `Int32` or `Int64`, rounded towards zero and clamped to that type's range."""
    return instruction(f"cvt.rzi.s{kind.width}.f{type(x).width}", kind, x)


def join_elements(elements: Sequence[Sequence[Value]], itemsize: int) -> list[Value]:
    """The words of a vector, from the words that each of its elements was loaded as."""
    words = [word for element in elements for word in element]
    if itemsize >= 4 or len(elements) == 1:
        return words
    return pack(words, Uint16 if itemsize == 2 else cutlass.Uint8)


def split_elements(words: Sequence[Value], itemsize: int, count: int) -> list[list[Value]]:
    """The inverse of `join_elements`. Bits above a narrow element are unspecified."""
    if itemsize >= 4:
        return [list(words[i * itemsize // 4 : (i + 1) * itemsize // 4]) for i in range(count)]
    return [[words[i * itemsize // 4] >> 8 * (i * itemsize % 4)] for i in range(count)]


def shift_down(words: Sequence[Value], count: int, offset: Value, itemsize: int) -> list[Value]:
    """The `count` words that start `offset` bytes into `words`, without indexing registers.

    `offset` is a multiple of `itemsize`, and less than the bytes to spare: 4, 8 or 16.
    """
    spare = len(words) - count
    while spare > 1 and 2 * spare >= itemsize:
        spare //= 2
        moves = (offset & 4 * spare) != 0
        words = [select(moves, far, near) for near, far in zip(words, words[spare:], strict=False)]
    if itemsize >= 4:
        return list(words[:count])
    selector = 0x3210 + 0x1111 * (offset & 3)
    return [permute_bytes(words[i], words[i + 1], selector) for i in range(count)]


def permute_bytes(low: Value, high: Value, selector: Value | int) -> Value:
    """Hex digit i of `selector` says which byte of `high:low`, 0 to 7, becomes byte i."""
    return instruction("prmt.b32", Uint32, low, high, Uint32(selector))


def to_words(value: Value) -> list[Value]:
    """The bits of a 32- or 64-bit value, low word first."""
    if type(value).width == 32:
        return [value.bitcast(Uint32)]
    return inline("mov.b64 {$0, $1}, $2;", [Uint32, Uint32], [value.bitcast(Uint64)])


def from_words(words: Sequence[Value], kind: ValueType) -> Value:
    """The 32- or 64-bit value that has these bits."""
    if kind.width == 32:
        return words[0].bitcast(kind)
    return inline("mov.b64 $0, {$1, $2};", [Uint64], words)[0].bitcast(kind)
