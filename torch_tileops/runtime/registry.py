"""Registers declared ops with PyTorch's dispatcher, and lays the launcher over them."""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import torch

from . import autograd, compat, counters, dispatch, launcher, modes, scripts, subclasses
from .op import Op, Override

OPS: dict[str, Op] = {}
"""By overload name, such as "sum" and "max.dim"."""
registration_lock = threading.RLock()
"""Held while an op is defined after import."""
on_trace: list[Callable[[], None]] = []
"""Called whenever `torch.compile` meets an op, which is before it looks into its caches."""

# Keys that CompositeExplicitAutograd does not cover.
OTHER_BACKENDS = ("NestedTensorCPU", "NestedTensorCUDA")
TRANSFORMS = ("FuncTorchDynamicLayerFrontMode", "Batched")
"""Those of `torch.func` and of batched gradients, which have rules for eager's ops alone."""

_library = torch.library.Library("tileops", "DEF")
_planners = torch.library.Library("_tileops_plan", "DEF")
_planners.define(scripts.BACKWARD_SCHEMA)
_planners.impl("backward", compat.hidden_from_dynamo(scripts.backward), "CompositeExplicitAutograd")

launcher.start()


def define(op: Op) -> Any:
    """Make `torch.ops.tileops.NAME` exist, and return the overload."""
    OPS[op.overload_name] = op
    modes.ROUTES.update(op.routes)
    random = [torch.Tag.nondeterministic_seeded] if op.is_random else []
    _library.define(op.schema, tags=(torch.Tag.pt2_compliant_tag, *random))

    def implement(key: str, kernel: Callable[..., Any]) -> None:
        _library.impl(op.overload_name, op.by_position(kernel), key)

    for key in ("CompositeExplicitAutograd", *OTHER_BACKENDS):
        implement(key, op.steps or (lambda *args: dispatch.fall_back(op, args)))
    implement("Autograd", autograd.kernel_for(op))
    for key in TRANSFORMS:
        implement(key, op.eager)
    if op.autocast:
        implement("AutocastCUDA", functools.partial(_call_under_autocast, op, op.autocast))
        implement("AutocastCPU", op.eager)
    subclasses.intercept(op, _library)
    fake = op.by_position(functools.partial(_fake, op))
    compat.register_fake(f"tileops::{op.overload_name}", fake, _library)
    if launcher.backend:
        bind(op)
    return op.overload


def bind(op: Op) -> None:
    """No other thread may be dispatching the op, so this is never left to its first call."""
    is_pure = bool(op.gradient and op.gradient.is_pure)
    if not op.steps:
        torch.ops._tileops.bind(op.overload_name, op.aten, launcher.backend, _offer_planner(op, ""))
    if is_pure:
        _offer(op, "forward_", scripts.FORWARD_RETURNS, scripts.forward)
    if is_pure or not op.steps:
        torch.ops._tileops.bind_gate(op.overload_name, launcher.backend, is_pure)


def bind_all() -> None:
    """For a launcher that was loaded after the ops were defined."""
    for op in OPS.values():
        bind(op)


def override(op: Override) -> None:
    """Put the launcher in front of an ATen kernel, switched off. As for `bind`, no other thread
    may be dispatching the op."""
    counters.in_launcher(op.name)
    run_time = _offer_planner(op, "aten_")
    options = launcher.backend, run_time, op.bumps_versions
    torch.ops._tileops.override_aten(op.overload_name, op.name, *options)


def _offer_planner(op: Op, prefix: str) -> int:
    """Let the launcher call the planner. Returns a bit for each run-time argument."""
    _offer(op, prefix, "int[]", _words_for)
    return sum(flag << position for position, flag in enumerate(op.is_run_time))


def _words_for(op: Op, *args: Any) -> list[int]:
    return dispatch.words_for(op, args)


@functools.cache  # An op may be bound for a second kind of device.
def _offer(op: Op, prefix: str, returns: str, function: Callable[..., Any]) -> None:
    """Let the launcher call `function(op, *args)`."""
    signature = re.sub(r"\(\w!\)", "", op.schema.rpartition("->")[0])
    _planners.define(f"{prefix}{signature}-> {returns}")
    kernel = op.by_position(functools.partial(function, op))
    _planners.impl(prefix + op.overload_name, kernel, "CompositeExplicitAutograd")


def _fake(op: Op, *args: Any) -> Any:
    if compat.is_being_compiled():
        for hook in on_trace:
            hook()
        if op.is_random:
            compat.keep_calls_apart(op.overload)
    return (op.fake or op.eager)(*args)


def _call_under_autocast(op: Op, rule: Callable[..., Any], *args: Any) -> Any:
    with compat.without_autocast():
        return op.call(*rule(*args))
