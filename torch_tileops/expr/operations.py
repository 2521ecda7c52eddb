"""The table of operations: for each, its types, its meaning, its instruction and its derivative.

An instruction gets the module `instructions` as `m`, so that this table needs no CuTeDSL. A
derivative gets `f`, which applies an operation by name, then the gradient, the result and the
operands. It returns a share of the gradient for each leading operand.
"""

import enum
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..runtime import compat
from .graph import Node, Term

CLAMP_SPLITS_TIES = torch.__version__ >= "2.14"
"""Then a value at a bound shares its gradient with a tensor, and gets none beside a number."""


class Rule(enum.Enum):
    """The dtype that operands are converted to, and that of the result."""

    PROMOTE = "both are the operands' common dtype"
    SIGNED = "as PROMOTE, but not for bool"
    BITWISE = "as PROMOTE, but not for floats"
    FLOAT = "as PROMOTE, with integers going to the default dtype"
    FLOAT_ONLY = "as PROMOTE, but only for floats"
    COMPARE = "the common dtype gives bool"
    LOGICAL = "both are bool"
    WHERE = "as PROMOTE, after a first operand that is bool"
    CONVERT = "both are the dtype that the node names or finds"
    KEEP = "nothing is converted, and the result has the first operand's dtype"
    INDEX = "nothing is converted, and the result is a column's number"


Derivative = Callable[..., Sequence[Term | None]]


class Operation(NamedTuple):
    rule: Rule
    reference: Callable[..., Any] | None
    """In PyTorch. One that converts also gets the dtype. None if it needs to know the rows."""
    instruction: Callable[..., Any] | None = None
    """On single values in registers. None if it moves values, or converts them."""
    derivative: Derivative | None = None


def check_floating(name: str, x: Tensor) -> None:
    if not x.dtype.is_floating_point or x.dtype.itemsize == 1:
        raise TypeError(f"tileops.{name} only supports floating-point inputs, but got {x.dtype}")


