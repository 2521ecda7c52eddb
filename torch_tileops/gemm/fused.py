"""Declares the op of a `Layer`: one product or a gate, and the elementwise steps after it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..elementwise import fused as elementwise
from ..expr.evaluate import as_returned
from ..expr.graph import Builder, Expression
from ..runtime import store
from ..runtime.op import Deferred, Op
from ..runtime.registry import OPS, define, registration_lock
from . import ROUTES

_arguments = Deferred(__package__, "arguments")
_ops = torch.ops.tileops

BARE = Expression(1, (), (0,))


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
    def first_operand(self) -> int:
        return 1 + len(self.biases) + sum(self.biases)

    @property
    def is_bare(self) -> bool:
        """Whether it is no more than `F.linear`."""
        return self.epilogue == BARE

    def flops(self, x: Tensor, weight: Tensor, *_: Any) -> int:
        return 2 * x.numel() * len(weight) * len(self.biases)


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


@functools.lru_cache(maxsize=4096)
def declare(label: str, layer: Layer) -> Any:
    """An overload without a gradient."""
    name = f"_{label}_{store.fingerprint([repr(layer).encode()])[:16]}"
    are_tensors = (True,) * layer.first_operand + layer.are_tensors
    results = ", ".join(["Tensor"] * len(layer.epilogue.outputs))
    with registration_lock:
        if name not in OPS:
            op = Op(
                f"{name}({elementwise.formals(are_tensors)}) -> ({results})",
                functools.partial(_arguments.fused, label, layer),
                ROUTES,
                reference=functools.partial(separately, label, layer),
                run_time=elementwise.numbers(are_tensors),
                takes_cpu_scalars=True,
                part_of=label,
                flops=layer.flops,
            )
            define(op)
    return OPS[name].overload


def run(label: str, layer: Layer, *args: Any) -> tuple[Tensor, ...]:
    if layer.is_bare:
        return (_ops.linear.default(*args),)
    results = declare(label, layer)(*args)
    return results if isinstance(results, tuple) else (results,)


def separately(label: str, layer: Layer, *args: Any) -> Any:
    """cuBLAS, and then one kernel of ours."""
    x, weights, operands = layer.split(args)
    values = [F.linear(x, weight, bias) for weight, bias in weights] + operands
    results = elementwise.run(label, layer.epilogue, values)
    return as_returned([y.contiguous() for y in results])
