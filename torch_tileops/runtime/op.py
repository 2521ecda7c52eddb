"""The declaration of an op, from which its registration, `explain` and the tests all derive."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .compat import hidden_from_dynamo, parse_schema
from .plan import Decline, Plan


class Gradient(NamedTuple):
    save: Callable[..., None]
    """`save(ctx, results, *args)` keeps what `backward` needs. `results` is always a tuple."""
    backward: Callable[..., Sequence[torch.Tensor | None]]
    """`backward(ctx, *grads)` returns the gradients of the leading arguments."""
    forward: Callable[..., tuple[Any, ...]] | None = None
    """Runs in the op's place, to return statistics for `save` after the op's own results."""
    applies: Callable[..., bool] | None = None
    """False for the arguments of a call that is declined and left to eager's own autograd."""
    is_pure: bool = False
    """These functions only call ops, and choose them by the arguments' geometry and numbers. They
    keep tensors by `save_for_backward` alone, and `backward` leaves `ctx` as it is. The launcher
    then notes the ops once for each geometry, and repeats them without Python."""


@dataclass(frozen=True, eq=False)
class Op:
    """One overload. Its callbacks get every argument of the schema, in order and by position."""

    schema: str
    planner: Callable[..., Plan | Decline]
    """`planner(target, *args)`, with tensors as `Geometry` and run-time scalars as `Scalar`."""
    routes: tuple[str, ...]
    aten: str | None = None
    """An ATen overload with the same arguments, which declined calls reach without Python."""
    reference: Callable[..., Any] | None = None
    """The op in eager PyTorch. By default, `aten`."""
    fake: Callable[..., Any] | None = None
    """By default, the reference."""
    gradient: Gradient | None = None
    """None if no result is differentiable."""
    run_time: tuple[str, ...] = ()
    """The scalar arguments whose values are kept out of the key."""
    autocast: Callable[..., Sequence[Any]] | None = None
    """Maps the arguments to those that the op takes under CUDA autocast."""
    decomposition: Callable[..., Any] | None = None
    """For an op that a compiler should fuse: the op in terms of ATen's, and of our fast ones."""
    steps: Callable[..., Any] | None = None
    """For an op that is a loop over other ops: runs in place of a plan, unseen by tracing."""
    takes_cpu_scalars: bool = False
    """A 0-d CPU tensor reaches the planner as a `Scalar`. Otherwise it has the call declined."""
    part_of: str | Callable[..., str] | None = None
    """For a private op: the public one under which it is counted, or a function that finds it."""
    flops: Callable[..., int] | None = None
    """For an op with matrix products: their operations, as `FlopCounterMode` counts them."""

    @functools.cached_property
    def overload_name(self) -> str:
        return self.schema.partition("(")[0]

    @functools.cached_property
    def name(self) -> str:
        return self.overload_name.partition(".")[0]

    @functools.cached_property
    def overload(self) -> Any:
        return find_overload(torch.ops.tileops, self.overload_name)

    @functools.cached_property
    def is_run_time(self) -> tuple[bool, ...]:
        return tuple(name in self.run_time for name, _, _ in self._formals)

    @functools.cached_property
    def is_random(self) -> bool:
        return any(name == "generator" for name, _, _ in self._formals)

    def counted_as(self, args: Sequence[Any]) -> str:
        return self.part_of(*args) if callable(self.part_of) else self.part_of or self.name

    def complete(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Every argument by position. The dispatcher leaves out those that equal their default."""
        rest = [kwargs.get(name, default) for name, default, _ in self._formals[len(args) :]]
        return (*args, *rest)

    def by_position(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` as the dispatcher calls it."""

        def kernel(*args: Any, **kwargs: Any) -> Any:
            return function(*self.complete(args, kwargs))

        return hidden_from_dynamo(kernel)

    def call(self, *args: Any) -> Any:
        return self._call(self.overload, args)

    def eager(self, *args: Any) -> Any:
        if self.reference is not None:
            return self.reference(*args)
        assert self.aten is not None
        return self._call(find_overload(torch.ops.aten, self.aten), args)

    def _call(self, overload: Any, args: Sequence[Any]) -> Any:
        pairs = zip(self._formals, args, strict=True)
        keywords = {name: value for (name, _, keyword_only), value in pairs if keyword_only}
        return overload(*args[: len(args) - len(keywords)], **keywords)

    @functools.cached_property
    def formal_schema(self) -> Any:
        return parse_schema(self.schema)

    @functools.cached_property
    def _formals(self) -> list[tuple[str, Any, bool]]:
        formals = self.formal_schema.arguments
        return [(formal.name, formal.default_value, formal.kwarg_only) for formal in formals]


@dataclass(frozen=True, eq=False, kw_only=True)
class Override(Op):
    """An ATen overload that our kernels serve under `enable`. Its planner gets ATen's arguments."""

    public_name: str
    """The name under which it is chosen and counted."""
    bumps_versions: bool = False
    """ATen's kernel counts its own writes. For most ops, a dispatch key above it does."""

    @functools.cached_property
    def name(self) -> str:
        return self.public_name

    @functools.cached_property
    def overload(self) -> Any:
        return find_overload(torch.ops.aten, self.overload_name)


class Deferred:
    """Stands for a module's functions, and imports it when one of them is first called.

    Planners are a third of the package, and would add that much to the time of its import.
    """

    def __init__(self, package: str, module: str) -> None:
        self._module = f"{package}.{module}"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def function(*args: Any, **kwargs: Any) -> Any:
            return getattr(_import_once(self._module), name)(*args, **kwargs)

        setattr(self, name, function)
        return function


_import_once = functools.cache(importlib.import_module)


def find_overload(namespace: Any, overload_name: str) -> Any:
    name, _, overload = overload_name.partition(".")
    return getattr(getattr(namespace, name), overload or "default")
