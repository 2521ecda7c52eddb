"""`fuse` and `pointwise`: on each call, find the op that was made for such a call, and run it."""

import functools
import inspect
import re
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

from .expr import is_being_traced, tracers
from .runtime.compat import is_fx_tracing, is_jit_tracing
from .runtime.op import Deferred

MAX_READERS, MAX_ENTRIES = 32, 1024
"""Of one function: patterns of arguments and outside values, and shapes for each. The oldest go."""

P = ParamSpec("P")
R = TypeVar("R")

_fusing = Deferred(__package__, "fusing")


def fuse(function: Callable[P, R]) -> Callable[P, R]:
    """Run a function of rows, written in plain PyTorch, as one kernel each way.

    It may use elementwise operations, reductions over the last dimensions, and what is made of
    them, such as softmax, the norms and the losses. The result is that of the plain function. A
    call that cannot be fused runs as the plain function, and `explain` says why.
    """
    return _decorated(function, "fuse")


def pointwise(function: Callable[P, R]) -> Callable[P, R]:
    """`fuse` for a function that must be elementwise. Anything else raises a `TypeError`."""
    return _decorated(function, "pointwise")


class Cache:
    """What has been made of one function."""

    def __init__(self, function: Callable[..., Any], form: str) -> None:
        self.function, self.form = function, form
        name = getattr(function, "__name__", type(function).__name__)
        self.name = re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")[:40] or "function"
        self.readers: list[tuple[Callable[..., Any], dict[Any, Any], Any]] = []
        """Each checks a call and gives its key, and has an entry for each key that it has seen."""
        self._lock = threading.Lock()

    def add(self, reader: Any, args: Any, kwargs: Any, entry: Any) -> None:
        identity = reader.identity
        with self._lock:
            same = [each for each in self.readers if each[2] == identity]
            own = same[0] if same else (reader.compiled(), {}, identity)
            self.readers = [own, *[each for each in self.readers if each is not own]][:MAX_READERS]
            if found := own[0](args, kwargs):
                if len(own[1]) >= MAX_ENTRIES:
                    del own[1][next(iter(own[1]))]
                own[1][found[0]] = entry


def _decorated(function: Callable[P, R], form: str) -> Callable[P, R]:
    if not callable(function):
        raise TypeError(f"tileops.{form} takes a function, but got {function!r}")
    if is_dynamo_compiling():
        return function
    cache = Cache(function, form)

    def fused(*args: Any, **kwargs: Any) -> Any:
        # While Dynamo traces, no op can be defined. Inductor fuses the steps itself.
        if is_dynamo_compiling() or (tracers and is_being_traced()):
            return function(*args, **kwargs)
        # A recorded graph may be saved, and the op of a fused function exists only in this process.
        if is_jit_tracing() or is_fx_tracing():
            return function(*args, **kwargs)
        for read, entries, _ in cache.readers:
            found = read(args, kwargs)
            if found and (entry := entries.get(found[0])):
                return entry(args, kwargs, *found[1])
        return _fusing.first_call(cache, args, kwargs)

    # Dynamo counts recompilations by code object, so each function gets its own.
    fused.__code__ = fused.__code__.replace(co_name=cache.name)
    vars(fused)["is_fused"] = True
    return functools.update_wrapper(
        fused, function, updated=["__dict__"] * inspect.isfunction(function)
    )
