"""Declares the elementwise ops as `torch.ops.tileops.*`, each by its expression."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..expr.evaluate import decomposition, reference
from ..expr.graph import Expression, Node, single
from ..expr.operations import COMPARISONS, DIVISIONS, FAST, GELUS
from ..runtime.geometry import Target
from ..runtime.op import Deferred, Op
from ..runtime.operands import HALVES
from ..runtime.plan import Decline, Plan
from ..runtime.registry import define
from . import ROUTES
from .gradients import Call, gradient_of, prepare_backward

PRECISE = ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid")
WIDENED_BY_AUTOCAST = ("exp", "log", "rsqrt")

planner = Deferred(__package__, "planner")
CALLS: dict[str, Callable[..., Call]] = {}
"""By overload name: maps all of an op's arguments, by position, to its expression and operands.

`evaluate(*CALLS[op.overload_name](*args))` computes the op with ordinary torch ops.
Raises ValueError for a string argument that the op does not know.
"""


def declare(
    schema: str,
    call: Callable[..., Call],
    *,
    differentiable: bool = True,
    label: str | None = None,
    **options: Any,
) -> Any:
    """Every `Scalar` is a run-time argument. `label` names the kernels, by default as the op."""
    overload_name, _, rest = schema.partition("(")
    label = label or overload_name.partition(".")[0]
    formals = [formal.split() for formal in rest.partition(")")[0].split(", ")]
    run_time = tuple([words[1].partition("=")[0] for words in formals if words[0] == "Scalar"])
    # A given reference is in terms of ATen already. The fast ops have no decomposition.
    if overload_name not in FAST:
        derived = options.get("reference") or (lambda *args: decomposition(*call(*args)))
        options["decomposition"] = derived
    if "aten" not in options:
        options.setdefault("reference", lambda *args: reference(*call(*args)))
    CALLS[overload_name] = call
    options["gradient"] = gradient_of(label, call) if differentiable else None
    options |= {"run_time": run_time, "takes_cpu_scalars": True, "part_of": label}
    return define(Op(schema, partial(_plan, label, call), ROUTES, **options))


def _plan(name: str, call: Callable[..., Call], target: Target, *args: Any) -> Plan | Decline:
    try:
        return planner.plan_expression(name, target, *call(*args))
    except ValueError as error:
        return Decline(str(error))


def _plain(op: str, inputs: int) -> Callable[..., Call]:
    expression = single(op, inputs)
    return lambda *args: Call(expression, args)


def _scaled(op: str, a: Any, b: Any, alpha: Any) -> Call:
    """A planner cannot see `alpha`. Others can, and the usual 1 spares the backward a kernel."""
    if type(alpha) is int and alpha == 1:
        return Call(single(op, 2), (a, b))
    return Call(single(f"{op}_scaled", 3), (a, b, alpha))


def _division(a: Any, b: Any, rounding_mode: str | None = None) -> Call:
    if rounding_mode not in DIVISIONS:
        raise ValueError(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    return Call(single(DIVISIONS[rounding_mode], 2), (a, b))


def _gelu(approximate: str) -> str:
    if approximate not in GELUS:
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return GELUS[approximate]


def _gated(activation: str, a: Any, b: Any) -> Call:
    return Call(Expression(2, (Node(activation, (0,)), Node("mul", (2, 1))), (3,)), (a, b))


def _arithmetic(function: Callable[..., Tensor], keyword: str | None, *args: Any) -> Tensor:
    return function(*args[:2], **{keyword: args[2]}) if keyword else function(*args)


def _widen(x: Tensor) -> tuple[Tensor]:
    return (x.float() if x.dtype in HALVES else x,)


UNARY = "(Tensor self) -> Tensor"
for name in FAST:
    declare(name + UNARY, _plain(name, 1))
for name in (*PRECISE, "silu"):
    autocast = _widen if name in WIDENED_BY_AUTOCAST else None
    declare(name + UNARY, _plain(name, 1), aten=name, autocast=autocast)
declare(
    "gelu(Tensor self, *, str approximate='none') -> Tensor",
    lambda x, approximate: Call(single(_gelu(approximate), 1), (x,)),
    aten="gelu",
)
declare("swiglu(Tensor a, Tensor b) -> Tensor", partial(_gated, "silu"))
declare(
    "geglu(Tensor a, Tensor b, *, str approximate='none') -> Tensor",
    lambda a, b, approximate: _gated(_gelu(approximate), a, b),
    reference=lambda a, b, approximate: torch.nn.functional.gelu(a, approximate=approximate) * b,
)

# Each has its `torch` function as its reference, which is what keeps a symbolic float symbolic.
for overload, operands in (
    ("Tensor", "Tensor self, Tensor other"),
    ("Scalar", "Tensor self, Scalar other"),
    ("ScalarSelf", "Scalar self, Tensor other"),  # Not in ATen, though `torch.sub(1, x)` works.
):
    alpha = ("" if overload == "Scalar" else "*, ") + "Scalar alpha=1"
    for name, rest, call, keyword in (
        (f"add.{overload}", f", {alpha}", partial(_scaled, "add"), "alpha"),
        (f"sub.{overload}", f", {alpha}", partial(_scaled, "sub"), "alpha"),
        (f"mul.{overload}", "", _plain("mul", 2), None),
        (f"div.{overload}", "", _division, None),
        (f"div.{overload}_mode", ", *, str? rounding_mode", _division, "rounding_mode"),
    ):
        declare(
            f"{name}({operands}{rest}) -> Tensor",
            call,
            aten=None if overload == "ScalarSelf" else name,
            reference=partial(_arithmetic, getattr(torch, name.partition(".")[0]), keyword),
        )

for name in COMPARISONS:
    for kind in ("Tensor", "Scalar"):
        schema = f"{name}.{kind}(Tensor self, {kind} other) -> Tensor"
        declare(schema, _plain(name, 2), differentiable=False, aten=f"{name}.{kind}")

for name in ("logical_and", "logical_or"):
    schema = f"{name}(Tensor self, Tensor other) -> Tensor"
    declare(schema, _plain(name, 2), differentiable=False, aten=name)
declare("logical_not" + UNARY, _plain("logical_not", 1), differentiable=False, aten="logical_not")

for overload, choices in (
    ("self", "Tensor self, Tensor other"),
    ("ScalarOther", "Tensor self, Scalar other"),
    ("ScalarSelf", "Scalar self, Tensor other"),
    ("Scalar", "Scalar self, Scalar other"),
):
    schema = f"where.{overload}(Tensor condition, {choices}) -> Tensor"
    declare(schema, _plain("where", 3), aten=f"where.{overload}")

prepare_backward(2)
