"""`patch` and `unpatch`. What they need is imported when they are first called."""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from .report import Report

__all__ = ["patch", "unpatch"]


def patch(model: torch.nn.Module, *, keep_logits: bool = False) -> "Report":
    """Make this one model use our ops, in place, and report what was replaced and what was left.

    That covers the norms and odd-sized `Linear` layers of `torch.nn`. In the Hugging Face families
    that it knows, it also covers their norms, the MLP's activation, RoPE and the loss.

    In training mode with labels the logits are computed only if something reads them, which must
    be before the weights change. With `keep_logits` they are computed at once. To change that
    setting, patch again.
    """
    from . import walk

    return walk.patch(model, keep_logits)


def unpatch(model: torch.nn.Module) -> None:
    """Undo `patch`. Hooks, adapters and wrappers that were added since then stay."""
    from . import walk

    walk.unpatch(model)
