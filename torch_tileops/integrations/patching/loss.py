"""The replacement for a language model's `forward`, which differs only when given labels.

It is the model's own code, run on a stand-in whose head returns `Pending` logits.
"""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.loss import loss_utils

from . import outputs
from .binding import KEEP_LOGITS, Forward, Replacement, Unfit, is_as_shipped, is_watched
from .code import names_in, rewrapped
from .labels import Labels
from .pending import Pending

LINEAR_FORWARD, LINEAR, *LOSSES = (
    function if is_as_shipped(function) else None
    for function in (
        *(nn.Linear.forward, F.linear),
        *(loss_utils.ForCausalLMLoss, loss_utils.ForMaskedLMLoss),
    )
)
"""As they were shipped. Some tools add their adapter or their loss by replacing one."""
BYPASSED = (
    (loss_utils, "fixed_cross_entropy"),
    (F, "cross_entropy"),
    (nn, "CrossEntropyLoss"),
    (nn.CrossEntropyLoss, "forward"),
)
CONSUMERS = frozenset({"loss_function", "CrossEntropyLoss", "cross_entropy"})
OBSTACLES = frozenset({"super", "type", "__class__", "no_grad", "autocast", "maybe_autocast"})
"""Code with these names would notice the stand-in, or that the head runs later than it says."""
COMPILER_OBSTACLES = frozenset({"CrossEntropyLoss", "functional", "F"})
"""Dynamo's own rules for that class, and for some of those functions, take only tensors."""


def language_model(model: Any) -> Replacement | None:
    """None unless it has a head and takes labels."""
    cls = type(model)
    if "labels" not in inspect.signature(cls.forward).parameters:
        return None
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    path = next((name for name, module in model.named_modules() if module is head), None)
    if path is None:
        return None
    names, owner = path.split("."), model
    forwards = []
    for name in names[:-1]:
        owner = getattr(owner, name)
        forwards.append(getattr(type(owner), "forward", None))
    if any(hasattr(f, "__wrapped__") or not is_as_shipped(f) for f in forwards):
        raise Unfit("its head belongs to another model, which is patched by itself")
    if not names_in(cls.forward) & CONSUMERS:
        raise Unfit("its forward does not call cross-entropy itself")
    for forward in (cls.forward, *forwards):
        if found := names_in(forward) & OBSTACLES:
            raise Unfit(f"the code around its head uses {min(found)}")
    return _replacement(cls.forward, tuple(names), tuple(forwards))


@functools.cache
def _replacement(original: Forward, path: tuple[str, ...], forwards: Any) -> Replacement:
    inner = inspect.unwrap(original)
    source = sys.modules[inner.__module__]
    labels_at = list(inspect.signature(original).parameters).index("labels") - 1
    uses_loss_function = "loss_function" in names_in(inner)
    with_recipe = outputs.subclasses_of(vars(source).get(name) for name in names_in(inner))

    def on_stand_in(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = None
        is_fused = self.training and not getattr(self, KEEP_LOGITS, False)
        if is_fused:
            given = kwargs.get("shift_labels")
            if given is None:
                given = args[labels_at] if len(args) > labels_at else kwargs["labels"]
            labels = Labels(given, kwargs.get("ignore_index", -100))
        stand_in = StandIn(self, path if is_fused else (), forwards, labels)
        return outputs.finished(inner(stand_in, *args, **kwargs), with_recipe)

    with_labels = rewrapped(original, lambda _: on_stand_in)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
        if not isinstance(labels, Tensor) or (uses_loss_function and not _usual_loss(self)):
            return original(self, *args, **kwargs)
        return with_labels(self, *args, **kwargs)

    def op_of(model: Any) -> str:
        if uses_loss_function and not _usual_loss(model):
            raise Unfit("it has a loss_function of its own")
        if getattr(model, KEEP_LOGITS, False):
            return "cross_entropy"
        if not _is_plain(model.get_submodule(".".join(path))):
            return f"cross_entropy, for as long as {path[-1]} has a hook, an adapter or sharding"
        return "linear_cross_entropy"

    bypasses = *BYPASSED, (source, "CrossEntropyLoss")
    when_compiled = not names_in(inner) & COMPILER_OBSTACLES
    return Replacement("loss", forward, op_of, when_compiled, bypasses)


class StandIn:
    """A module with all of its attributes, but for the one on the path to the head."""

    def __init__(self, module: Any, path: Any, forwards: Any, labels: Labels | None) -> None:
        object.__setattr__(self, "_standing", (module, path, forwards, labels))

    def __getattr__(self, name: str) -> Any:
        module, path, forwards, labels = self._standing
        if name == "loss_function":
            return functools.partial(_on_pending, _usual_loss(module))
        value = getattr(module, name)
        if not path or name != path[0]:
            return value
        if len(path) == 1:
            return _Head(value, (), (), labels)
        return _Owner(value, path[1:], forwards, labels)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._standing[0], name, value)


class _Owner(StandIn):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, path, forwards, labels = self._standing
        if is_watched(module) or type(module).forward is not forwards[0]:
            return module(*args, **kwargs)
        return forwards[0](StandIn(module, path, forwards[1:], labels), *args, **kwargs)


class _Head(StandIn):
    def __call__(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        # Decided only now, since the body's hooks may have gathered or sharded a tied weight.
        head, _, _, labels = self._standing
        if args or kwargs or type(input) is not Tensor or not _is_plain(head):
            return head(input, *args, **kwargs)
        is_cast = torch.is_autocast_enabled(input.device.type)
        fits = input.shape[-1:] == head.weight.shape[1:] and input.device == head.weight.device
        if not fits or not (is_cast or input.dtype == head.weight.dtype):
            return head(input)
        return Pending(input, head, labels)


def _on_pending(loss_function: Forward, logits: Any, *args: Any, **kwargs: Any) -> Any:
    """Logits that exist are spared their float32 copy."""
    return loss_function(Pending(logits) if type(logits) is Tensor else logits, *args, **kwargs)


def _usual_loss(model: Any) -> Any:
    """Its `loss_function`, if that is one of Transformers' cross-entropies."""
    if hasattr(model, "_loss_function") or model.loss_type is not None:
        function = model.loss_function
    else:  # The property would say the same, and log a warning that breaks a graph.
        function = loss_utils.LOSS_MAPPING["ForCausalLM"]
    return function if any(function is usual for usual in LOSSES) else None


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
