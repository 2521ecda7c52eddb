"""The replacement for a language model's `forward`, which differs only when given labels.

It is the model's own code, run on a stand-in whose head returns `Pending` logits.
"""

import functools
import inspect
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F
from transformers.loss import loss_utils

from . import outputs, standins
from .binding import KEEP_LOGITS, Forward, Replacement, Unfit, is_as_shipped
from .code import calls_in, exchanged, is_global_in, names_in, rewrapped, source_of, tree_of
from .labels import Labels
from .pending import Pending
from .standins import StandIn

LOSSES = [f for f in (loss_utils.ForCausalLMLoss, loss_utils.ForMaskedLMLoss) if is_as_shipped(f)]
"""Some tools add their loss by replacing one."""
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
    children = [(n, child) for n, child in model.named_children() if n in names_in(cls.forward)]
    criteria = tuple((n,) for n, child in children if type(child) is nn.CrossEntropyLoss)
    if not (criteria or names_in(cls.forward) & CONSUMERS):
        raise Unfit("its forward does not call cross-entropy itself")
    for forward in (cls.forward, *forwards):
        if found := names_in(forward) & OBSTACLES:
            raise Unfit(f"the code around its head uses {min(found)}")
    if not any(_may_call(forward, names[-1]) for forward in (cls.forward, *forwards)):
        raise Unfit(f"it does not call its head, {path}, as a module")
    return _replacement(cls.forward, tuple(names), tuple(forwards), criteria)


def _may_call(forward: Any, name: str) -> bool:
    try:
        return any(called == name for called, _ in calls_in(tree_of(forward)))
    except Unfit:  # Its source is not installed.
        return name in names_in(forward)


@functools.cache
def _replacement(
    original: Forward, path: tuple[str, ...], forwards: Any, criteria: Any
) -> Replacement:
    inner = inspect.unwrap(original)
    source = source_of(inner)
    if is_global_in(inner, "CrossEntropyLoss"):
        inner = exchanged(inner, {"CrossEntropyLoss": _criterion})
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
        start = functools.partial(Pending, labels=labels)
        stand_in = _Model(self, path if is_fused else (), forwards, start)
        return outputs.finished(inner(stand_in, *args, **kwargs), with_recipe)

    with_labels = rewrapped(original, lambda _: on_stand_in)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
        if not isinstance(labels, Tensor) or not standins.are_plain(self, criteria):
            return original(self, *args, **kwargs)
        if uses_loss_function and not _usual_loss(self):
            return original(self, *args, **kwargs)
        return with_labels(self, *args, **kwargs)

    def op_of(model: Any) -> str:
        if uses_loss_function and not _usual_loss(model):
            raise Unfit("it has a loss_function of its own")
        return standins.op_of(model, path, has_fallback=uses_loss_function)

    bypasses = *standins.BYPASSED, (loss_utils, "fixed_cross_entropy"), (source, "CrossEntropyLoss")
    when_compiled = not (criteria or names_in(inner) & COMPILER_OBSTACLES)
    return Replacement("loss", forward, op_of, when_compiled, bypasses)


def _criterion(*args: Any, **options: Any) -> Forward:
    """`CrossEntropyLoss`, in a form that Dynamo lets take `Pending` logits."""
    if args or not is_dynamo_compiling():
        return nn.CrossEntropyLoss(*args, **options)
    return functools.partial(F.cross_entropy, **options)


class _Model(StandIn):
    @property
    def loss_function(self) -> Any:
        return functools.partial(_on_pending, _usual_loss(self._standing[0]))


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
