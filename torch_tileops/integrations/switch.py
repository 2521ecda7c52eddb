"""`enable` and `disable`, which send plain PyTorch calls to our kernels."""

import atexit
import contextlib
import re
import threading
from collections.abc import Collection, Iterable

import torch

from ..runtime import launcher, registry

Names = Iterable[str] | str | None

_lock = threading.Lock()
_installed: set[str] = set()
_chosen: frozenset[str] = frozenset()
"""Both hold the names of ATen overloads."""


def enable(
    include: Names = None, exclude: Names = None
) -> contextlib.AbstractContextManager[object]:
    """From now on, in every thread, serve plain calls such as `x.sum(1)` where our kernels win.

    `include` and `exclude` name ops, such as "softmax", or families, such as "reductions". In a
    `with` statement, the earlier choice comes back at the end of the block. The first call
    registers kernels with PyTorch, so no other thread may be running ops during it.
    """
    from .overrides import CHOICES

    def named(names: Names) -> set[str]:
        listed = [names] if isinstance(names, str) else list(names or ())
        if unknown := [name for name in listed if name not in CHOICES]:
            raise ValueError(f"enable takes {', '.join(sorted(CHOICES))}, but got {unknown[0]!r}")
        return {overload for name in listed for overload in CHOICES[name]}

    previous = _chosen
    _choose(named(CHOICES if include is None else include) - named(exclude))
    return _Restoring(previous)


def disable() -> None:
    """Undo `enable`."""
    _choose(())


class _Restoring(contextlib.AbstractContextManager[object]):
    def __init__(self, previous: Collection[str]) -> None:
        self._previous = previous

    def __exit__(self, *exception: object) -> None:
        _choose(self._previous)


def _choose(overloads: Collection[str]) -> None:
    """Kernels stay registered once they are, because removing one is not thread-safe either."""
    global _chosen
    with _lock:
        _chosen = frozenset(overloads)
        if not launcher.backend:
            return
        for name in _chosen - _installed:
            from .overrides import OVERRIDES

            if _has_atens_own_kernel(name):
                registry.override(OVERRIDES[name])
                _installed.add(name)
        for name in _installed:
            torch.ops._tileops.switch_override(name, name in _chosen)


def _has_atens_own_kernel(overload: str) -> bool:
    """Another library's could be withdrawn at any time, and leave ours nothing to decline to."""
    kernels = torch._C._dispatch_dump(f"aten::{overload}")
    return not re.search(rf"^{launcher.backend}: registered at (?!\S*/Register)", kernels, re.M)


atexit.register(disable)  # PyTorch may still run ops when Python can no longer plan them.
