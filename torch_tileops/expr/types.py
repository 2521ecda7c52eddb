"""PyTorch's type promotion, applied to every node of an expression."""

import enum
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..primitives.hardware import FP8_ARCH
from ..runtime.operands import HALVES, range_of, widened
from ..runtime.plan import Decline
from .graph import Expression, Node, data_args
from .operations import OPERATIONS, Rule

NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
ARITHMETIC = (torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64)


class Rank(enum.IntEnum):
    """An operand decides the common dtype unless one of a lower rank is of a higher category."""

    NUMBER = 0
    ZERO_DIM = 1
    DIMENSIONED = 2


class Kind(NamedTuple):
    dtype: torch.dtype
    rank: Rank
    on_host: bool = False
    """A number or a 0-d CPU tensor beside GPU tensors, which eager does not round to 16 bits."""


class Type(NamedTuple):
    """All that a kernel knows about a value."""

    dtype: torch.dtype
    operand_dtype: torch.dtype
    """What the node converts its operands to."""
    on_host: bool


class Formula(NamedTuple):
    """An expression with its dtypes, which is what a kernel evaluates."""

    expression: Expression
    types: tuple[Type, ...]
    masked: bool = False
    """The last input is a bool tensor. Where it is false, nothing is written."""
    saturates: bool = False
    """An overflow in a cast to float8_e4m3fn gives the largest value, and not NaN."""

    @property
    def output_dtypes(self) -> list[torch.dtype]:
        return [self.types[value].dtype for value in self.expression.outputs]


def formula_for(expression: Expression, kinds: tuple[Kind, ...], arch: int) -> Formula | Decline:
    return _formula_for(expression, kinds, arch, torch.get_default_dtype())


@functools.lru_cache(maxsize=4096)
def _formula_for(
    expression: Expression, kinds: tuple[Kind, ...], arch: int, default: torch.dtype
) -> Formula | Decline:
    types = types_of(expression, kinds, default)
    reason = objection(expression, types)
    if reason is not None:
        return Decline(reason)
    if arch < FP8_ARCH and any(kind.dtype in FP8 for kind in types):
        return Decline(f"fp8 conversions need sm_{FP8_ARCH} or later")
    to_e4m3 = any(kind.dtype == torch.float8_e4m3fn for kind in types[expression.inputs :])
    return Formula(
        with_named_casts(expression, types), types, saturates=to_e4m3 and _eager_saturates()
    )


@functools.cache
def _eager_saturates() -> bool:
    """What an overflow to float8_e4m3fn gives depends on the version of PyTorch."""
    overflowed = torch.tensor(1e4, dtype=torch.float32, device="cpu").to(torch.float8_e4m3fn)
    return not overflowed.float().isnan().item()


def number_kind(kind: type) -> Kind:
    return Kind(NUMBER_DTYPES[kind], Rank.NUMBER, True)


@functools.lru_cache(maxsize=4096)
def types_of(
    expression: Expression, inputs: tuple[Kind, ...], default: torch.dtype
) -> tuple[Type, ...]:
    """The type of every value, when `default` is the default dtype."""
    kinds = list(inputs)
    types = [Type(kind.dtype, kind.dtype, kind.on_host) for kind in inputs]
    for node in expression.nodes:
        kind, operand_dtype = result_of(node, kinds, default)
        kinds.append(kind)
        types.append(Type(kind.dtype, operand_dtype, kind.on_host))
    return tuple(types)


def result_of(node: Node, kinds: Sequence[Kind], default: torch.dtype) -> tuple[Kind, torch.dtype]:
    """The node's kind, and the dtype that it converts its operands to."""
    if node.op == "constant":
        kind = number_kind(type(node.number))
        return kind, kind.dtype
    rule = OPERATIONS[node.op].rule
    operands = [kinds[arg] for arg in data_args(node)]
    if rule is Rule.INDEX:
        kind = Kind(torch.int64 if operands else torch.int32, Rank.DIMENSIONED)
        return kind, (operands or [kind])[0].dtype
    if node.op == "fill":
        return operands[1]._replace(dtype=operands[0].dtype), operands[0].dtype
    if rule is Rule.KEEP:
        kind = operands[0]._replace(rank=Rank[node.detail]) if node.op == "view" else operands[0]
        return kind, kind.dtype
    rank = max(operand.rank for operand in operands)
    on_host = all(operand.on_host for operand in operands)
    if rule is Rule.CONVERT:
        if node.op == "widen":
            return Kind(torch.float32, rank, on_host), torch.float32
        dtype = node.dtype if node.detail else kinds[node.args[-1]].dtype
        return Kind(dtype, max(rank, Rank.ZERO_DIM), on_host), dtype

    operands = operands[1:] if rule is Rule.WHERE else operands
    if rank is Rank.NUMBER:
        dtype = _python_dtype(rule, operands)
    else:
        dtype = torch.bool if rule is Rule.LOGICAL else _common_dtype(operands, default)
        dtype = default if rule is Rule.FLOAT and not dtype.is_floating_point else dtype
    return Kind(torch.bool if rule is Rule.COMPARE else dtype, rank, on_host), dtype


