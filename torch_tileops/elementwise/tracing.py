"""Builds an expression by running a Python function on symbols."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from ..runtime.operands import unwrapped
from .expression import Expression, Node, Number, restricted
from .operations import COMPARISONS, FAST, FUSED_ONLY, PRECISE, data_args


class Builder:
    """An expression under construction. Equal nodes are made once."""

    def __init__(self, are_numbers: Sequence[bool]) -> None:
        self.are_numbers = list(are_numbers)
        """For each value, whether it is a Python number and not a tensor."""
        self.inputs = [Symbol(self, value) for value in range(len(are_numbers))]
        self.refuses_no_grad = False
        """Set while a user's function runs, since every node is differentiated."""
        self._values: dict[Node, int] = {}

    def apply(self, op: str, *operands: Any, detail: str = "") -> "Symbol":
        if self.refuses_no_grad and not torch.is_grad_enabled():
            refuse(f"{op} under no_grad")
        node = Node(op, tuple([self.value_of(operand, op) for operand in operands]), detail)
        if node not in self._values:
            self._values[node] = len(self.are_numbers)
            is_cast = op in ("cast", "cast_like")
            self.are_numbers.append(
                not is_cast and all(self.are_numbers[arg] for arg in data_args(node))
            )
        return Symbol(self, self._values[node])

    def value_of(self, operand: Any, op: str) -> int:
        if isinstance(operand, Symbol) and operand._builder is self:
            return operand._value
        operand = unwrapped(operand)
        for kind in (bool, int, float):
            if isinstance(operand, kind):
                return self.apply("constant", detail=repr(kind(operand)))._value
        if isinstance(operand, torch.Tensor | Symbol):
            refuse(f"{op} of a tensor from outside the function: pass it as an argument")
        refuse(f"{op} of a {type(operand).__name__}")

    def is_number(self, symbol: "Symbol") -> bool:
        return self.are_numbers[symbol._value]

    def constant_of(self, symbol: "Symbol") -> Number | None:
        position = symbol._value - len(self.inputs)
        node = list(self._values)[position] if position >= 0 else None
        return node.number if node and node.op == "constant" else None

    def finish(self, outputs: Sequence["Symbol"]) -> Expression:
        whole = Expression(len(self.inputs), tuple(self._values), ())
        return restricted(whole, [output._value for output in outputs])


def refuse(what: str) -> NoReturn:
    raise TypeError(f"tileops.pointwise cannot fuse {what}")


class DtypeOf:
    """`x.dtype` while tracing. It is good for casts alone, since one trace serves every dtype."""

    def __init__(self, symbol: "Symbol") -> None:
        self.symbol = symbol

    def __eq__(self, other: object) -> NoReturn:
        refuse("a comparison of dtypes")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(f"dtype.{name}")


def _operator(op: str) -> Callable[..., "Symbol"]:
    return lambda self, *other: self._builder.apply(op, self, *other)


def _operators(op: str) -> tuple[Callable[..., "Symbol"], ...]:
    """The plain, the reflected and the augmented form."""

    def update(self: "Symbol", other: Any) -> "Symbol":
        builder = self._builder
        result = _infix(builder, op, self, other)
        if builder.is_number(self):
            return result
        if self._value < len(builder.inputs):
            refuse(f"an in-place {op} on an argument")
        if self._may_be_alias:
            refuse(f"an in-place {op} on either side of a cast, which may or may not have copied")
        self._value = builder.apply("cast_like", result, self)._value
        return self

    def plain(self: "Symbol", other: Any) -> "Symbol":
        return _infix(self._builder, op, self, other)

    return plain, lambda self, other: _infix(self._builder, op, other, self), update


def _infix(builder: Builder, op: str, a: Any, b: Any) -> "Symbol":
    """Eager computes `number / tensor` as `tensor.reciprocal() * number`."""
    if op == "div" and isinstance(b, Symbol) and not builder.is_number(b):
        if builder.are_numbers[builder.value_of(a, op)]:
            return builder.apply("mul", builder.apply("div", 1, b), a)
    return builder.apply(op, a, b)


def _refusal(what: str) -> Callable[..., Any]:
    return lambda *_: refuse(what)


