"""A causal loss's targets, and which tokens it need not look at."""

import torch
from torch import Tensor

TILE = 128
"""Tokens are kept in multiples of the products' tile, which also bounds the number of shapes."""
MOST_KEPT = 0.9
"""Beyond this share, gathering the tokens and scattering their gradient eats much of the gain."""


class Labels:
    """Fine-tuning ignores the prompts and the padding, whose logits nothing needs.

    Leaving them out takes their number on the host. It is sent there before the decoder is
    launched and read afterwards, so the GPU has work while the host waits.
    """

    def __init__(self, labels: Tensor, shifted: Tensor | None, ignore_index: int) -> None:
        if shifted is None:
            shifted = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        self.flat = shifted.reshape(-1)
        self.ignore_index = ignore_index
        self._count: Tensor | None = None
        self._arrival: torch.cuda.Event | None = None

    def start_counting(self) -> None:
        flat = self.flat
        if torch.compiler.is_compiling() or type(flat) is not Tensor or len(flat) <= TILE:
            return
        if flat.is_cpu or (flat.is_cuda and not torch.cuda.is_current_stream_capturing()):
            self._count = (flat != self.ignore_index).sum().to("cpu", non_blocking=True)
            if flat.is_cuda:
                self._arrival = torch.cuda.current_stream(flat.device).record_event()

    def without_ignored(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens' rows and targets, less most of those that are ignored."""
        flat = self.flat.to(rows.device)
        if self._count is None or len(rows) != len(flat):
            return rows, flat
        if self._arrival is not None:
            self._arrival.synchronize()
        count = (int(self._count) // TILE + 1) * TILE
        if count > MOST_KEPT * len(flat):
            return rows, flat
        kept = (flat == self.ignore_index).argsort(stable=True)[:count]
        return rows.index_select(0, kept), flat[kept]
