"""The replacement for a causal language model's `forward`, which differs only when given labels."""

import inspect
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.loss import loss_utils
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from ... import functions as ops
from .binding import KEEP_LOGITS, Replacement, Unfit, is_as_shipped, is_watched
from .labels import Labels
from .logits import Recipe, capped
from .outputs import WITH_RECIPE

LINEAR_FORWARD, LINEAR, LOSS = (
    function if is_as_shipped(function) else None
    for function in (nn.Linear.forward, F.linear, loss_utils.ForCausalLMLoss)
)
"""As they were shipped. Some tools add their adapter or their loss by replacing one."""
BYPASSED = (loss_utils, "fixed_cross_entropy"), (F, "cross_entropy")


class Head(NamedTuple):
    """How a family gets from its inputs to its logits."""

    body: str = "model"
    """The attribute that holds the decoder."""
    softcap: str | None = None
    """The field of the config that caps the logits."""
    output: type = CausalLMOutputWithPast


def causal_lm(cls: Any, head: Head) -> Replacement:
    original = cls.forward
    positional = tuple(inspect.signature(original).parameters)[1:-1]
    labels_at = positional.index("labels")

    source = sys.modules[cls.__module__]

    @can_return_tuple
    def with_labels(self: Any, **inputs: Any) -> Any:
        return _with_labels(self, head, source, **inputs)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
        if labels is None or len(args) > len(positional) or not _has_usual_loss(self):
            return original(self, *args, **kwargs)
        return with_labels(self, **{positional[i]: arg for i, arg in enumerate(args)}, **kwargs)

    return Replacement(forward, _op_of, when_compiled=True, bypasses=BYPASSED)


def _op_of(model: Any) -> str:
    if not _has_usual_loss(model):
        raise Unfit("it has a loss_function of its own")
    if getattr(model, KEEP_LOGITS, False):
        return "cross_entropy"
    if not _is_plain(model.lm_head):
        return "cross_entropy, for as long as lm_head has a hook, an adapter or sharding"
    return "linear_cross_entropy"


def _has_usual_loss(model: Any) -> bool:
    if hasattr(model, "_loss_function") or model.loss_type is not None:
        return model.loss_function is LOSS
    # The property would say the same, and log a warning that breaks a graph.
    return loss_utils.LOSS_MAPPING["ForCausalLM"] is LOSS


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


def _with_labels(
    model: Any,
    head: Head,
    source: Any,
    /,
    labels: Tensor,
    logits_to_keep: int | Tensor = 0,
    **inputs: Any,
) -> Any:
    fuses = model.training and not getattr(model, KEEP_LOGITS, False)
    targets = Labels(labels, inputs.get("shift_labels"), inputs.get("ignore_index", -100))
    if fuses:
        targets.start_counting()
    body = getattr(model, head.body)(**inputs, return_dict=True)
    keep = getattr(source, "slice_logits_to_keep", _keep_tokens)
    hidden = keep(body.last_hidden_state, logits_to_keep)

    items = inputs.get("num_items_in_batch")
    softcap = getattr(model.config, head.softcap) if head.softcap else None
    options: dict[str, Any] = {
        "ignore_index": targets.ignore_index,
        "reduction": "mean" if items is None else "sum",
        "out_dtype": torch.float32,
    }

    # Only now, since the body's hooks may have gathered or sharded a tied weight.
    linear, output = model.lm_head, head.output
    if fuses and _is_plain(linear) and type(hidden) is Tensor:
        rows, classes = targets.without_ignored(hidden.flatten(0, -2))
        loss = ops.linear_cross_entropy(
            rows, linear.weight, classes, linear_bias=linear.bias, softcap=softcap, **options
        )
        logits: Any = Recipe(hidden, linear, softcap)
        if torch.compiler.is_dynamo_compiling():
            output = WITH_RECIPE[output]
        else:
            logits = logits.deferred()
    else:
        logits = capped(linear(hidden), softcap)
        loss = ops.cross_entropy(logits.flatten(0, -2), targets.flat.to(logits.device), **options)
    if items is not None:
        loss = loss / (items.to(loss.device) if isinstance(items, Tensor) else items)
    fields = {name: value for name, value in body.items() if name != "last_hidden_state"}
    return output({"loss": loss, "logits": logits, **fields})


def _keep_tokens(hidden: Tensor, kept: int | Tensor) -> Tensor:
    return hidden[:, slice(-kept, None) if isinstance(kept, int) else kept, :]
