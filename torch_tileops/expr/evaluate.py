"""Runs graphs with PyTorch's own ops: for declined calls, for second derivatives and in tests."""

import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ..runtime import compat
from .fusion import Fusion, Port, Size
from .graph import Expression
from .operations import FAST, OPERATIONS, Rule

Overrides = Mapping[str, Callable[..., Any]]


def evaluate(
    expression: Expression, operands: Sequence[Any], overrides: Overrides = MappingProxyType({})
) -> tuple[Tensor, ...]:
    """`overrides` replaces references, by op. A value is dropped after its last use."""
    values = list(operands)
    last_use = {arg: value for value, node in expression.numbered() for arg in node.args}
    for value, node in expression.numbered():
        if node.op == "constant":
            values.append(node.number)
            continue
        operation, args = OPERATIONS[node.op], [values[arg] for arg in node.args]
        if node.op == "sum_to":
            args.append(node.detail)
        if node.detail and operation.rule is Rule.CONVERT:
            args.append(node.dtype)
        elif node.op in ("total", "expected"):
            args.append(node.detail)
        function = overrides.get(node.op) or operation.reference
        assert function, node.op
        values.append(function(*args))
        for arg in node.args:
            if last_use[arg] == value and arg not in expression.outputs:
                values[arg] = None
    return tuple([values[output] for output in expression.outputs])


def reference(expression: Expression, operands: Sequence[Any]) -> Any:
    """`evaluate`, returning what an op does: one tensor, or a tuple of several."""
    return as_returned(evaluate(expression, operands))


def decomposition(expression: Expression, operands: Sequence[Any]) -> Any:
    """`reference` for a compiler, in which fast operations stay the registered fast ops."""
    fast = {name: getattr(torch.ops.tileops, name).default for name in FAST}
    return as_returned(evaluate(expression, operands, fast))


def as_returned(results: Sequence[Tensor]) -> Any:
    return tuple(results) if len(results) > 1 else results[0]


def evaluate_fusion(fusion: Fusion, args: Sequence[Any], frame: Sequence[int]) -> list[Tensor]:
    """Every value has the frame's outer axes, or a size of 1 there, and one axis for the row."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    like = next((x for x in tensors if not x.is_cpu), tensors[0])
    outer, width = list(frame[: fusion.outer_axes]), math.prod(frame[fusion.outer_axes :])

    def shape_of(port: Port) -> list[int]:
        sizes = [size if axis in port.axes else 1 for axis, size in enumerate(outer)]
        return [*sizes, width if fusion.runs_along_row(port) else 1]

    def framed(axes: Sequence[int]) -> list[int]:
        return [size if axis in axes else 1 for axis, size in enumerate(frame)]

    def along_row(x: Tensor, varies: bool) -> Tensor:
        rows = x.shape[: len(outer)]
        x = x.expand(*rows, *frame[len(outer) :]) if varies else x
        return x.reshape(*rows, width if varies else 1)

    def cast(x: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(x, Tensor):
            return x.to(like.device, dtype)
        return torch.full([1] * (len(outer) + 1), x, dtype=dtype, device=like.device)

    def read(port: Port | Size, dtype: torch.dtype) -> Tensor:
        x = port.of(math.prod(outer), width) if isinstance(port, Size) else args[port.position]
        if isinstance(port, Port) and isinstance(x, Tensor):
            dim, number, parts = port.part
            x = x.chunk(parts, dim)[number] if parts > 1 else x
            x = along_row(x.reshape(framed(port.axes)), fusion.runs_along_row(port))
        return cast(x, dtype)

    def sum_to(x: Tensor, letters: str) -> Tensor:
        kept = fusion.axes_named(letters)
        x = x.expand(*outer, width).reshape(frame).sum_to_size(framed(kept))
        return along_row(x, max(kept, default=-1) >= len(outer))

    operands = [read(*each) for each in zip(fusion.inputs, fusion.dtypes, strict=True)]
    with compat.without_autocast():
        own: dict[str, Callable[..., Any]] = {"cast": cast, "sum_to": sum_to}
        values = evaluate(fusion.expression, operands, _on_rows(outer, width, like) | own)
    results = []
    for position, order in enumerate(fusion.orders):
        pairs = [p for p in zip(fusion.outputs, values, strict=True) if p[0].position == position]
        parts = []
        for port, value in sorted(pairs, key=lambda pair: pair[0].part):
            shape = Port(position, port.dims).shape(frame)
            value, sizes = value.expand(shape_of(port)), framed(port.axes)
            if math.prod(sizes) < value.numel():  # It varies along a part of the row.
                value = value.reshape(*value.shape[:-1], *frame[len(outer) :])
                value = value[tuple(map(slice, sizes))]
            parts.append(value.reshape(shape))
        whole = torch.cat(parts, pairs[0][0].part.dim) if len(parts) > 1 else parts[0]
        dense = whole.permute(order[::-1]).clone(memory_format=torch.contiguous_format)
        results.append(dense.permute([order[::-1].index(dim) for dim in range(len(order))]))
    return results


def _on_rows(outer: list[int], width: int, like: Tensor) -> dict[str, Callable[..., Any]]:
    def spread(x: Tensor) -> Tensor:
        return x.expand(*[-1] * len(outer), width)

    def along(name: str) -> Callable[[Tensor], Tensor]:
        return lambda x: getattr(spread(x), name)(-1, keepdim=True)

    def gather(x: Tensor, at: Tensor, bound: Tensor) -> Tensor:
        return x.expand(*outer, width).gather(-1, at.expand(*outer, 1))

    def shifted(x: Tensor) -> Tensor:
        return x - along("amax")(x.detach())

    def expected(x: Tensor, *others: Any) -> Tensor:
        pairs = zip(others[:-1], others[-1], strict=True)
        return along("sum")(shifted(x).exp() * sum(shifted(z) * int(f"{s}1") for z, s in pairs))

    def total(x: Tensor, kept: str) -> Tensor:
        axes = list(range(int(kept or 0), len(outer)))
        return x.expand(*outer, -1).sum(axes, keepdim=True) if axes else x

    columns = torch.arange(width, dtype=torch.int32, device=like.device)
    return {
        **{name: along(name) for name in ("sum", "amax", "amin", "argmax", "argmin")},
        "centre": along("mean"),
        "sum_exp": lambda x: along("sum")(shifted(x).exp()),
        "expected": expected,
        "squares": lambda x: along("sum")((x - along("mean")(x)).square()),
        "column": lambda: columns.view(*[1] * len(outer), width),
        "spread": spread,
        "gather": gather,
        "total": total,
    }
