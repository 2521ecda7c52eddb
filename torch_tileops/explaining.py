"""`tileops.explain`, which finds an op by its public name."""

from collections.abc import Callable
from typing import Any

from . import functions
from .runtime.explanation import Explanation, explain_call

NAMES = [name for name in dir(functions) if not name.startswith("_")]


def explain(
    op: str | Callable[..., Any], /, *args: Any, arch: str | None = None, **kwargs: Any
) -> Explanation:
    """Say how `tileops.<op>(*args, **kwargs)` would run in the current mode, without running it.

    `op` may also be a `pointwise` function. Given an `arch` such as "sm_90", it plans for a
    typical card of that architecture, and the tensors may be on any device, "meta" included.
    """
    if callable(op):
        return explain_call(op.__name__, lambda: op(*args, **kwargs), arch)
    if op not in NAMES:
        raise ValueError(f"op must be one of {', '.join(NAMES)}, but got {op!r}")
    return explain_call(op, lambda: getattr(functions, op)(*args, **kwargs), arch)