def _cast(x: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(x, Tensor):
        return x.to(dtype, copy=True)
    return torch.scalar_tensor(x, dtype=dtype, device="cpu")


def _saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    limit = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    x = x.clamp(-limit, limit)
    return (x if dtype.is_floating_point else x.nan_to_num().round()).to(dtype)


def _power(base: Any, exponent: Any) -> Any:
    """With a number as its base, `torch.pow` would not follow the exponent's layout."""
    if isinstance(exponent, Tensor) and not isinstance(base, Tensor):
        base = torch.scalar_tensor(
            base, dtype=torch.result_type(base, exponent), device=exponent.device
        )
    elif isinstance(exponent, Tensor) and base.is_cpu and base.dim() == 0:
        base = base.to(exponent.device)  # Its backward takes no CPU scalar as the base.
    return base**exponent


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _aten.silu_backward(grad, x)
    sigmoid = x.sigmoid()  # ATen's fused form has no derivative of its own.
    return grad * sigmoid * (1 + x * (1 - sigmoid))


def _gelu_backward(form: str, grad: Tensor, x: Tensor) -> Tensor:
    """On the CPU, ATen's neither broadcasts nor promotes."""
    return _aten.gelu_backward(grad, x.to(grad.dtype).expand_as(grad), approximate=form)


def _d_power(f: Any, g: Term, y: Term, base: Term, exponent: Term) -> Sequence[Term]:
    if exponent.node.op == "constant":
        n = exponent.node.number
        return (g * (n * base ** (n - 1)) if n else _zeros(f, g),)
    base, exponent = (
        x.to(torch.float64) if x.is_number else f("cast_like", x, y) for x in (base, exponent)
    )
    to_base = f("where", f("eq", exponent, 0), 0, g * exponent * base ** (exponent - 1))
    is_flat = f("eq", base, 0) & (exponent >= 0)
    return to_base, g * f("where", is_flat, 0, y * f("log", base))


def _d_extremum(beats: str, f: Any, g: Term, y: Term, a: Term, b: Term) -> Sequence[Term]:
    share = f("where", f("eq", a, b), g * 0.5, g)
    return f("where", f(beats, b, a), 0, share), f("where", f(beats, a, b), 0, share)


def _d_clamp(beats: str, f: Any, g: Term, y: Term, x: Term, bound: Term) -> Sequence[Term]:
    passes = f(beats if CLAMP_SPLITS_TIES else {"gt": "ge", "lt": "le"}[beats], x, bound)
    return f("where", passes, g, 0), f("where", f(beats, bound, x), g, 0)


def _d_row_extremum(f: Any, g: Term, y: Term, x: Term) -> Sequence[Term]:
    hits = f("eq", x, y).to(torch.float32)
    return (g / f("sum", hits) * hits,)


def _d_xlogy(f: Any, g: Term, y: Term, a: Term, b: Term) -> Sequence[Term]:
    return f("where", f("eq", a, 0) & (b <= 0), 0, f("xlogy", g, b)), g * a / b


def _zeros(f: Any, grad: Term) -> Term:
    """Whatever the gradient holds, infinities included."""
    return f("where", grad < grad, grad, 0)


def _flat(f: Any, g: Term, y: Term, *args: Term) -> Sequence[Term]:
    return (_zeros(f, g),) * len(args)


def _passes(f: Any, g: Term, y: Term, *args: Term) -> Sequence[Term]:
    return (g,)


def _unary(slope: Callable[..., Term]) -> Derivative:
    return lambda *args: (slope(*args),)


_FUNCTIONS: dict[str, Callable[..., Term]] = {
    "exp": lambda f, g, y, x: g * y,
    "exp2": lambda f, g, y, x: g * y * math.log(2),
    "expm1": lambda f, g, y, x: g * (y + 1),
    "log": lambda f, g, y, x: g / x,
    "log2": lambda f, g, y, x: g / (x * math.log(2)),
    "log10": lambda f, g, y, x: g / (x * math.log(10)),
    "log1p": lambda f, g, y, x: g / (x + 1),
    "sqrt": lambda f, g, y, x: g / (2 * y),
    "rsqrt": lambda f, g, y, x: -0.5 * g * y**3,
    "sin": lambda f, g, y, x: g * f("cos", x),
    "cos": lambda f, g, y, x: g * -f("sin", x),
    "tan": lambda f, g, y, x: g * (1 + y * y),
    "tanh": lambda f, g, y, x: f("tanh_backward", g, y),
    "erf": lambda f, g, y, x: 2 / math.sqrt(math.pi) * f("exp", -(x * x)) * g,
}
"""Those of CUDA's math library, each with its derivative."""
_FAST: dict[str, Callable[..., Term]] = {
    "exp": _FUNCTIONS["exp"],
    "exp10": lambda f, g, y, x: g * (y * math.log(10)),
    **{name: _FUNCTIONS[name] for name in ("log", "log2", "log10")},
    "sin": lambda f, g, y, x: g * f("fast_cos", x),
    "cos": lambda f, g, y, x: g * -f("fast_sin", x),
    "tan": _FUNCTIONS["tan"],
}
FAST = tuple(f"fast_{name}" for name in _FAST)
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "roundeven"}
DIVISIONS = {None: "div", "floor": "div_floor", "trunc": "div_trunc"}
GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
REDUCERS = ("sum", "amax", "amin", "argmax", "argmin", "sum_exp", "centre", "squares", "expected")
"""They turn a row into one value."""
DISCONTINUOUS = ("div_floor", "div_trunc", "remainder", *ROUNDINGS)
"""Like comparisons, they must see the rounded value of a 16-bit operand."""


def _library(name: str) -> Callable[..., Any]:
    return lambda m, *operands: m.precise(name, *operands)


def _own(name: str) -> Callable[..., Any]:
    return lambda m, *operands: getattr(m, name)(*operands)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda m, *operands: function(*operands)


