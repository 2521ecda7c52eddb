"""Element types, and the way from words in memory to values in registers."""

from collections.abc import Sequence

import cutlass
import torch
from cutlass import BFloat16, Float16, Float32, Uint16, Uint32, Uint64

from .ptx import Value, ValueType, inline

ELEMENT_TYPES: dict[torch.dtype, ValueType] = {
    torch.bool: cutlass.Uint8,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
    torch.float16: Float16,
    torch.bfloat16: BFloat16,
    torch.float32: Float32,
    torch.float64: cutlass.Float64,
}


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
        halves = inline("mov.b32 {$0, $1}, $2;", [Uint16, Uint16], [word])
        return Float32(halves[position].bitcast(Float16))
    return ((word >> 8 * position) & 0xFF).bitcast(cutlass.Int32)


def to_words(value: Value) -> list[Value]:
    """The bits of a 32- or 64-bit value, low word first."""
    if type(value).width == 32:
        return [value.bitcast(Uint32)]
    return inline("mov.b64 {$0, $1}, $2;", [Uint32, Uint32], [value.bitcast(Uint64)])


def from_words(words: Sequence[Value], kind: ValueType) -> Value:
    if kind.width == 32:
        return words[0].bitcast(kind)
    return inline("mov.b64 $0, {$1, $2};", [Uint64], words)[0].bitcast(kind)
