"""The replacement for a `forward` of the user's that passes a `Linear`'s logits to cross-entropy.

It is the module's own code, run on a stand-in whose head returns `Pending` logits.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ...runtime import compat
from . import outputs, standins
from .binding import Forward, Replacement, Unfit
from .flow import Flow, flow_of
from .labels import Labels
from .pending import Pending, computed


def replacement_for(module: nn.Module) -> Replacement | None:
    flow = flow_of(module)
    return flow and _replacement(type(module).forward, flow)


@functools.cache
def _replacement(original: Forward, flow: Flow) -> Replacement:
    name, criteria = ".".join(flow.head), [path for path in flow.criteria if path]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_traced = not is_dynamo_compiling() and (
            compat.is_transformed() or torch.jit.is_tracing()
        )
        if not self.training or is_traced or not standins.are_plain(self, criteria):
            return original(self, *args, **kwargs)
        labels = Labels(None)  # The code may make any targets of them, so none are counted ahead.
        stand_in = standins.StandIn(self, flow.head, (), functools.partial(_pending, labels))
        output = original(stand_in, *args, **kwargs)
        # A training loop may well read the logits after its optimizer's step.
        reader = functools.partial(outputs.for_reader, copies_weights=True)
        return outputs.with_tensors(output, reader if labels.have_loss else computed)

    def op_of(model: Any) -> str:
        head = model.get_submodule(name)
        if head.out_features <= head.in_features:
            raise Unfit(f"the logits of {name} are no larger than its input, so nothing is gained")
        return standins.op_of(model, flow.head, has_fallback=False)

    # A graph would compute returned logits beside the loss, and Dynamo's rule for the class takes
    # only tensors.
    when_compiled = not (flow.returns_logits or flow.criteria)
    return Replacement("loss", forward, op_of, when_compiled, standins.BYPASSED)


def _pending(labels: Labels, rows: Tensor, head: nn.Linear) -> Pending:
    """With a copy of the rows, which the code may change in place before it takes the loss."""
    return Pending(rows.clone(), head, labels)
