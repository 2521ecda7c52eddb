"""Runs a pure `Gradient` for the launcher, which notes its ops. See `csrc/gradients.h`."""

import itertools
from typing import Any

import torch
from torch import Tensor

from . import autograd
from .geometry import PLAIN, plain, tensors_in
from .op import Op

FORWARD_RETURNS = "(int, Tensor?[], Tensor?[], Tensor?[], bool)"
BACKWARD_SCHEMA = "backward(int context, int saved, Tensor?[] tensors) -> Tensor?[]"
RELEASE_EVERY = 256

_contexts: dict[int, tuple[Op, dict[str, Any]]] = {}
"""What each forward has left on its `ctx`, apart from tensors."""
_numbers = itertools.count(1)


class _Context:
    """The part of autograd's `ctx` that gradients use."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor | None, ...] = ()
    constants: tuple[Tensor, ...] = ()
    materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.constants = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materializes = value


def forward(op: Op, *args: Any) -> tuple[Any, ...]:
    """The context's number, the results, the saved tensors, the results that have no gradient, and
    whether an absent gradient becomes zeros. No results leave the call to `autograd.kernel_for`."""
    assert op.gradient is not None
    is_usual = all(type(x) in PLAIN and not x.is_complex() for x in tensors_in(args))
    if not is_usual or (op.gradient.applies and not op.gradient.applies(*args)):
        return 0, [], [], [], False
    ctx, number = _Context(), next(_numbers)
    ctx.needs_input_grad = tuple([isinstance(x, Tensor) and x.requires_grad for x in args])
    results = autograd.forward(op, ctx, *args)
    saved, constants = (list(vars(ctx).pop(key, ())) for key in ("saved_tensors", "constants"))
    _contexts[number] = op, vars(ctx)
    for released in () if number % RELEASE_EVERY else torch.ops._tileops.released():
        _contexts.pop(released, None)
    return number, list(results), saved, constants, ctx.materializes


def backward(context: int, saved: int, tensors: list[Tensor | None]) -> list[Tensor | None]:
    """`tensors` are those that were saved, and then the results' gradients."""
    (op, attributes), ctx = _contexts[context], _Context()
    vars(ctx).update(attributes, saved_tensors=tuple(plain(tensors[:saved])))
    return list(autograd.backward(op, ctx, *tensors[saved:]))
