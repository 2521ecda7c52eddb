"""Global-memory loads that are one instruction of exactly the width asked for.

Data travels as a list of 32-bit words. A value of 8 or 16 bits is the low end of one word.
"""

from typing import Any

from cutlass import Boolean, Uint32

from .ptx import Value, inline

Words = list[Value]


def load_global(pointer: Any, bits: int, predicate: Value | None = None) -> Words:
    """Load from an address that is aligned to `bits`. A false `predicate` gives zeros."""
    count = max(bits // 32, 1)
    registers = ", ".join(f"${i}" for i in range(count))
    shape = f"v{count}.b32 {{{registers}}}" if count > 1 else f"b{bits} {registers}"
    text = f"ld.global.{shape}, [${count}];"
    if predicate is None:
        return inline(text, [Uint32] * count, [pointer], pure=False)
    zeros = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
    guarded = f"{zeros}@${count + 1} {text}"
    return inline(guarded, [Uint32] * count, [pointer, Boolean(predicate)], pure=False)
