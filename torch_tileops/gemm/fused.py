"""Declares the op of a `Layer`: one product or a gate, and the elementwise steps after it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..elementwise import ops as elementwise
from ..expr.evaluate import as_returned
from ..expr.graph import Builder, Expression
from ..runtime import store
from ..runtime.op import Deferred, Op
from ..runtime.registry import OPS, define, registration_lock
from . import ROUTES

_arguments = Deferred(__package__, "arguments")


class Layer(NamedTuple):
    """Its op takes the input, each weight and its bias if it has one, and then the operands."""

    biases: tuple[bool, ...]
    """For each product, whether it has one."""
    epilogue: Expression
    """Of each `F.linear`, and then of the operands. Its results have the products' shape."""
    are_tensors: tuple[bool, ...]
    """Of the operands."""

    def split(self, args: Sequence[Any]) -> tuple[Any, list[tuple[Any, Any]], list[Any]]:
        """The input, each weight with its bias or None, and the operands."""
        x, *rest = args
        return x, [(rest.pop(0), rest.pop(0) if has else None) for has in self.biases], rest

    @property
    def arguments(self) -> int:
        return 1 + len(self.biases) + sum(self.biases) + len(self.are_tensors)


@functools.lru_cache(maxsize=1024)
def with_biases(layer: Layer) -> Expression:
    """The epilogue of the bare products. The biases are its first operands."""
    builder = Builder()
    sums = [builder.input() for _ in layer.biases]
    biases = {i: builder.input() for i, has in enumerate(layer.biases) if has}
    operands = [builder.input(not is_tensor) for is_tensor in layer.are_tensors]
    linears = [total + biases[i] if i in biases else total for i, total in enumerate(sums)]
    values = builder.replay(layer.epilogue, linears + operands)
    outputs = [values[output] for output in layer.epilogue.outputs]
    return builder.finish(outputs, [*sums, *biases.values(), *operands])


def declare(label: str, layer: Layer, overwrites: bool = False) -> Any:
    """An overload without a gradient. One that `overwrites` takes its results as further arguments,
    of which each may be an operand too, and returns nothing."""
    name = f"_{label}_{store.fingerprint([repr((layer, overwrites)).encode()])[:16]}"
    with registration_lock:
        if name not in OPS:
            are_tensors = [True] * (layer.arguments - len(layer.are_tensors)) + [*layer.are_tensors]
            formals = [f"{'Tensor' if flag else 'Scalar'} x{i}" for i, flag in enumerate(are_tensors)]
            returns = ["Tensor"] * len(layer.epilogue.outputs)
            op = Op(
                f"{name}({', '.join(formals)}) -> ({', '.join(returns)})",
                functools.partial(_arguments.fused, label, layer),
                ROUTES,
                reference=functools.partial(_separately, label, layer),
                run_time=tuple([f"x{i}" for i, flag in enumerate(are_tensors) if not flag]),
                takes_cpu_scalars=True,
                part_of=label,
                flops=lambda x, weight, *_: 2 * x.numel() * len(weight) * len(layer.biases),
            )
            define(op)
    return OPS[name].overload


def _separately(label: str, layer: Layer, *args: Any) -> Any:
    """cuBLAS, and then one kernel of ours."""
    x, weights, operands = layer.split(args)
    values = [F.linear(x, weight, bias) for weight, bias in weights] + operands
    results = elementwise.run(label, layer.epilogue, values)
    return as_returned([y.contiguous() for y in results])
