"""Inline PTX on typed values."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Float64, Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.cutlass_dsl import CuTeDSL

Value = Any
"""A run-time scalar: an instance of one of CuTeDSL's numeric types."""
ValueType = Any
"""One of those types, such as `cutlass.Float32`."""


def inline(
    text: str, results: Sequence[ValueType], operands: Sequence[Any], *, pure: bool = True
) -> list[Value]:
    """`$0`, `$1`, ... in `text` name the results and then the operands, which may be pointers.

    Code that is not `pure` is never removed, and keeps its place among the memory accesses.
    """
    values = [address_of(x) if hasattr(x, "memspace") else x for x in operands]
    # "&" keeps a result out of the operands' registers, for text with several instructions.
    constraints = [f"=&{_constraint(kind)}" for kind in results]
    constraints += [_constraint(type(value)) for value in values]
    if not pure:
        constraints.append("~{memory}")

    types = [kind.mlir_type for kind in results]
    returns = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    returned = llvm.inline_asm(
        returns,
        [value.ir_value() for value in values],
        text,
        ",".join(constraints),
        has_side_effects=not pure,
        asm_dialect=llvm.AsmDialect.AD_ATT,
    )
    if len(types) == 1:
        return [results[0](returned)]
    return [kind(llvm.extractvalue(types[i], returned, [i])) for i, kind in enumerate(results)]


def instruction(name: str, result: ValueType, *operands: Value) -> Value:
    """One instruction that computes a value, such as `instruction("abs.f32", Float32, x)`."""
    registers = ", ".join(f"${i}" for i in range(len(operands) + 1))
    return inline(f"{name} {registers};", [result], operands)[0]


def address_of(pointer: Any) -> Value:
    """64 bits for global memory, 32 for shared memory."""
    is_shared = int(pointer.memspace) == int(cutlass.AddressSpace.smem)
    kind = Int32 if is_shared else Int64
    raw: ir.Value = pointer.llvm_ptr
    return kind(llvm.ptrtoint(kind.mlir_type, raw))


def require_arch(oldest: int, feature: str) -> None:
    """Fail while tracing, with the reason, where the assembler would reject an instruction."""
    target = CuTeDSL._get_dsl().get_arch_enum()
    arch = 10 * target.major + target.minor
    if arch < oldest:
        raise ValueError(f"{feature} needs sm_{oldest} or later, but the target is sm_{arch}")


def _constraint(kind: ValueType) -> str:
    if kind in (Boolean, Float32, Float64):
        return {Boolean: "b", Float32: "f", Float64: "d"}[kind]
    return {16: "h", 32: "r", 64: "l"}[kind.width]
