"""The process-wide mode, and the `TILEOPS_` variables that set up a process."""

import contextlib
import logging
import os
import threading
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch

from . import launcher

NAMES = ("auto", "force", "eager")
ROUTES: set[str] = set()
"""Those of every declared op."""

log = logging.getLogger("torch_tileops")


class Declined(RuntimeError):
    """No kernel can serve a call that was made in `force` mode."""

    __module__ = "torch_tileops"


class Mode(NamedTuple):
    name: str
    route: str | None = None


def _checked(what: str, value: str, valid: Collection[str]) -> str:
    if value not in valid:
        raise ValueError(f"{what} must be one of {', '.join(valid)}, but got {value!r}")
    return value


def _from_environment(variable: str, valid: tuple[str, ...]) -> str:
    return _checked(variable, os.environ.get(variable) or valid[0], valid)


current = Mode(_from_environment("TILEOPS_MODE", NAMES))
_key_words = {current: 0}
_blocks: dict[object, Mode] = {None: current}
_lock = threading.RLock()

if _from_environment("TILEOPS_LOG", ("0", "1")) == "1":
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)


def mode(name: str, route: str | None = None) -> contextlib.AbstractContextManager[None]:
    """Choose, for every thread, what runs the ops inside a `with` block.

    "auto" runs a kernel unless eager is faster. "force" runs one wherever one is able to, and
    otherwise raises `Declined`. "eager" runs none. Ops that have the named `route` take it or
    decline; other ops are not affected by it.
    """
    _checked("mode", name, NAMES)
    if route is not None:
        _checked("route", route, sorted(ROUTES))
    return _using(Mode(name, route))


def key_word(mode: Mode) -> int:
    """What stands for a mode in the launcher's keys."""
    return _key_words[mode]


@contextlib.contextmanager
def _using(wanted: Mode) -> Iterator[None]:
    """Blocks of different threads may end in any order. The latest that is still open holds."""
    block = object()
    with _lock:
        _blocks[block] = wanted
        _switch()
    try:
        yield
    finally:
        with _lock:
            del _blocks[block]
            _switch()


def _switch() -> None:
    global current
    wanted = next(reversed(_blocks.values()))
    word = _key_words.setdefault(wanted, len(_key_words))
    current = wanted
    if launcher.backend:
        torch.ops._tileops.set_mode(word)
