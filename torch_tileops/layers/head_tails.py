"""Heads that leave out the ignored tokens at their end.

A compiled graph cannot have a shape that depends on the labels. So the head's op keeps its shapes,
waits for the position of the last token that counts, and fills the rest with zeros.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import heads
from .heads import TILE_ROWS, Call


def can_be_read(x: Tensor | None) -> bool:
    """Whether the host may wait for its values."""
    if type(x) is not Tensor:
        return False
    return x.is_cpu or (x.is_cuda and not torch.cuda.is_current_stream_capturing())


class _Front(Call):
    """The first tokens of a call. It leaves the same work to the backward as the whole would."""

    def __init__(self, whole: Call, count: int) -> None:
        self.whole = whole
        self.with_rows = whole.head.with_rows.union(own[0] for own in whole.head.products)
        args = [x[:count] if i in self.with_rows else x for i, x in enumerate(whole.args)]
        super().__init__(whole.head, args, whole.wanted)

    @property
    def is_one_chunk(self) -> bool:
        return self.whole.is_one_chunk

    def logits(self, product: int, tokens: int) -> Tensor:
        return super().logits(product, self.whole.tokens if self.is_one_chunk else tokens)[:tokens]

    def keeps_logits(self, position: int) -> bool:
        """In the place of this argument's gradient."""
        return self.is_one_chunk and any(position == own[1] for own in self.head.products)

    def padded(self, y: Tensor) -> Tensor:
        return torch.cat([y, y.new_zeros(self.whole.tokens - self.tokens, *y.shape[1:])])

    def whole_logits(self, front: Tensor) -> Tensor:
        logits = front.as_strided((self.whole.tokens, self.classes), front.stride())
        logits[self.tokens :] = 0  # A backward that is captured in a CUDA graph reads them all.
        return logits


def _front_of(call: Call) -> _Front | None:
    """None if every token is computed, as it is for a backward that makes the logits again."""
    if not call.head.ignoring or call.tokens <= TILE_ROWS or (call.wanted and not call.joint):
        return None
    target, ignore_index = (call.args[i] for i in call.head.ignoring)
    if not can_be_read(target):
        return None
    counted = (target.cpu() != ignore_index).nonzero()
    count = (int(counted[-1]) // TILE_ROWS + 1) * TILE_ROWS if len(counted) else TILE_ROWS
    return _Front(call, count) if count < call.tokens else None


def forward(call: Call) -> list[Tensor]:
    """`heads.forward`."""
    if not (front := _front_of(call)):
        return heads.forward(call)
    found, count = heads.forward(front), len(call.head.body.outputs)
    results = list(map(front.padded, found[:count]))
    for i, y in zip(call.wanted, found[count:], strict=True):
        if front.keeps_logits(i):
            y = front.whole_logits(y)
        results.append(front.padded(y) if i in front.with_rows else y)
    return results


def backward(
    call: Call, kept: Sequence[Tensor], grads: Sequence[Tensor | None], consumes: bool
) -> list[Tensor]:
    """`heads.backward`, which has a product left only after a single chunk."""
    if not call.only_scales and (front := _front_of(call)):
        pairs = zip(call.wanted, kept, strict=True)
        call, kept = front, [y[: front.tokens] if front.keeps_logits(i) else y for i, y in pairs]
    return heads.backward(call, kept, grads, consumes)
