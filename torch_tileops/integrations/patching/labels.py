"""Which tokens a loss need not look at."""

import torch
from torch import Tensor

from ...layers.head_tails import can_be_read
from ...layers.heads import TILE_ROWS

MOST_KEPT = 0.9
"""Beyond this share, gathering the tokens and scattering their gradient eats much of the gain."""


class Labels:
    """Fine-tuning ignores the prompts and the padding, whose logits nothing needs.

    Leaving them out takes their number on the host. It is sent there before the decoder is
    launched and read afterwards, so the GPU has work while the host waits. A model may shift or
    drop labels in between, so the number is an upper bound.

    A compiled graph keeps its shapes. It moves those tokens to the end, where the head's op stops.
    """

    def __init__(self, labels: Tensor | None, ignore_index: int = -100) -> None:
        self.have_loss = False
        """Whether a fused loss has taken them."""
        self.is_compiled = labels is not None and torch.compiler.is_compiling()
        self._total, self._ignore_index = 0 if labels is None else labels.numel(), ignore_index
        self._count: Tensor | None = None
        self._arrival: torch.cuda.Event | None = None
        if labels is None or self.is_compiled:
            return
        if self._total > TILE_ROWS and can_be_read(labels):
            self._count = (labels != ignore_index).sum().to("cpu", non_blocking=True)
            if labels.is_cuda:
                self._arrival = torch.cuda.current_stream(labels.device).record_event()

    def without_ignored(
        self, rows: Tensor, target: Tensor, ignore_index: int
    ) -> tuple[Tensor, Tensor]:
        """The tokens' rows and targets, less most of those that are ignored."""
        if target.shape != rows.shape[:1] or type(target) is not Tensor:
            return rows, target
        count = None if self.is_compiled else self._kept_of(len(target), ignore_index)
        if count is None and not self.is_compiled:
            return rows, target
        kept = (target == ignore_index).argsort(stable=True)[:count]
        return rows.index_select(0, kept), target[kept]

    def _kept_of(self, tokens: int, ignore_index: int) -> int | None:
        """In whole tiles, which also bounds the number of shapes. None if all of them are."""
        if self._count is None or ignore_index != self._ignore_index or tokens > self._total:
            return None
        if self._arrival is not None:
            self._arrival.synchronize()
        count = (int(self._count) // TILE_ROWS + 1) * TILE_ROWS
        return None if count > MOST_KEPT * tokens else count
