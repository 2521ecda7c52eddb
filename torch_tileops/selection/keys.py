"""Floats as unsigned integers of the same order, so that NaN and ties need no further thought.

An element's *key* is larger the sooner it is selected. All NaNs have one key, and so have both
zeros. Its *rank* is its key followed by its inverted index, so no two of a row are equal.
"""

import functools
import math
from collections.abc import Sequence

import torch
from cutlass import Float32, Int32, Uint32, Uint64

from ..primitives.arithmetic import add
from ..primitives.convert import ELEMENT_TYPES, unpack
from ..primitives.memory import Words
from ..primitives.ptx import Value, instruction
from .params import Config

SIGN = 1 << 31
SPARE_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}
"""The low bits of a float32 that a value of this dtype leaves at zero."""
PAIRS = {torch.float16: "f16x2", torch.bfloat16: "bf16x2"}


class Order:
    """That of `topk`: NaN is above infinity, and `largest=False` turns everything round."""

    def __init__(self, config: Config) -> None:
        self.dtype, self.largest = config.dtype, config.largest
        self.spare_bits = SPARE_BITS[config.dtype]
        self.last = -math.inf if config.largest else math.nan
        """The value that every other one beats."""
        self._better = "max.NaN" if config.largest else "min"

    def key(self, value: Value) -> Value:
        bits = add(value, Float32(0)).bitcast(Int32)  # The sum has one NaN and one zero.
        key = bits.bitcast(Uint32) ^ ((bits >> 31).bitcast(Uint32) | Uint32(SIGN))
        return key if self.largest else key ^ Uint32(2**32 - 1)

    def better(self, a: Value, b: Value) -> Value:
        return instruction(f"{self._better}.f32", Float32, a, b)

    def values(self, words: Words, count: int) -> list[Value]:
        return unpack(words, ELEMENT_TYPES[self.dtype], count)

    def best(self, words: Sequence[Value], count: int) -> Value:
        """Of the elements of one load. Those of 16 bits are compared two at a time."""
        if self.dtype in PAIRS and count > 1:
            better = functools.partial(instruction, f"{self._better}.{PAIRS[self.dtype]}", Uint32)
            words, count = [functools.reduce(better, words)], 2
        return functools.reduce(self.better, self.values(list(words), count))


class Ranking:
    """Ranks with no unused bits, which a search would spend passes on."""

    def __init__(self, order: Order, index_bits: Value) -> None:
        """Without `index_bits`, equal values have equal ranks."""
        self.spare_bits, self.index_bits = order.spare_bits, Uint64(index_bits)
        self.mask = (Uint32(1) << Uint32(index_bits)) - Uint32(1)

    def rank(self, key: Value, index: Value | int) -> Value:
        inverted = (Uint32(index) & self.mask) ^ self.mask
        return (Uint64(key >> self.spare_bits) << self.index_bits) | Uint64(inverted)

    def lowest_rank(self, key: Value) -> Value:
        return self.rank(key, self.mask)

    def lowest_key(self, rank: Value) -> Value:
        """No element of at least this rank has a lower key."""
        return Uint32(rank >> self.index_bits) << self.spare_bits

    def index(self, rank: Value) -> Value:
        return Int32((Uint32(rank) & self.mask) ^ self.mask)


def lowest_value(key: Value) -> Value:
    """Where the largest come first: the values from this one on have at least this key."""
    is_negative = ((key ^ Uint32(SIGN)).bitcast(Int32) >> 31).bitcast(Uint32)
    value = (key ^ (is_negative | Uint32(SIGN))).bitcast(Float32)
    return instruction("max.f32", Float32, value, Float32(-math.inf))  # Lower keys look like NaN.
