"""Calls that between them reach the kernels of ordinary use, for `precompile`."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..expr.autodiff import backward_of
from ..expr.operations import COMPARISONS, FAST
from ..runtime.explanation import first_op
from . import functions
from .gradients import operand_kind, run_backward
from .ops import CALLS, PRECISE

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
Make = Callable[..., Tensor]


def calls(make: Make, dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    """A named route turns an aligned call into a peeled or a strided one, so most are aligned."""
    for call in _forward_calls(make):
        yield call
        yield from _backward_calls(call, make)
    yield from _activation_calls(make)


def _activation_calls(make: Make) -> Iterator[Callable[[], object]]:
    """Those that `enable` serves in `auto` mode: on a slice, and with mixed layouts."""
    x, sliced, aten = make(256, 256), make(256, 512)[:, :256], torch.ops.aten
    pairs = (x, sliced), (x, x.t())
    for name in ("silu", "sigmoid", "tanh", "gelu"):
        yield partial(getattr(aten, name), sliced)
        yield from (partial(getattr(aten, f"{name}_backward"), *pair) for pair in pairs)
    yield from (partial(aten.relu, sliced), partial(aten.leaky_relu, sliced, 0.1))
    for pair in pairs:
        yield partial(aten.gelu_backward, *pair, approximate="tanh")
        yield partial(aten.threshold_backward, *pair, 0)
        yield partial(aten.leaky_relu_backward, *pair, 0.1, False)


def _forward_calls(make: Make) -> Iterator[Callable[[], object]]:
    x, sliced, mask = make(256, 256), make(256, 512)[:, :256], make(256, 256, dtype=torch.bool)
    unary = [getattr(functions, name) for name in (*FAST, *PRECISE, "silu", "gelu")]
    for function in (*unary, partial(functions.gelu, approximate="tanh")):
        yield from (partial(function, view) for view in (x, sliced))

    tensors = (x, sliced, make(256), make(256, 1), make(), x.t(), make(255, 257).t()[1:, 1:])
    pairs: list[tuple[Any, Any]] = [(x, other) for other in tensors[:-1]]
    pairs += [(make(254, 256)[:, :254], tensors[-1][:254]), (make(256), x), (make(256, 1), x)]
    pairs += [(make(), x)]
    pairs += [(x, make(*shape, dtype=torch.float32)) for shape in ((256, 256), (256,), (256, 1))]
    gated: list[Any] = [
        functions.swiglu,
        functions.geglu,
        partial(functions.geglu, approximate="tanh"),
    ]
    for function in (*gated, functions.logical_and, functions.logical_or):
        yield from (partial(function, *pair) for pair in pairs)
    pairs += [(x, 2.0), (x, 2), (sliced, 2.0)]
    for name in ("add", "sub", "mul", "div", *COMPARISONS):
        yield from (partial(getattr(functions, name), *pair) for pair in pairs)
    for name, alpha in itertools.product(("add", "sub"), (2, 2.0)):
        yield from (partial(getattr(functions, name), *pair, alpha=alpha) for pair in pairs[:3])
    yield from (partial(function, 2.0, x) for function in (functions.sub, functions.div))

    for condition in (mask, mask[0], mask[:, :1]):
        choices = ((x, x), (x, 0.0), (x, 0), (0.0, x), (x, make(256)))
        yield from (partial(functions.where, condition, *pair) for pair in choices)
        yield from (
            partial(f, mask, condition) for f in (functions.logical_and, functions.logical_or)
        )
    yield from (partial(functions.logical_not, operand) for operand in (mask, x))


def _backward_calls(call: Callable[[], object], make: Make) -> Iterator[Callable[[], object]]:
    """With gradients for all the float tensors, and for the first alone."""
    reached = first_op(call)
    if reached is None or reached[0].gradient is None:
        return
    op, args = reached
    expression, operands = CALLS[op.overload_name](*args)
    floats = {i: x for i, x in enumerate(operands) if type(x) is Tensor and x.is_floating_point()}
    shape = torch.broadcast_shapes(*[x.shape for x in floats.values()])
    dtype = max((x.dtype for x in floats.values() if x.dim()), key=lambda dtype: dtype.itemsize)
    result, kinds = make(*shape, dtype=dtype), tuple(map(operand_kind, operands))
    for wanted in dict.fromkeys((tuple(floats), tuple(floats)[:1])):
        reduced = tuple([i for i in wanted if floats[i].shape != shape])
        backward = backward_of(expression, kinds, torch.get_default_dtype(), wanted, (0,), reduced)
        # The second is the gradient that a sum sends.
        for grad in (result, make(dtype=dtype).expand(shape))[: 2 if len(floats) == 1 else 1]:
            yield partial(
                run_backward, op.name, backward, dict(enumerate([*operands, result, grad]))
            )
