"""Turns our elementwise ops into Inductor's own, so that they fuse with their neighbours.

All but the fast ones decompose into ATen's ops. Those become approximate instructions in its IR.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..expr.operations import FAST, fast_formulas
from ..runtime import compat
from ..runtime.op import Op
from ..runtime.registry import OPS

decomposition, lowering = map(compat.inductor, ("decomposition", "lowering"))
ops = compat.inductor("virtualized").ops


def register_new_ops() -> None:
    """Fused functions and their gradients become ops as they are first called."""
    for op in list(OPS.values()):
        rule = partial(_precise_where_needed, op) if op.name in FAST else op.decomposition
        if rule and op.overload not in decomposition.decompositions:
            decomposition.decompositions[op.overload] = op.by_position(rule)
            decomposition.fast_random_decomps.cache_clear()  # It holds a copy of the table.
            # A graph that is being traced keeps its older copy, and then calls the op as it is.
            if op.overload not in lowering.lowerings:
                strides = lowering.constrain_to_fake_tensors
                lowering.make_fallback(op.overload, strides, warn=False, override_decomp=True)


def _precise_where_needed(op: Op, x: torch.Tensor) -> Any:
    return NotImplemented if x.is_cuda and x.dtype != torch.float64 else op.eager(x)


def _approximate(name: str, *operands: Any) -> Any:
    registers = ", ".join(f"${i}" for i in range(len(operands) + 1))
    return ops.inline_asm_elementwise(*operands, asm=f"{name}.approx.f32 {registers};")


def _scale(x: Any, factor: float) -> Any:
    return ops.mul(x, ops.constant(factor, torch.float32))


def _lower_fast(formula: Callable[[Any], Any], x: Any) -> Any:
    def compute(value: Any) -> Any:
        return ops.to_dtype(formula(ops.to_dtype(value, torch.float32)), x.get_dtype())

    return lowering.make_pointwise(compute)(x)


for name, formula in fast_formulas(_approximate, _scale).items():
    lowering.register_lowering(OPS[name].overload, type_promotion_kind=None)(
        partial(_lower_fast, formula)
    )
