"""Methods in a module's `__dict__` that do not keep it alive, and that follow it into copies.

A method bound to the module itself would make a cycle, which holds the weights until the next
`gc.collect()`. It would also make a shallow copy run on the original's weights.
"""

import copy
import copyreg
import functools
import operator
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from ...runtime.compat import REPLICATE

COPYING = ("__reduce_ex__", REPLICATE)
"""The methods through which modules are copied. Both are looked up in the instance first."""
FORWARDS = ("forward", "_old_forward", "_original_forward")
"""Where Accelerate moves a method when it wraps one."""
PROCESSORS = "_get_logits_processor"
"""The method of a model of Transformers that prepares the choice of tokens in `generate`."""


class Handle:
    """Stands for a module as the `self` of a method."""

    def __init__(self, module: nn.Module) -> None:
        self.kind, self.state = type(module), vars(module)
        release = functools.partial(_release, self.state, (*FORWARDS, PROCESSORS, *COPYING))
        self.reference = weakref.ref(module, release)

    def module(self) -> Any:
        module = self.reference()
        if module is None:  # Someone has kept the method alone, and with it all of the state.
            module = object.__new__(self.kind)
            vars(module).update(self.state)
        return module

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        return Handle(copy.deepcopy(self.module(), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.module()], 0)


def bind(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """`function` gets a `Handle` as its `self`, or the module if another tool binds it again."""
    handle = Handle(module)
    methods: dict[str, Any] = {name: function} | dict(
        zip(COPYING, (_reduce, _replicate), strict=True)
    )
    vars(module).update({key: MethodType(each, handle) for key, each in methods.items()})


def _release(state: dict[str, Any], names: tuple[str, ...], _: Any) -> None:
    """It reads no global, since it may run while the interpreter clears them."""
    for name in names:
        state.pop(name, None)


def bound_to(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """The functions that `bind` has put in the place of its methods."""
    methods: dict[str, Any] = {name: vars(module).get(name) for name in ("forward", PROCESSORS)}
    return {n: m.__func__ for n, m in methods.items() if type(getattr(m, "__self__", 0)) is Handle}


class _Maker:
    """Makes the empty copy of a patched module. In a pickle it is what makes an unpatched one."""

    def __init__(self, make: Callable[[], nn.Module], functions: dict[str, Any]) -> None:
        self.make, self.functions = make, functions

    def __call__(self) -> nn.Module:
        module = self.make()
        for name, function in self.functions.items():
            bind(module, name, function)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.make,)


def _reduce(handle: Handle, protocol: int) -> tuple[Any, ...]:
    module = handle.module()
    kind: Any = type(module)
    make, args, state, *rest = kind.__reduce_ex__(module, max(protocol, 2))
    if make is not vars(copyreg)["__newobj__"] or not isinstance(state, dict):
        return make, args, state, *rest
    functions = bound_to(module)
    state = {name: value for name, value in state.items() if name not in (*COPYING, *functions)}
    if functions:
        make, args = _Maker(functools.partial(make, *args), functions), ()
    return make, args, state, *rest


def _replicate(handle: Handle) -> nn.Module:
    module = handle.module()
    replica = getattr(type(module), REPLICATE)(module)
    for name in COPYING:
        del vars(replica)[name]
    for name, function in bound_to(module).items():
        bind(replica, name, function)
    return replica
