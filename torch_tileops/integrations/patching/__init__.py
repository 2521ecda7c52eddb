"""`patch` and `unpatch`. What they need is imported when they are first called."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from .report import Report

__all__ = ["patch", "unpatch"]

KINDS = ("norm", "mlp", "experts", "activation", "rope", "mask", "loss", "linear", "sample")

Names = str | Iterable[str] | None


def patch(
    model: torch.nn.Module,
    *,
    include: Names = None,
    exclude: Names = None,
    keep_logits: bool = False,
) -> "Report":
    """Make this one model use our ops, in place, and report what was replaced and what was left.

    Modules are recognised by what their `forward` computes. `include` and `exclude` name kinds of
    replacement: "norm", "mlp", "experts", "activation", "rope", "mask", "loss", "linear" and
    "sample".

    In training mode with labels the logits are computed only if something reads them, which must
    be before the weights change. With `keep_logits` they are computed at once. To change that
    setting, patch again.
    """
    from . import walk

    def named(names: Names) -> set[str]:
        listed = [names] if isinstance(names, str) else list(names or ())
        if unknown := [name for name in listed if name not in KINDS]:
            raise ValueError(f"patch takes {', '.join(KINDS)}, but got {unknown[0]!r}")
        return set(listed)

    kinds = named(KINDS if include is None else include) - named(exclude)
    return walk.patch(model, keep_logits, kinds)


def unpatch(model: torch.nn.Module) -> None:
    """Undo `patch`. Hooks, adapters and wrappers that were added since then stay."""
    from . import walk

    walk.unpatch(model)
