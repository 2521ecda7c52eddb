"""`tileops.explain`, which finds an op by its public name."""

import contextlib
from collections.abc import Callable
from typing import Any

from . import functions
from .runtime.explanation import Explanation, Unfused, explain_call, first_op

NAMES = [name for name in dir(functions) if not name.startswith("_")]


def explain(
    op: str | Callable[..., Any], /, *args: Any, arch: str | None = None, **kwargs: Any
) -> Explanation:
    """Say how `tileops.<op>(*args, **kwargs)` would run in the current mode, without running it.

    `op` may also be a function: one of ours, a fused one, or one of PyTorch's, which is explained
    as it would run under `enable()`. Given an `arch` such as "sm_90", it plans for a
    typical card of that architecture, and the tensors may be on any device, "meta" included.
    """
    if callable(op):
        is_ours: Any = True
        name, call = getattr(op, "__name__", type(op).__name__), lambda: op(*args, **kwargs)
        with contextlib.suppress(Unfused):
            is_ours = "tileops" in str(getattr(op, "__module__", "")) or first_op(call)
        if is_ours:
            return explain_call(f"tileops.{name}", call, arch, is_whole=hasattr(op, "is_fused"))
        from .integrations.overrides import OVERRIDES

        return explain_call(f"{name} under tileops.enable()", call, arch, OVERRIDES)
    if op not in NAMES:
        raise ValueError(f"op must be one of {', '.join(NAMES)}, but got {op!r}")
    return explain_call(f"tileops.{op}", lambda: getattr(functions, op)(*args, **kwargs), arch)
