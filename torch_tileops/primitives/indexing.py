"""From a position's number to its offset in each of several tensors, an axis at a time."""

from collections.abc import Sequence

from cutlass import Uint32, Uint64

from .ptx import Value


def divide_by_multiplier(
    number: Value, size: Value, multiplier: Value, shift: Value
) -> tuple[Value, Value]:
    """Quotient and remainder of a `Uint32`, where `number * multiplier >> shift` is the first."""
    quotient = Uint32(Uint64(number) * Uint64(multiplier) >> Uint64(shift))
    return quotient, number - quotient * size


def advanced(offsets: Sequence[Value], index: Value, strides: Sequence[Value]) -> list[Value]:
    """Each offset, after `index` steps of its own stride."""
    return [at + type(at)(index) * stride for at, stride in zip(offsets, strides, strict=True)]