def _fast(name: str) -> Operation:
    """Outside a kernel, the precise function stands in."""
    precise = partial(_power, 10.0) if name == "exp10" else getattr(torch, name)

    def reference(x: Tensor) -> Tensor:
        check_floating(f"fast_{name}", x)
        with compat.without_autocast():
            return precise(x)

    return Operation(Rule.FLOAT_ONLY, reference, lambda m, x: m.fast(name, x), _unary(_FAST[name]))


_aten = torch.ops.aten
_Op = Operation
OPERATIONS: dict[str, Operation] = {
    **{
        name: _Op(Rule.FLOAT, getattr(torch, name), _library(name), _unary(slope))
        for name, slope in _FUNCTIONS.items()
    },
    **{f"fast_{name}": _fast(name) for name in _FAST},
    **{
        name: _Op(Rule.FLOAT_ONLY, getattr(torch, name), _library(function), _flat)
        for name, function in ROUNDINGS.items()
    },
    **{
        name: _Op(Rule.COMPARE, getattr(operator, name), _plain(getattr(operator, name)))
        for name in COMPARISONS[:-1]
    },
    "ne": _Op(Rule.COMPARE, operator.ne, lambda m, a, b: ~(a == b)),
    # Arithmetic.
    "add": _Op(Rule.PROMOTE, operator.add, _own("add"), lambda f, g, y, a, b: (g, g)),
    "sub": _Op(Rule.SIGNED, operator.sub, _own("subtract"), lambda f, g, y, a, b: (g, -g)),
    "mul": _Op(Rule.PROMOTE, operator.mul, _own("multiply"), lambda f, g, y, a, b: (g * b, g * a)),
    "div": _Op(
        Rule.FLOAT,
        operator.truediv,
        _plain(operator.truediv),
        lambda f, g, y, a, b: (g / b, -g * (y / b)),
    ),
    "fma": _Op(
        Rule.PROMOTE,
        lambda a, b, c: a * b + c,
        _own("fma"),
        lambda f, g, y, a, b, c: (g * b, g * a, g),
    ),
    "add_scaled": _Op(
        Rule.PROMOTE,
        lambda a, b, alpha: torch.add(a, b, alpha=alpha),
        lambda m, a, b, alpha: m.fma(alpha, b, a),
        lambda f, g, y, a, b, alpha: (g, g * alpha),
    ),
    "sub_scaled": _Op(
        Rule.SIGNED,
        lambda a, b, alpha: torch.sub(a, b, alpha=alpha),
        lambda m, a, b, alpha: m.fma(-alpha, b, a),
        lambda f, g, y, a, b, alpha: (g, -g * alpha),
    ),
    "div_floor": _Op(Rule.SIGNED, operator.floordiv, _own("floor_divide"), _flat),
    "div_trunc": _Op(
        Rule.SIGNED, partial(torch.div, rounding_mode="trunc"), _own("truncated_divide"), _flat
    ),
    "remainder": _Op(
        Rule.SIGNED,
        operator.mod,
        _own("remainder"),
        lambda f, g, y, a, b: (g, -g * f("div_floor", a, b)),
    ),
    "pow": _Op(Rule.SIGNED, _power, _library("powf"), _d_power),
    "neg": _Op(Rule.SIGNED, operator.neg, _plain(operator.neg), lambda f, g, y, x: (-g,)),
    "abs": _Op(
        Rule.SIGNED,
        operator.abs,
        _own("absolute"),
        lambda f, g, y, x: (f("where", x > 0, g, f("where", x < 0, -g, 0)),),
    ),
    "sign": _Op(Rule.SIGNED, torch.sign, _own("sign"), _flat),
    "xlogy": _Op(Rule.FLOAT, torch.xlogy, _own("xlogy"), _d_xlogy),
    "logaddexp": _Op(
        Rule.FLOAT_ONLY,
        torch.logaddexp,
        _own("logaddexp"),
        lambda f, g, y, a, b: (g / (1 + f("exp", b - a)), g / (1 + f("exp", a - b))),
    ),
    # Choices.
    "where": _Op(
        Rule.WHERE,
        torch.where,
        lambda m, condition, a, b: m.select(condition != 0, a, b),
        lambda f, g, y, c, a, b: (None, f("where", c, g, 0), f("where", c, 0, g)),
    ),
    "maximum": _Op(Rule.PROMOTE, torch.maximum, _own("maximum"), partial(_d_extremum, "gt")),
    "minimum": _Op(Rule.PROMOTE, torch.minimum, _own("minimum"), partial(_d_extremum, "lt")),
    "clamp_min": _Op(Rule.PROMOTE, torch.clamp_min, _own("maximum"), partial(_d_clamp, "gt")),
    "clamp_max": _Op(Rule.PROMOTE, torch.clamp_max, _own("minimum"), partial(_d_clamp, "lt")),
    # Bits and truth values.
    "bitwise_and": _Op(Rule.BITWISE, operator.and_, _plain(operator.and_)),
    "bitwise_or": _Op(Rule.BITWISE, operator.or_, _plain(operator.or_)),
    "bitwise_xor": _Op(Rule.BITWISE, operator.xor, _plain(operator.xor)),
    "bitwise_not": _Op(Rule.BITWISE, operator.invert, lambda m, x: x ^ -1),
    "logical_and": _Op(Rule.LOGICAL, torch.logical_and, _plain(operator.and_)),
    "logical_or": _Op(Rule.LOGICAL, torch.logical_or, _plain(operator.or_)),
    "logical_not": _Op(Rule.LOGICAL, torch.logical_not, lambda m, x: x == 0),
    # Activations.
    "sigmoid": _Op(
        Rule.FLOAT,
        torch.sigmoid,
        _own("sigmoid"),
        lambda f, g, y, x: (f("sigmoid_backward", g, y),),
    ),
    "softplus": _Op(
        Rule.FLOAT_ONLY,
        lambda x: -F.logsigmoid(-x),
        _own("softplus"),
        lambda f, g, y, x: (g * f("sigmoid", x),),
    ),
    **{
        name: _Op(
            Rule.FLOAT_ONLY,
            reference,
            _own(name),
            lambda f, g, y, x, name=name: (f(f"{name}_backward", g, x),),
        )
        for name, reference in (
            ("silu", F.silu),
            ("gelu", F.gelu),
            ("gelu_tanh", partial(F.gelu, approximate="tanh")),
        )
    },
    **{
        name: _Op(Rule.FLOAT_ONLY, reference, _own(name))
        for name, reference in (
            ("tanh_backward", lambda *args: _aten.tanh_backward(*args)),
            ("sigmoid_backward", lambda *args: _aten.sigmoid_backward(*args)),
            ("silu_backward", _silu_backward),
            ("gelu_backward", partial(_gelu_backward, "none")),
            ("gelu_tanh_backward", partial(_gelu_backward, "tanh")),
        )
    },
    # Conversions. `widen` and `narrow` change the dtype of a value that kernels keep in float32.
    "cast": _Op(Rule.CONVERT, _cast, None, _passes),
    "cast_like": _Op(Rule.CONVERT, lambda x, other: _cast(x, other.dtype), None, _passes),
    "widen": _Op(Rule.CONVERT, lambda x: _cast(x, torch.float32), None, _passes),
    "narrow": _Op(Rule.CONVERT, _cast, None, _passes),
    "saturate": _Op(Rule.CONVERT, _saturate),
    # The first operand again: in the second's shape, with no gradient, with other dimensions,
    # repeated along the row, or with the gradient that `STATED` gives to the second operand.
    "fill": _Op(Rule.KEEP, lambda value, like: torch.ones_like(like, dtype=value.dtype) * value),
    "detach": _Op(Rule.KEEP, Tensor.detach),
    "view": _Op(Rule.KEEP, lambda x: x, None, _passes),
    "spread": _Op(Rule.KEEP, None, None, _passes),
    "derived": _Op(Rule.KEEP, lambda value, *sources: value),
    # Along a row. `sum_exp` is that of `x - amax(x)`, and `squares` that of `x - centre(x)`.
    "sum": _Op(Rule.KEEP, None, None, _passes),
    "amax": _Op(Rule.KEEP, None, None, _d_row_extremum),
    "amin": _Op(Rule.KEEP, None, None, _d_row_extremum),
    "argmax": _Op(Rule.INDEX, None),
    "argmin": _Op(Rule.INDEX, None),
    "sum_exp": _Op(Rule.KEEP, None),
    # The sum of `exp(x - amax(x))` times the other operands, less their maxima and with signs.
    "expected": _Op(Rule.KEEP, None),
    "centre": _Op(Rule.KEEP, None),
    "squares": _Op(Rule.KEEP, None, None, lambda f, g, y, x: (2 * g * (x - f("centre", x)),)),
    "column": _Op(Rule.INDEX, None),
    "gather": _Op(Rule.KEEP, None, None, lambda f, g, y, x, at, bound: (_one_hot(f, g, at),)),
    # The sum over the rows.
    "total": _Op(Rule.KEEP, None, None, _passes),
    # In a group norm: its mark, and the sum over the pixels and all but the axes in the detail.
    "in_groups": _Op(Rule.KEEP, lambda x: x, None, _passes),
    "sum_to": _Op(Rule.KEEP, None),
    # Shorter forms of `exp`, `tanh`, `div` and `mul`, for where they do no harm.
    "short_tanh": _Op(Rule.FLOAT_ONLY, torch.tanh, _own("short_tanh")),
    "short_exp": _Op(Rule.FLOAT_ONLY, torch.exp, _own("short_exp")),
    "quotient": _Op(Rule.FLOAT_ONLY, lambda x, divisor, inverse: x / divisor, _own("quotient")),
    "finite_quotient": _Op(
        Rule.FLOAT_ONLY,
        lambda x, divisor, inverse: x / torch.where(inverse == 0, math.inf, divisor),
        _own("finite_quotient"),
    ),
    "summand": _Op(Rule.FLOAT_ONLY, operator.mul, _plain(operator.mul)),
}


