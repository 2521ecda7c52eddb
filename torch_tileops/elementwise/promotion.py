"""PyTorch's type promotion, applied to every node of an expression."""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .expression import Expression, Node
from .operations import HALVES, OPERATIONS, Rule, data_args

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


class Unserved(Exception):
    """Eager rejects these dtypes, or no kernel computes in them."""


def number_kind(kind: type) -> Kind:
    return Kind(NUMBER_DTYPES[kind], Rank.NUMBER, True)


@functools.lru_cache(maxsize=4096)
def types_of(
    expression: Expression, inputs: tuple[Kind, ...], default: torch.dtype
) -> tuple[Type, ...]:
    """The type of every value, when `default` is the default dtype. Raises `Unserved`."""
    kinds = list(inputs)
    types = [Type(kind.dtype, kind.dtype, kind.on_host) for kind in inputs]
    for node in expression.nodes:
        if node.op == "constant":
            kind = number_kind(type(node.number))
            operand_dtype = kind.dtype
        else:
            kind, operand_dtype = _result(node, kinds, default)
        kinds.append(kind)
        types.append(Type(kind.dtype, operand_dtype, kind.on_host))
    return tuple(types)


def _result(node: Node, kinds: Sequence[Kind], default: torch.dtype) -> tuple[Kind, torch.dtype]:
    rule = OPERATIONS[node.op].rule
    operands = [kinds[arg] for arg in data_args(node)]
    rank = max(operand.rank for operand in operands)
    on_host = all(operand.on_host for operand in operands)
    if rule is Rule.CONVERT:
        dtype = node.dtype if node.op == "cast" else kinds[node.args[-1]].dtype
        if node.op == "autocast":
            dtype = torch.float32 if dtype in HALVES else dtype
        else:
            rank = max(rank, Rank.ZERO_DIM)
        return Kind(dtype, rank, on_host), dtype

    for operand in operands:
        if operand.dtype not in ARITHMETIC:
            raise Unserved(f"{node.op} is not served for {operand.dtype}")
    if rule is Rule.WHERE and operands.pop(0).dtype != torch.bool:
        raise Unserved("the condition is not a bool tensor")
    if rank is Rank.NUMBER:
        dtype = _python_dtype(rule, operands)
    else:
        dtype = torch.bool if rule is Rule.LOGICAL else _common_dtype(operands, default)
        dtype = default if rule is Rule.FLOAT and not dtype.is_floating_point else dtype
        _check(node, rule, dtype, [kinds[arg].dtype for arg in node.args])
    return Kind(torch.bool if rule is Rule.COMPARE else dtype, rank, on_host), dtype


def _python_dtype(rule: Rule, numbers: Sequence[Kind]) -> torch.dtype:
    dtypes = {number.dtype for number in numbers}
    if torch.float64 in dtypes and rule is Rule.BITWISE:
        raise Unserved("bitwise operators take no floats")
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
    return functools.reduce(torch.promote_types, dtypes)


def _check(node: Node, rule: Rule, dtype: torch.dtype, given: Sequence[torch.dtype]) -> None:
    is_float = dtype.is_floating_point
    if (
        (rule is Rule.SIGNED and dtype == torch.bool)
        or (rule is Rule.BITWISE and is_float)
        or (rule is Rule.FLOAT_ONLY and not is_float)
    ):
        raise Unserved(f"{node.op} is not defined for {dtype}")
    if node.op.startswith("sub") and torch.bool in given:
        raise Unserved("bool values cannot be subtracted")
    if node.op.endswith("_scaled"):
        alpha = given[2]
        if (alpha.is_floating_point and not is_float) or (alpha == torch.bool != dtype):
            raise Unserved(f"alpha does not suit a result of {dtype}")
