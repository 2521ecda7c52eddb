"""A kernel parameter that is an array, and can be indexed at run time."""

from typing import Any

from cutlass import Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

from .hardware import TABLE_WORDS
from .ptx import Value

_GIVEN_AT_RUN_TIME = -(2**31)
"""MLIR's mark for such an index."""


class Table:
    """`TABLE_WORDS` values of 64 bits. They stay in constant memory, so no copy precedes a launch.

    A kernel may read them before `follow_previous_kernel`.
    """

    def __init__(self, pointer: Any) -> None:
        self._pointer = pointer

    @classmethod
    def placeholder(cls, address: Value) -> "Table":
        """What a kernel is traced with."""
        return cls(llvm.inttoptr(llvm.PointerType.get(), address.ir_value()))

    def __getitem__(self, index: Value | int) -> Value:
        indices, word = [Int32(index).ir_value()], Int64.mlir_type
        flags = llvm.GEPNoWrapFlags.none
        at = llvm.getelementptr(
            self._pointer.type, self._pointer, indices, [_GIVEN_AT_RUN_TIME], word, flags
        )
        return Int64(llvm.load(word, at))

    def __extract_mlir_values__(self) -> list[Any]:
        return [self._pointer]

    def __new_from_mlir_values__(self, values: list[Any]) -> "Table":
        return Table(values[0])

    def __extract_mlir_attributes__(self) -> list[Any]:
        attributes = {
            "llvm.byval": ir.TypeAttr.get(ir.Type.parse(f"!llvm.array<{TABLE_WORDS} x i64>")),
            "llvm.align": ir.IntegerAttr.get(Int64.mlir_type, 8),
            "cuda.grid_constant": ir.UnitAttr.get(),
        }
        return [ir.DictAttr.get(attributes)]
