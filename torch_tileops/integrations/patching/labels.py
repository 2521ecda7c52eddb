"""Which tokens a loss need not look at."""

import torch
from torch import Tensor

TILE = 128
"""Tokens are kept in multiples of the products' tile, which also bounds the number of shapes."""
MOST_KEPT = 0.9
"""Beyond this share, gathering the tokens and scattering their gradient eats much of the gain."""


class Labels:
    """Fine-tuning ignores the prompts and the padding, whose logits nothing needs.

    Leaving them out takes their number on the host. It is sent there before the decoder is
    launched and read afterwards, so the GPU has work while the host waits. A model may shift or
    drop labels in between, so the number is an upper bound.
    """

    def __init__(self, labels: Tensor | None, ignore_index: int = -100) -> None:
        self.have_loss = False
        """Whether a fused loss has taken them."""
        self._total, self._ignore_index = 0 if labels is None else labels.numel(), ignore_index
        self._count: Tensor | None = None
        self._arrival: torch.cuda.Event | None = None
        if torch.compiler.is_compiling() or type(labels) is not Tensor or self._total <= TILE:
            return
        if labels.is_cpu or (labels.is_cuda and not torch.cuda.is_current_stream_capturing()):
            self._count = (labels != ignore_index).sum().to("cpu", non_blocking=True)
            if labels.is_cuda:
                self._arrival = torch.cuda.current_stream(labels.device).record_event()

    def without_ignored(
        self, rows: Tensor, target: Tensor, ignore_index: int
    ) -> tuple[Tensor, Tensor]:
        """The tokens' rows and targets, less most of those that are ignored."""
        if self._count is None or ignore_index != self._ignore_index:
            return rows, target
        if target.shape != rows.shape[:1] or len(target) > self._total:
            return rows, target
        if self._arrival is not None:
            self._arrival.synchronize()
        count = (int(self._count) // TILE + 1) * TILE
        if count > MOST_KEPT * len(target):
            return rows, target
        kept = (target == ignore_index).argsort(stable=True)[:count]
        return rows.index_select(0, kept), target[kept]
