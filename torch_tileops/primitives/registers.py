"""Inline PTX for matrix instructions, whose operands are long lists of registers."""

from collections.abc import Sequence

from cutlass import Float32
from cutlass._mlir.dialects import llvm

from .ptx import Value


def register_list(first: int, count: int) -> str:
    """`{$first, $first + 1, ...}`."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def update_in_place(text: str, values: Sequence[Value], operands: Sequence[Value]) -> list[Value]:
    """Code that updates `Float32` registers, from `$0` on. The operands are numbered next."""
    count, kind = len(values), Float32.mlir_type
    read = ["l" if type(x).width == 64 else "r" for x in operands]
    constraints = [*["=f"] * count, *read, *map(str, range(count)), "~{memory}"]
    returned = llvm.inline_asm(
        llvm.StructType.get_literal([kind] * count),
        [value.ir_value() for value in (*operands, *values)],
        text,
        ",".join(constraints),
        has_side_effects=True,
        asm_dialect=llvm.AsmDialect.AD_ATT,
    )
    return [Float32(llvm.extractvalue(kind, returned, [i])) for i in range(count)]
