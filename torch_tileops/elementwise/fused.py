"""Declares an op for any expression."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..expr.graph import Expression
from ..runtime import store
from ..runtime.registry import OPS, registration_lock
from . import ops
from .gradients import Call, prepare_backward


@functools.lru_cache(maxsize=4096)
def declare(label: str, expression: Expression, are_tensors: tuple[bool, ...]) -> Any:
    """Its overload. No output may be an input, or the same as another."""
    name = f"_{label}_{store.fingerprint([repr((expression, are_tensors)).encode()])[:16]}"
    with registration_lock:
        if name not in OPS:
            prepare_backward(sum(are_tensors))
            results = ", ".join(["Tensor"] * len(expression.outputs))
            schema = f"{name}({formals(are_tensors)}) -> ({results})"
            ops.declare(schema, lambda *args: Call(expression, args), label=label)
    return OPS[name].overload


def formals(are_tensors: Sequence[bool]) -> str:
    return ", ".join(f"{'Tensor' if flag else 'Scalar'} x{i}" for i, flag in enumerate(are_tensors))


def numbers(are_tensors: Sequence[bool]) -> tuple[str, ...]:
    """The names that `formals` gives them."""
    return tuple([f"x{i}" for i, flag in enumerate(are_tensors) if not flag])


def run(label: str, expression: Expression, operands: Sequence[Any]) -> list[Tensor]:
    """An output that is an input is that very tensor."""
    values = dict(enumerate(operands))
    if computed := tuple(dict.fromkeys([x for x in expression.outputs if x not in values])):
        are_tensors = tuple([isinstance(x, Tensor) for x in operands])
        results = declare(label, expression._replace(outputs=computed), are_tensors)(*operands)
        values.update(zip(computed, results if len(computed) > 1 else (results,), strict=True))
    return [values[output] for output in expression.outputs]