def _python_dtype(rule: Rule, numbers: Sequence[Kind]) -> torch.dtype:
    dtypes = {number.dtype for number in numbers}
    if torch.float64 in dtypes or rule is Rule.FLOAT:
        return torch.float64
    return torch.bool if rule is Rule.BITWISE and dtypes == {torch.bool} else torch.int64


def _common_dtype(operands: Sequence[Kind], default: torch.dtype) -> torch.dtype:
    def category(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype != torch.bool)

    def weight(operand: Kind) -> tuple[int, int]:
        return category(operand.dtype), operand.rank

    strongest = max(map(weight, operands))
    if strongest == (2, Rank.NUMBER):
        return default
    dtypes = [operand.dtype for operand in operands if weight(operand) == strongest]
    if any(dtype not in ARITHMETIC for dtype in dtypes):
        return dtypes[0]  # PyTorch promotes none of them, so they are all one, or it raises.
    return functools.reduce(torch.promote_types, dtypes)


def with_named_casts(expression: Expression, types: Sequence[Type]) -> Expression:
    """A value that only lent its dtype to a cast is then neither loaded nor saved."""
    nodes = [
        Node("cast", node.args[:1], str(kind.dtype)) if node.op == "cast_like" else node
        for node, kind in zip(expression.nodes, types[expression.inputs :], strict=True)
    ]
    return expression._replace(nodes=tuple(nodes))


def checked_numbers(
    expression: Expression, types: Sequence[Type]
) -> Iterator[tuple[int, float, float]]:
    """The values whose range eager checks if they are Python numbers, each with that range."""
    for node, kind in zip(expression.nodes, types[expression.inputs :], strict=True):
        dtype = kind.operand_dtype
        if node.op == "where":
            yield from ((arg, *range_of(dtype)) for arg in node.args[1:])
        elif node.op.endswith("_scaled"):
            low, high = range_of(widened(dtype) if dtype.is_floating_point else dtype)
            yield node.args[2], *((-high, -low) if node.op == "sub_scaled" else (low, high))


def objection(expression: Expression, types: Sequence[Type]) -> str | None:
    """Why no kernel computes with these types. Mostly, it is that eager rejects them."""
    for kind in types:
        if kind.dtype not in ARITHMETIC + FP8:
            return f"{kind.dtype} is not served"
    nodes = dict(enumerate(expression.nodes, expression.inputs))
    for value, node in nodes.items():
        if node.op == "constant":
            if isinstance(node.number, int) and not -(2**63) <= node.number < 2**63:
                return f"{node.number} does not fit int64"
            continue
        dtype, given = types[value].operand_dtype, [types[arg].dtype for arg in node.args]
        if not accepts(node, dtype, given):
            return f"{node.op} is not served for {', '.join(map(str, given))}"
        if node.op == "pow" and not dtype.is_floating_point:
            exponent = nodes.get(node.args[1])
            if exponent is None or exponent.op != "constant" or exponent.number < 0:
                return "an integer power needs a constant exponent that is not negative"
    for value, low, high in checked_numbers(expression, types):
        number = nodes[value].number if value in nodes and nodes[value].op == "constant" else 0
        if math.isfinite(number) and not low <= number <= high:
            return f"{number} does not fit the dtype"
    return None


def accepts(node: Node, dtype: torch.dtype, given: Sequence[torch.dtype]) -> bool:
    rule, is_float = OPERATIONS[node.op].rule, dtype.is_floating_point
    if node.op.endswith("_scaled"):
        alpha = given[2]
        if (alpha.is_floating_point and not is_float) or (alpha == torch.bool != dtype):
            return False
    return not (
        (rule not in (Rule.CONVERT, Rule.KEEP) and any(operand in FP8 for operand in given))
        or (rule is Rule.SIGNED and dtype == torch.bool)
        or (rule is Rule.BITWISE and is_float)
        or (rule is Rule.FLOAT_ONLY and not is_float)
        or (rule is Rule.WHERE and given[0] != torch.bool)
        or (node.op.startswith("sub") and torch.bool in given)
    )
