"""Evaluates a formula in registers, on a few neighbouring elements at a time.

16-bit floats are held as f32. They are rounded where they leave their dtype: when they are
stored, compared, cast or promoted. Narrow integers and bool are held as i32.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from cutlass import Float32, Float64, Int32, Int64

from ..primitives.arithmetic import nearest_integer
from ..primitives.convert import ELEMENT_TYPES, pack, truncate, unpack
from ..primitives.memory import Words
from ..primitives.ptx import Value, ValueType
from ..runtime.operands import HALVES
from . import instructions
from .graph import Node
from .operations import DISCONTINUOUS, OPERATIONS, Rule
from .types import NUMBER_DTYPES, Formula, Type


class Elements:
    """One value of the expression: an element for each of the neighbours, or one for them all."""

    def __init__(
        self, formula: Formula, kind: Type, raw: list[Value], *, is_rounded: bool = False
    ) -> None:
        self.formula, self.dtype, self.on_host, self.raw = formula, kind.dtype, kind.on_host, raw
        self.is_rounded = is_rounded or self.dtype.itemsize >= 4 or self.dtype == torch.bool
        self.may_stay_wide = self.dtype in HALVES
        self.saturates = formula.saturates and self.dtype == torch.float8_e4m3fn
        self.constant: float | None = None

    @classmethod
    def of(cls, formula: Formula, value: int, given: Sequence[Value]) -> "Elements":
        kind = formula.types[value]
        return cls(formula, kind, [register(kind.dtype)(x) for x in given], is_rounded=True)

    @classmethod
    def loaded(cls, formula: Formula, value: int, words: Words, count: int) -> "Elements":
        dtype = formula.types[value].dtype
        elements = unpack(words, ELEMENT_TYPES[dtype], count)
        return cls.of(
            formula, value, [x != 0 for x in elements] if dtype == torch.bool else elements
        )

    def repeated(self, count: int) -> list[Value]:
        return self.raw * (count // len(self.raw))

    def words(self, count: int) -> Words:
        return pack(self.repeated(count), ELEMENT_TYPES[self.dtype], saturate=self.saturates)

    @functools.cached_property
    def rounded(self) -> list[Value]:
        if self.is_rounded:
            return self.raw
        return unpack(self.words(len(self.raw)), ELEMENT_TYPES[self.dtype], len(self.raw))

    def cast(self, kind: Type) -> "Elements":
        if kind.dtype == self.dtype:
            result = Elements(self.formula, kind, self.raw, is_rounded=self.is_rounded)
        else:
            result = Elements(self.formula, kind, [_convert(x, kind.dtype) for x in self.rounded])
        result.may_stay_wide = False
        return result

    def operand(self, dtype: torch.dtype, exact: bool) -> list[Value]:
        if dtype == self.dtype:
            return self.raw if self.may_stay_wide and not exact else self.rounded
        converted = self.cast(Type(dtype, dtype, self.on_host))
        return (
            converted.raw if self.on_host and dtype in HALVES and not exact else converted.rounded
        )


def register(dtype: torch.dtype) -> ValueType:
    if dtype.is_floating_point:
        return Float64 if dtype.itemsize == 8 else Float32
    return Int64 if dtype.itemsize == 8 else Int32


def _convert(x: Value, dtype: torch.dtype) -> Value:
    """C++'s conversion, short of the last narrowing. As in PyTorch, uint8 goes by way of int64."""
    if dtype == torch.bool:
        return Int32(~(x == 0))
    if isinstance(x, Float32 | Float64) and not dtype.is_floating_point:
        x = truncate(x, Int64 if dtype in (torch.int64, torch.uint8) else Int32)
    return register(dtype)(x)


def apply(
    formula: Formula, value: int, args: Sequence[Elements], is_brief: bool = False
) -> Elements:
    """The value of a node that works element by element.

    If `is_brief`, a 16-bit result may take a shorter formula than eager's.
    """
    node, kind = formula.expression.node(value), formula.types[value]
    if node.op == "constant":
        result = Elements(formula, kind, [register(NUMBER_DTYPES[type(node.number)])(node.number)])
        result.constant = node.number
        return result
    rule = OPERATIONS[node.op].rule
    if rule is Rule.KEEP:
        return args[0]
    if rule is Rule.CONVERT:
        return _converted(node, kind, args[0])

    dtypes = [kind.operand_dtype] * len(args)
    if rule is Rule.WHERE:
        dtypes[0] = torch.bool
    exact = rule is Rule.COMPARE or (node.op in DISCONTINUOUS and not args[-1].on_host)
    columns = [arg.operand(dtype, exact) for arg, dtype in zip(args, dtypes, strict=True)]
    if node.op == "div" and args[0].on_host:  # Eager rounds a scalar dividend, but no divisor.
        columns[0] = args[0].operand(kind.operand_dtype, True)
    function = _instruction(node, kind.operand_dtype, args[-1].constant)
    if is_brief and kind.dtype in HALVES:
        function = instructions.BRIEF.get(node.op, function)
    is_float = kind.operand_dtype.is_floating_point
    if node.op in ("div", "div_trunc") and is_float and args[1].on_host and not kind.on_host:
        # Eager multiplies by the reciprocal of a scalar, which for "div" it takes in f64.
        (divisor,) = args[1].operand(torch.float64, True) if node.op == "div" else columns[1]
        columns[1] = [register(kind.operand_dtype)(1 / divisor)]
        function = instructions.multiply if node.op == "div" else _truncated_product
    if node.op == "tanh_backward" and kind.dtype in HALVES and args[1].is_rounded:
        # From a saved result, eager rounds the square, and the difference from 1 magnifies that.
        columns[1] = Elements(formula, kind, [y * y for y in columns[1]]).rounded
        function = instructions.tanh_backward_from_square

    count = max(map(len, columns))
    results = [function(*[column[i % len(column)] for column in columns]) for i in range(count)]
    if kind.dtype == torch.bool:
        results = [Int32(Int32(x) != 0) for x in results]
    return Elements(formula, kind, results)


def _converted(node: Node, kind: Type, x: Elements) -> Elements:
    if node.op == "narrow" or (node.op == "widen" and x.may_stay_wide):
        return Elements(x.formula, kind, x.raw)
    if node.op != "saturate":
        return x.cast(kind)
    raw = x.raw if kind.dtype.is_floating_point else [nearest_integer(each) for each in x.raw]
    result = Elements(x.formula, kind, raw)
    result.saturates = True
    return result


def _truncated_product(a: Value, b: Value) -> Value:
    return instructions.precise("trunc", a * b)


def _instruction(node: Node, dtype: torch.dtype, constant: float | None) -> Callable[..., Value]:
    """For operands of `dtype`. `constant` is the last operand, if that is one."""
    if node.op == "pow" and not dtype.is_floating_point:
        assert constant is not None
        return lambda base, _: instructions.integer_power(base, int(constant))
    if node.op == "pow" and constant in instructions.POWERS:
        return lambda base, _: instructions.POWERS[constant](base)
    instruction = OPERATIONS[node.op].instruction
    assert instruction, node.op
    return partial(instruction, instructions)
