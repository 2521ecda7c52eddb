"""What happens in Python when the launcher has no plan for a call, or the plan is a decline."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import compat, counters, dry_run, geometry, kernels, launcher, modes, wire
from .geometry import Geometry, Gpu, Target
from .modes import Declined, Mode, log
from .op import Op
from .plan import Decline, Plan

OLDEST_ARCH = 80
SHOWN = 4
"""The tensors of a list that the log describes."""
REFUSED_LATE = (
    "a number is complex or out of range, or the GPU has no room for the scratch or the launch"
)
"""What the launcher finds out by itself, on a call that has a plan."""
NO_MODE = -1
"""The launcher does not remember an answer for this mode, so it asks again on every call."""


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU for which calls on `device` are planned, or None if no kernel runs there."""
    if device.type.upper() != launcher.backend:
        return None
    if dry_run.current and dry_run.current.gpus:
        return dry_run.current.gpus[0]
    return geometry.installed_gpu(device.index or 0)


def plan_call(
    op: Op, args: Sequence[Any], gpu: Gpu | None = None, mode: Mode | None = None
) -> Plan | Decline:
    """By default for the GPU that holds the tensors, and in the current mode."""
    args = geometry.plain(list(args))
    tensors = geometry.tensors_in(args)
    return _plan(op, args, tensors, device_of(tensors), gpu, mode or modes.current)


def _plan(
    op: Op,
    args: Sequence[Any],
    tensors: Sequence[torch.Tensor],
    device: torch.device,
    gpu: Gpu | None,
    mode: Mode,
) -> Plan | Decline:
    if mode.name == "eager":
        return Decline("the mode is 'eager'")
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return Decline("only dense, strided tensors are served")
        if tensor.device != device and not (
            op.takes_cpu_scalars and tensor.is_cpu and tensor.dim() == 0
        ):
            return Decline("the tensors are on different devices")
    gpu = gpu or gpu_of(device)
    if gpu is None:
        if device.type == "cuda" and not launcher.backend:
            return Decline(launcher.absence)
        return Decline(f"the tensors are on {device}, and kernels run on CUDA devices")
    if gpu.arch < OLDEST_ARCH:
        return Decline(f"the GPU is sm_{gpu.arch}, and kernels need sm_{OLDEST_ARCH} or later")
    target = Target(gpu, mode.name == "force", mode.route if mode.route in op.routes else None)
    try:
        return op.planner(target, *geometry.describe(args, op.is_run_time, device))
    except OverflowError:
        return Decline("a number does not fit float32")


def words_for(op: Op, args: Sequence[Any]) -> list[int]:
    """The launcher's question on a key that it has not seen.

    The answer starts with the mode that it holds for, which another thread may have just changed.
    """
    mode = modes.current
    answer = _prepare(op, args, mode)
    if answer is dry_run.NOTED:  # As if forced, so that `fall_back` gets the call, and not ATen.
        return [NO_MODE, *wire.no_plan(True, counters.in_launcher(op.counted_as(args)))]
    if isinstance(answer, Decline):
        _report(op, args, f"declined: {answer.reason}")
        words = wire.no_plan(mode.name == "force", counters.in_launcher(op.counted_as(args)))
    else:
        route, words = answer
        _report(op, args, f"route {route}")
    return [modes.key_word(mode), *words]


def fall_back(op: Op, args: Sequence[Any]) -> Any:
    """Run a call in eager, as every call on the CPU is."""
    force = modes.current.name == "force"
    reason = ""
    if force or dry_run.current or log.isEnabledFor(logging.INFO):
        complex_scalar = any(isinstance(arg, complex) for arg in args)
        answer = None if complex_scalar else _prepare(op, args, modes.current)
        if answer is dry_run.NOTED:
            with dry_run.unseen(), compat.without_autocast():
                return op.eager(*args)
        reason = answer.reason if isinstance(answer, Decline) else REFUSED_LATE
        _report(op, args, f"declined: {reason}")
    if force and op.formal_schema.is_mutable:
        args = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
    # Autocast has been applied. A second pass could give another dtype than a served call has.
    with compat.without_autocast():
        return run_declined(op.counted_as(args), reason, lambda: op.eager(*args))


def run_declined(name: str, reason: str, eager: Callable[[], Any]) -> Any:
    """In `force` mode too, eager goes first: a bad argument raises what eager raises."""
    result = eager()
    if not torch.compiler.is_compiling():
        counters.declines[name] += 1
        if modes.current.name == "force":
            raise Declined(f"tileops.{name} has no kernel for this call: {reason}")
    return result


def _prepare(
    op: Op, args: Sequence[Any], mode: Mode, gpu: Gpu | None = None
) -> tuple[str, list[int]] | Decline:
    """Plan a call and load its kernels. Returns the route and the launcher's words."""
    if dry_run.is_unseen():
        return dry_run.NOTED
    args = geometry.plain(list(args))
    tensors = geometry.tensors_in(args)
    device = device_of(tensors)
    if dry_run.current and (own := gpu_of(device)):
        return dry_run.current.note(lambda each: _plan(op, args, tensors, device, each, mode), own)
    plan = _plan(op, args, tensors, device, gpu, mode)
    if isinstance(plan, Decline):
        return plan
    index, name = device.index or 0, op.counted_as(args)
    gpu = geometry.installed_gpu(index)
    try:
        loaded = [kernels.kernel(launch.kernel, gpu, index, name) for launch in plan.launches]
        for launch, kernel in zip(plan.launches, loaded, strict=True):
            if launch.cluster > 1 and not kernel.fits(index, launch):
                return _prepare(op, args, mode, gpu._replace(max_cluster=launch.cluster // 2))
        is_forced = mode.name == "force"
        return plan.route, wire.encode(plan, loaded, is_forced, counters.in_launcher(name))
    except (kernels.Unavailable, OverflowError) as error:
        return Decline(str(error))


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    for tensor in tensors:
        if not tensor.is_cpu:
            return tensor.device
    return tensors[0].device


def _report(op: Op, args: Sequence[Any], outcome: str) -> None:
    if log.isEnabledFor(logging.INFO):
        shown = [_show(arg, run_time) for arg, run_time in zip(args, op.is_run_time, strict=True)]
        _log_once(f"tileops.{op.overload_name}({', '.join(shown)}): {outcome}")


@functools.lru_cache(maxsize=4096)
def _log_once(line: str) -> None:
    log.info(line)


def _show(arg: Any, run_time: bool) -> str:
    if isinstance(arg, list) and geometry.tensors_in(arg):
        more = [f"and {len(arg) - SHOWN} more"] if len(arg) > SHOWN else []
        return f"[{', '.join([_show(x, run_time) for x in arg[:SHOWN]] + more)}]"
    if not isinstance(arg, torch.Tensor):
        return type(arg).__name__ if run_time else repr(arg)
    if arg.layout is not torch.strided or arg.is_nested:
        return f"{arg.dtype} {arg.layout}"
    seen: Geometry = geometry.geometry_of(geometry.plain(arg))
    return f"{seen.dtype}{list(seen.shape)} strides {list(seen.strides)} +{seen.misalignment}B"
