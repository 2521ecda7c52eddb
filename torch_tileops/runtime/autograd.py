"""An op's kernel at the Autograd key. The launcher's gate skips it for most calls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from .compat import below_autograd, is_view
from .dispatch import fall_back
from .geometry import PLAIN, plain, tensors_in
from .op import Op


def kernel_for(op: Op) -> Callable[..., Any]:
    gradient = op.gradient
    is_part = op.name.startswith("_") and not gradient

    def kernel(*args: Any) -> Any:
        tensors = tensors_in(args)
        if any(map(_needs_eager_formulas, tensors)):
            return op.eager(*args)
        if gradient and any(type(t) not in PLAIN for t in tensors):
            args = tuple(map(plain, args))
        # The compiler keeps a float symbolic for ATen's arithmetic alone. For an op of ours it
        # would compile anew for each value.
        if op.decomposition and torch.SymFloat in map(type, args):
            return op.decomposition(*args)
        if gradient and torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
            # The gradient formulas are those of real numbers.
            if any(t.is_complex() for t in tensors):
                return op.eager(*args)
            if gradient.applies and not gradient.applies(*args):
                return fall_back(op, args)
            return _function_for(op).apply(*args)
        if is_part and torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
            if not op.formal_schema.returns:  # Autograd must see what it writes.
                return op.eager(*args)
            results = _Part.apply(op, args, *tensors)
            return list(results) if op.schema.endswith("[]") else results
        with below_autograd():
            return op.call(*args)

    return kernel


class _Part(torch.autograd.Function):
    """A part of another op's forward or backward. It meets autograd only in a graph that `make_fx`
    recorded, where its results would otherwise count as constants."""

    @staticmethod
    def forward(ctx: Any, op: Op, args: tuple[Any, ...], *_: torch.Tensor) -> Any:
        ctx.name = op.counted_as(args)
        results = op.call(*args)
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            f"tileops.{ctx.name} has no gradient in a graph that was recorded below autograd. "
            "Record it with make_fx(..., pre_dispatch=True), torch.export or under torch.no_grad()"
        )


def _needs_eager_formulas(tensor: torch.Tensor) -> bool:
    """Sparse and nested tensors, and forward-mode tangents."""
    return (
        tensor.layout is not torch.strided
        or tensor.is_nested
        # The current level is not set inside a compiled graph, so it is named.
        or forward_ad.unpack_dual(tensor, level=0).tangent is not None
    )


def forward(op: Op, ctx: Any, *args: Any) -> tuple[Any, ...]:
    """The op's results. `ctx` gets what its backward needs."""
    assert op.gradient is not None
    with below_autograd():
        results = (op.gradient.forward or op.call)(*args)
    if not isinstance(results, tuple):
        results = (results,)
    # Eager's result may be a view of a temporary, which autograd would not let anyone write to.
    results = tuple([y.detach() if y is not None and is_view(y) else y for y in results])
    op.gradient.save(ctx, results, *args)
    return results[: len(op.formal_schema.returns)]


def backward(op: Op, ctx: Any, *grads: Any) -> tuple[torch.Tensor | None, ...]:
    """A gradient, or None, for every argument."""
    assert op.gradient is not None
    leading = op.gradient.backward(ctx, *grads)
    return (*leading, *[None] * (len(ctx.needs_input_grad) - len(leading)))


@functools.cache
def _function_for(op: Op) -> Any:
    def as_returned(ctx: Any, *args: Any) -> Any:
        results = forward(op, ctx, *args)
        return results[0] if len(results) == 1 else results

    methods = {
        "forward": staticmethod(as_returned),
        "backward": staticmethod(lambda ctx, *grads: backward(op, ctx, *grads)),
    }
    return type(f"Tileops{op.name.title().replace('_', '')}", (torch.autograd.Function,), methods)