class Symbol:
    """Stands for a tensor or a number. Its own attributes are private, as a tensor has none."""

    def __init__(self, builder: Builder, value: int) -> None:
        self._builder, self._value, self._may_be_alias = builder, value, False

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __truediv__, __rtruediv__, __itruediv__ = _operators("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("div_floor")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __neg__, __abs__, __invert__ = map(_operator, ("neg", "abs", "bitwise_not"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_operator, ("eq", "ne"))  # type: ignore[assignment]

    __bool__ = _refusal("a branch on an argument's value (bool): use where")
    __float__ = __int__ = __index__ = _refusal("a conversion to a Python number (float, int)")
    __getitem__ = __setitem__ = _refusal("indexing (getitem, setitem)")
    __len__ = __iter__ = _refusal("iteration (len, iter)")
    __matmul__ = __rmatmul__ = _refusal("matmul (@)")

    def __pos__(self) -> "Symbol":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "dtype":
            return DtypeOf(self)
        if name == "where":
            return lambda condition, other: self._builder.apply("where", condition, self, other)
        if name in CAST_METHODS:
            return lambda: _to(self._builder, self, CAST_METHODS[name])
        if name not in FUNCTIONS:
            refuse(name)
        return lambda *args, **kwargs: _call(self._builder, name, (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Catches `torch.*`, `torch.nn.functional.*` and `torch.ops.tileops.*` alike."""
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        module = getattr(func, "__module__", None) or "torch"
        is_foreign = module.startswith("torch._ops.") and module != "torch._ops.tileops"
        if name not in FUNCTIONS or is_foreign:
            refuse(name)
        symbol = next((x for x in (*args, *kwargs.values()) if isinstance(x, Symbol)), None)
        if symbol is None:
            refuse(f"{name} of a list")
        return _call(symbol._builder, name, args, kwargs)


def _call(builder: Builder, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Symbol:
    if kwargs.pop("out", None) is not None or kwargs.pop("inplace", False):
        refuse(f"{name} with out= or inplace=")
    try:
        result = FUNCTIONS[name](builder, *args, **kwargs)
    except TypeError as error:
        if str(error).startswith("tileops."):
            raise
        raise TypeError(f"tileops.pointwise cannot fuse {name} with these arguments") from error
    if builder.is_number(result):
        refuse(f"{name} of numbers alone: it takes a tensor")
    return result


def _unary(op: str) -> Callable[..., Symbol]:
    return lambda builder, input: builder.apply(op, input)


def _binary(op: str) -> Callable[..., Symbol]:
    return lambda builder, input, other: builder.apply(op, input, other)


def _scaled(op: str) -> Callable[..., Symbol]:
    def call(builder: Builder, input: Any, other: Any, *, alpha: Any = 1) -> Symbol:
        if type(alpha) is int and alpha == 1:
            return builder.apply(op, input, other)
        if isinstance(alpha, Symbol) and not builder.is_number(alpha):
            refuse(f"{op} with a tensor as alpha")
        return builder.apply(f"{op}_scaled", input, other, alpha)

    return call


def _div(builder: Builder, input: Any, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode not in DIVISIONS:
        refuse(f"div with rounding_mode={rounding_mode!r}")
    return builder.apply(DIVISIONS[rounding_mode], input, other)


def _gelu(builder: Builder, input: Any, approximate: str = "none") -> Symbol:
    if approximate not in GELU_FORMS:
        refuse(f"gelu with approximate={approximate!r}")
    return builder.apply("gelu", input, detail=approximate)


def _cast(builder: Builder, input: Any, dtype: Any) -> Symbol:
    if isinstance(dtype, DtypeOf | Symbol):
        return builder.apply("cast_like", input, dtype if type(dtype) is Symbol else dtype.symbol)
    if not isinstance(dtype, torch.dtype):
        refuse(f"to({dtype!r}): it takes a dtype")
    return builder.apply("cast", input, detail=str(dtype))


def _to(builder: Builder, input: Symbol, dtype: Any) -> Symbol:
    """In eager this returns `input` itself if that has the dtype, which a trace cannot know."""
    result = _cast(builder, input, dtype)
    input._may_be_alias = result._may_be_alias = True
    return result


DIVISIONS = {None: "div", "floor": "div_floor", "trunc": "div_trunc"}
GELU_FORMS = ("none", "tanh")
CAST_METHODS = {
    name: getattr(torch, name)
    for name in ("bool", "int", "long", "half", "bfloat16", "float", "double")
}
_UNARY = (*FAST, *PRECISE, *FUSED_ONLY, "silu", "neg", "abs", "logical_not", "bitwise_not")
_BINARY = (*COMPARISONS, "mul", "remainder", "logical_and", "logical_or")
FUNCTIONS: dict[str, Callable[..., Symbol]] = {
    **{name: _unary(name) for name in _UNARY},
    **{name: _binary(name) for name in (*_BINARY, "bitwise_and", "bitwise_or", "bitwise_xor")},
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "div": _div,
    "floor_divide": _binary("div_floor"),
    "pow": lambda builder, input, exponent: builder.apply("pow", input, exponent),
    "square": lambda builder, input: input**2,
    "reciprocal": lambda builder, input: builder.apply("div", 1, input),
    "relu": lambda builder, input: builder.apply("where", input <= 0, 0, input),
    "gelu": _gelu,
    "swiglu": lambda builder, a, b: builder.apply("silu", a) * b,
    "geglu": lambda builder, a, b, approximate="none": _gelu(builder, a, approximate) * b,
    "where": lambda builder, condition, input, other: builder.apply(
        "where", condition, input, other
    ),
    "cast": _cast,
    "to": _to,
    "type_as": lambda builder, input, other: _to(builder, input, other),
}
"""By the name of a function or a method. Each takes the builder and that function's arguments."""
