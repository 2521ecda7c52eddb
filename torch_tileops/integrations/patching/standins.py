"""Stands in for a model as the `self` of its own `forward`, so that its head can wait."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .binding import KEEP_LOGITS, Unfit, is_as_shipped, is_watched
from .pending import Pending

LINEAR_FORWARD, LINEAR = (f if is_as_shipped(f) else None for f in (nn.Linear.forward, F.linear))
"""As they were shipped. Some tools add their adapter by replacing one."""
BYPASSED = (F, "cross_entropy"), (nn, "CrossEntropyLoss"), (nn.CrossEntropyLoss, "forward")

Start = Callable[[Tensor, nn.Linear], Pending]
"""Makes the logits of a head's input."""


class StandIn:
    """A module with all of its attributes, but for the one on the path to the head.

    `forwards` has the code of the modules along that path, if the model may call them.
    """

    def __init__(self, module: Any, path: Any, forwards: Any, start: Start) -> None:
        object.__setattr__(self, "_standing", (module, path, forwards, start))

    def __getattr__(self, name: str) -> Any:
        module, path, forwards, start = self._standing
        value = getattr(module, name)
        if not path or name != path[0]:
            return value
        if len(path) == 1:
            return _Head(value, (), (), start)
        return _Owner(value, path[1:], forwards, start)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._standing[0], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._standing[0], name)


class _Owner(StandIn):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, path, forwards, start = self._standing
        if is_watched(module) or type(module).forward is not forwards[0]:
            return module(*args, **kwargs)
        return forwards[0](StandIn(module, path, forwards[1:], start), *args, **kwargs)


class _Head(StandIn):
    def __call__(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        # Decided only now, since the body's hooks may have gathered or sharded a tied weight.
        head, _, _, start = self._standing
        if args or kwargs or type(input) is not Tensor or not _is_plain(head):
            return head(input, *args, **kwargs)
        is_cast = torch.is_autocast_enabled(input.device.type)
        fits = input.shape[-1:] == head.weight.shape[1:] and input.device == head.weight.device
        if not fits or not (is_cast or input.dtype == head.weight.dtype):
            return head(input)
        return start(input, head)


def op_of(model: nn.Module, path: tuple[str, ...], has_fallback: bool) -> str:
    """For the report. With a fallback, logits that are computed reach our `cross_entropy`."""
    if getattr(model, KEEP_LOGITS, False):
        if not has_fallback:
            raise Unfit("with keep_logits, its forward calls PyTorch's cross-entropy")
        return "cross_entropy"
    if _is_plain(model.get_submodule(".".join(path))):
        return "linear_cross_entropy"
    op = "cross_entropy" if has_fallback else "PyTorch's loss"
    return f"{op}, for as long as {path[-1]} has a hook, an adapter or sharding"


def are_plain(model: Any, criteria: Iterable[tuple[str, ...]]) -> bool:
    """Whether the modules at these paths only pass their logits to cross-entropy."""
    losses = [functools.reduce(getattr, path, model) for path in criteria]
    return all(type(loss) is nn.CrossEntropyLoss and not is_watched(loss) for loss in losses)


def _is_plain(linear: Any) -> bool:
    """Whether a product with its weight is all that calling this module would do."""
    return (
        type(linear) is nn.Linear
        and type(linear).forward is LINEAR_FORWARD
        and F.linear is LINEAR
        and not is_watched(linear)
        and type(linear.weight) is nn.Parameter
        and (linear.bias is None or type(linear.bias) is nn.Parameter)
    )
