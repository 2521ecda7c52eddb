"""`tileops.explain`, which finds an op by its public name."""

from typing import Any

import torch_tileops

from .runtime.explanation import Explanation, explain_call

NOT_OPS = ("Declined", "explain", "mode", "stats")


def explain(op: str, /, *args: Any, arch: str | None = None, **kwargs: Any) -> Explanation:
    """Say how `tileops.<op>(*args, **kwargs)` would run in the current mode, without running it.

    Given an `arch` such as "sm_90", it plans for a typical card of that architecture, and the
    tensors may be on any device, "meta" included.
    """
    names = [name for name in torch_tileops.__all__ if name not in NOT_OPS]
    if op not in names:
        raise ValueError(f"op must be one of {', '.join(names)}, but got {op!r}")
    return explain_call(op, lambda: getattr(torch_tileops, op)(*args, **kwargs), arch)
