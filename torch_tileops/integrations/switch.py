"""`enable` and `disable`, which send plain PyTorch calls to our kernels."""

import atexit
import contextlib
import re
import threading
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ..runtime import compat, launcher, registry

Names = Iterable[str] | str | None


@dataclass(eq=False)
class _Choice:
    overloads: frozenset[str]
    switch: "weakref.ref[_Switch] | None" = None
    is_open: bool = False
    """It is that of a `with` block which has not ended."""


_lock = threading.Lock()
_history = [_Choice(frozenset())]
"""The last one holds. Earlier ones are kept while the end of a block can bring them back."""
_installed: set[str] = set()
_taken: set[str] = set()
"""The ATen overloads that we stand in front of, and those that other code had replaced."""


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

    switch = _Switch(frozenset(named(CHOICES if include is None else include) - named(exclude)))
    _add(switch.choice)
    return switch


def disable() -> None:
    """Undo `enable`."""
    _add(_Choice(frozenset()))


def chosen() -> frozenset[str]:
    """The ATen overloads that are switched on."""
    return _history[-1].overloads


class _Switch(contextlib.AbstractContextManager[object]):
    """Blocks may end in any order, as those of different threads do."""

    def __init__(self, overloads: frozenset[str]) -> None:
        self.choice = _Choice(overloads, weakref.ref(self))

    def __enter__(self) -> object:
        with _lock:
            self.choice.is_open = True
            if self.choice not in _history:  # Another block has ended since it was made.
                _history.append(self.choice)
                _apply()
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            if self.choice in _history:
                at = _history.index(self.choice)
                del _history[at]
                while at < len(_history) and not _history[at].is_open:  # Made inside the block.
                    del _history[at]
                _apply()


def _add(choice: _Choice) -> None:
    with _lock:
        _history.append(choice)
        for at in reversed(range(1, len(_history) - 1)):
            pair = _history[at : at + 2]
            if not any(each.switch and each.switch() for each in pair):
                del _history[at]
        _apply()


def _apply() -> None:
    """Kernels stay registered once they are, because removing one is not thread-safe either."""
    if not launcher.backend:
        return
    wanted = chosen() - _installed - _taken
    # A dry run may be on the CPU, for which some of them do not exist.
    if new := {name for name in wanted if compat.has_kernel(f"aten::{name}", launcher.backend)}:
        from .overrides import OVERRIDES

        for name in new:
            if _has_atens_own_kernel(name):
                registry.override(OVERRIDES[name])
                _installed.add(name)
        if taken := new - _installed:
            _taken.update(taken)
            warnings.warn(
                f"tileops.enable leaves {', '.join(sorted(taken))} alone: PyTorch or another "
                "library has replaced ATen's kernel. tileops' own functions still serve them.",
                stacklevel=4,
            )
    for name in _installed:
        torch.ops._tileops.switch_override(name, name in chosen())


def _has_atens_own_kernel(overload: str) -> bool:
    """Another library's could be withdrawn at any time, and leave ours nothing to decline to."""
    kernels = compat.registrations_of(f"aten::{overload}")
    return not re.search(rf"^{launcher.backend}: registered at (?!\S*/Register)", kernels, re.M)


atexit.register(disable)  # PyTorch may still run ops when Python can no longer plan them.