def carriers(node: Node) -> tuple[int, ...]:
    """The operands through which a gradient can flow."""
    if node.op in ("fill", "detach", "saturate"):
        return ()
    return {"cast_like": node.args[:1], "derived": node.args[1:2]}.get(node.op, node.args)


def _one_hot(f: Any, value: Term, at: Term) -> Term:
    """A row of zeros but for one column."""
    return f("where", f("eq", f("column"), at.to(torch.int32)), value, 0)


def _d_standardised(f: Any, g: Term, y: Term, x: Term, rstd: Term, share: Term) -> Sequence[Term]:
    slope = f("sum", g * y) * share
    return (f("fma", y, -slope, g - f("sum", g) * share) * rstd,)


STATED: dict[str, Derivative] = {
    "softmax": lambda f, g, y, x: ((g - f("sum", g * y)) * y,),
    "log_softmax": lambda f, g, y, x: (f("fma", f("exp", y), -f("sum", g), g),),
    "logsumexp": lambda f, g, y, x: (g * f("exp", x - y),),
    "centre": lambda f, g, y, x, share: (g * share,),
    "standardised": _d_standardised,
}
"""Derivatives that are shorter, or safer near infinity, than those of the steps would be."""


def fast_formulas(
    approximate: Callable[..., Any], scale: Callable[[Any, float], Any]
) -> dict[str, Callable[[Any], Any]]:
    """Each fast operation on f32, from `approximate("ex2", x)` and a product with a constant."""
    return {
        "fast_exp": lambda x: approximate("ex2", scale(x, math.log2(math.e))),
        "fast_exp10": lambda x: approximate("ex2", scale(x, math.log2(10))),
        "fast_log": lambda x: scale(approximate("lg2", x), math.log(2)),
        "fast_log2": partial(approximate, "lg2"),
        "fast_log10": lambda x: scale(approximate("lg2", x), math.log10(2)),
        "fast_sin": partial(approximate, "sin"),
        "fast_cos": partial(approximate, "cos"),
        "fast_tan": lambda x: approximate("div", approximate("sin", x), approximate("cos", x)),
    }
