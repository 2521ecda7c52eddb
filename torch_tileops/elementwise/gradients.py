"""The gradient of any expression: one more expression, run by one op that all share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..expr.autodiff import Backward, backward_of, differentiable_values
from ..expr.evaluate import decomposition, evaluate, reference
from ..expr.graph import Expression, parse
from ..expr.types import Kind, Rank, number_kind
from ..runtime.geometry import Target
from ..runtime.op import Deferred, Gradient, Op
from ..runtime.plan import Decline, Plan
from ..runtime.registry import OPS, define, registration_lock
from . import ROUTES

BACKWARD = "_elementwise_backward"
planner = Deferred(__package__, "planner")
SYMBOLIC = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}


class Call(NamedTuple):
    """What an op's arguments come to."""

    expression: Expression
    operands: Sequence[Any]
    """The op's leading arguments, one for each input."""


def gradient_of(name: str, call: Callable[..., Call]) -> Gradient:
    save, backward = functools.partial(_save, call), functools.partial(_backward, name)
    return Gradient(save, backward, applies=_has_real_scalars, is_pure=True)


def _has_real_scalars(*args: Any) -> bool:
    return complex not in map(type, args)


def prepare_backward(results: int) -> None:
    """Define the overloads that return up to so many gradients, ahead of any backward pass."""
    with registration_lock:
        for count in range(1, results + 1):
            if f"{BACKWARD}.n{count}" not in OPS:
                _define_backward(count)


def _define_backward(results: int) -> None:
    """`text` is the expression. In the arguments, it keeps cached graphs from going stale."""
    formals = "Tensor[] tensors, Scalar[] numbers, str op, str text"
    define(
        Op(
            f"{BACKWARD}.n{results}({formals}) -> ({', '.join(['Tensor'] * results)})",
            _plan,
            ROUTES,
            reference=lambda tensors, numbers, _, text: reference(parse(text), tensors + numbers),
            decomposition=_decompose,
            run_time=("numbers",),
            takes_cpu_scalars=True,
            part_of=lambda tensors, numbers, op, text: op,
        )
    )


def _plan(
    target: Target, tensors: list[Any], numbers: list[Any], op: str, text: str
) -> Plan | Decline:
    return planner.plan_expression(f"{op}_backward", target, parse(text), tensors + numbers)


def _decompose(tensors: list[Tensor], numbers: list[Any], op: str, text: str) -> Any:
    return decomposition(parse(text), tensors + numbers)


def operand_kind(operand: Any) -> Kind:
    if isinstance(operand, Tensor):
        return Kind(operand.dtype, Rank.DIMENSIONED if operand.dim() else Rank.ZERO_DIM)
    return number_kind(SYMBOLIC.get(type(operand), type(operand)))


def _save(call: Callable[..., Call], ctx: Any, results: tuple[Tensor, ...], *args: Any) -> None:
    """Keeps only what the gradients that are wanted read."""
    expression, operands = call(*args)
    wanted = tuple([i for i in range(len(operands)) if ctx.needs_input_grad[i]])
    ctx.problem = expression, tuple(map(operand_kind, operands)), torch.get_default_dtype(), wanted
    ctx.shapes = {i: operands[i].shape for i in wanted}
    seeds = tuple(range(len(results)))
    if len(results) > 1:
        active = differentiable_values(*ctx.problem)
        constant = [y for y, v in zip(results, expression.outputs, strict=True) if v not in active]
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
    elif expression.outputs[0] not in differentiable_values(*ctx.problem):
        ctx.mark_non_differentiable(*results)

    known = (*operands, *results)
    kept = [i for i in backward_of(*ctx.problem, seeds).reads if i < len(known)]
    ctx.tensors = [i for i in kept if isinstance(known[i], Tensor)]
    ctx.numbers = {i: known[i] for i in kept if i not in ctx.tensors}
    ctx.save_for_backward(*[known[i] for i in ctx.tensors])


def _backward(name: str, ctx: Any, *grads: Tensor | None) -> list[Tensor | None]:
    """One kernel for each shape among the outputs, which is nearly always one."""
    inputs = ctx.problem[0].inputs
    known = dict(zip(ctx.tensors, ctx.saved_tensors, strict=True)) | ctx.numbers
    known.update(enumerate(grads, inputs + len(grads)))
    remaining = [(seed, grad.shape) for seed, grad in enumerate(grads) if grad is not None]

    totals: list[Tensor | None] = [None] * inputs
    while remaining:
        shape = remaining[0][1]
        seeds = tuple([seed for seed, own in remaining if _is_same(own, shape)])
        remaining = [(seed, own) for seed, own in remaining if seed not in seeds]
        reduced = tuple([i for i, own in ctx.shapes.items() if not _is_same(own, shape)])
        backward = backward_of(*ctx.problem, seeds, reduced)
        for i, share in zip(backward.targets, run_backward(name, backward, known), strict=True):
            share = share.sum_to_size(ctx.shapes[i]) if i in reduced else share
            total = totals[i]
            totals[i] = share if total is None else total + share
    return totals


def _is_same(a: torch.Size, b: torch.Size) -> bool:
    return len(a) == len(b) and a == b


def run_backward(name: str, backward: Backward, known: dict[int, Any]) -> list[Tensor]:
    """`known` has the values that `backward` reads, by position."""
    expression, operands = backward.expression, [known[i] for i in backward.reads]
    if torch.is_grad_enabled():
        return list(evaluate(expression, operands))
    if torch.SymFloat in map(type, operands):  # As the op itself would, were they not in a list.
        results = decomposition(expression, operands)
        return list(results) if len(expression.outputs) > 1 else [results]
    values = dict(enumerate(operands))
    computed, text = _computed_part(expression)
    if computed:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        overload = OPS[f"{BACKWARD}.n{len(computed)}"].overload
        results = overload(tensors, operands[len(tensors) :], name, text)
        values.update(zip(computed, results if len(computed) > 1 else (results,), strict=True))
    return [values[output] for output in expression.outputs]


@functools.lru_cache(maxsize=4096)
def _computed_part(expression: Expression) -> tuple[tuple[int, ...], str]:
    """An op returns neither an argument nor one tensor twice."""
    outputs = tuple(dict.fromkeys([x for x in expression.outputs if x >= expression.inputs]))
    return outputs, expression._replace(outputs=outputs).text
