"""Gives one module another `forward`, and takes it away again.

The new `forward` is a method in the instance's `__dict__`, so the class, the parameters and the
hooks stay as they are. A wrapper that is put around it later keeps it for good, which is why it
looks at a flag on every call.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from ...expr import is_being_traced
from ...runtime.compat import has_hooks
from . import handles
from .handles import Handle

Forward = Callable[..., Any]
Name = tuple[Any, str]
"""A Python module, a class or None for the patched module's class, and one of its attributes."""

PATCHED = "_tileops_patched"
KEEP_LOGITS = "_tileops_keep_logits"
SHIPPERS = ("torch", "transformers", "kernels")
_SWITCHES: dict[int, tuple[Any, ...]] = {}
"""What each of our `forward`s chooses between. From the closure of a method in an instance,
Dynamo 2.11 would take these without guards, and misread the classes among them."""


class Replacement(NamedTuple):
    """What stands in for one class's `forward`."""

    kind: str
    """One of `KINDS`."""
    forward: Forward
    op: Callable[[Any], str]
    """Names the op that a module will use. Raises `Unfit` if the module is better left alone."""
    when_compiled: bool = False
    """Otherwise `torch.compile` sees the original, which it can fuse with its neighbours."""
    bypasses: tuple[Name, ...] = ()
    """What the original calls and this does not. If a tool replaces one, the original runs."""
    absorbs: str | None = None
    """The child whose work it does."""


class Unfit(Exception):
    """Why a module is left alone."""


def install(module: nn.Module, replacement: Replacement) -> None:
    state, slot, original = vars(module), _slot(module), type(module).forward
    if replacement.bypasses and not _is_its_own(type(module)):
        raise Unfit("other code has replaced or wrapped its class's forward")
    bypassed = as_shipped((owner or type(module), name) for owner, name in replacement.bypasses)
    if not _is_wrapped(module, slot):
        handles.bind(module, slot, _switching(original, replacement, bypassed))
    elif PATCHED not in state:
        raise Unfit("its forward is wrapped; patch the model before wrapping it")
    state[PATCHED] = True


def _is_its_own(cls: Any) -> bool:
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    source = getattr(cls.forward, "__globals__", {}).get("__name__")
    is_bare = not hasattr(cls.forward, "__wrapped__")
    return is_as_shipped(cls.forward) or (is_bare and source == owner.__module__)


def as_shipped(names: Iterable[Name]) -> tuple[tuple[Any, str, Any], ...]:
    """Each of the names that exists, with its value."""
    found = tuple((owner, n, getattr(owner, n)) for owner, n in names if hasattr(owner, n))
    for _, name, function in found:
        if not is_as_shipped(function):
            raise Unfit(f"other code has replaced {name}")
    return found


def remove(module: nn.Module) -> None:
    state, slot = vars(module), _slot(module)
    if PATCHED not in state:
        return
    for name in (KEEP_LOGITS, *handles.COPYING):
        state.pop(name, None)
    if _is_wrapped(module, slot):
        state[PATCHED] = False
        return
    del state[PATCHED]
    if slot == "forward":
        state.pop(slot, None)
    else:
        state[slot] = MethodType(type(module).forward, module)


def install_sampling(module: nn.Module, function: Forward) -> None:
    if handles.PROCESSORS in vars(module):
        raise Unfit(f"other code has replaced its {handles.PROCESSORS}")
    handles.bind(module, handles.PROCESSORS, function)


def remove_sampling(module: nn.Module) -> None:
    if handles.PROCESSORS in handles.bound_to(module):
        copying = () if vars(module).get(PATCHED) else handles.COPYING
        for name in (handles.PROCESSORS, *copying):
            vars(module).pop(name, None)


def is_watched(module: nn.Module) -> bool:
    """Whether calling this module does more than its class's `forward`, or ours."""
    return has_hooks(module) or _is_wrapped(module, "forward")


def _slot(module: nn.Module) -> str:
    """Under Accelerate's device hooks, the real `forward` has another name."""
    return "_old_forward" if {"_hf_hook", "_old_forward"} <= vars(module).keys() else "forward"


def _is_wrapped(module: nn.Module, slot: str) -> bool:
    if slot not in module.__dict__:
        return False
    method = module.__dict__[slot]
    if not isinstance(method, MethodType):
        return True
    # `functools.wraps` copies attributes, so the mark of our functions is a link to themselves.
    function = method.__func__
    return function is not type(module).forward and getattr(function, "ours", None) is not function


def is_as_shipped(function: Any) -> bool:
    """Whether this function, and all that it wraps, is PyTorch's or Hugging Face's own."""
    if isinstance(function, BuiltinFunctionType):
        return True
    if isinstance(function, type):
        return function.__module__.partition(".")[0] in SHIPPERS
    if isinstance(function, nn.Module):  # The `kernels` package makes one of a function.
        inner = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        return is_as_shipped(type(function).forward) and is_as_shipped(inner)
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    inner = getattr(function, "__wrapped__", None)
    return package in SHIPPERS and (inner is None or is_as_shipped(inner))


@functools.cache
def _switching(original: Forward, replacement: Replacement, bypassed: tuple[Any, ...]) -> Forward:
    switch = original, replacement.forward, replacement.when_compiled, bypassed
    key = id(switch)
    _SWITCHES[key] = switch

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if type(self) is Handle:
            self = self.module()
        original, faster, when_compiled, bypassed = _SWITCHES[key]
        current = type(self).forward  # Other tools swap a module's class, or its forward.
        if current is original and getattr(self, PATCHED, False):
            if when_compiled if is_dynamo_compiling() else not is_being_traced():
                for owner, name, function in bypassed:
                    if getattr(owner, name) is not function:
                        break
                else:
                    return faster(self, *args, **kwargs)
        return current(self, *args, **kwargs)

    # Dynamo limits the compiles of each code object, so every class gets its own.
    forward.__code__ = forward.__code__.replace(co_qualname=original.__qualname__)
    forward.__doc__ = original.__doc__
    # With `__wrapped__` instead, Accelerate would strip this function along with its own wrappers.
    vars(forward).update(__signature__=inspect.signature(original), ours=forward)
    return forward
