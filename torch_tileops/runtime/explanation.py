"""Plans a call without running it."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from . import compat, dispatch, geometry, kernels
from .geometry import Gpu
from .op import Op
from .plan import Decline, Plan
from .registry import OPS

NONE: Mapping[str, Op] = MappingProxyType({})


class Explanation:
    """How a call would run."""

    def __init__(self, op: str, answer: Plan | Decline, arch: int) -> None:
        self._op, self._arch = op, arch
        self._plan = answer if isinstance(answer, Plan) else None
        self.route: str | None = answer.route if isinstance(answer, Plan) else None
        self.reason: str | None = answer.reason if isinstance(answer, Decline) else None

    def ptx(self) -> str:
        """The PTX of the call's kernels, compiled if need be."""
        if self._plan is None:
            raise ValueError(f"{self._op} runs no kernel here: {self.reason}")
        specs = dict.fromkeys(launch.kernel for launch in self._plan.launches)
        return "\n".join(
            kernels.binary(spec, self._arch, self._op.removeprefix("tileops.")).ptx
            for spec in specs
        )

    def __repr__(self) -> str:
        if self._plan is None:
            return f"{self._op}: declined: {self.reason}"
        lines = [f"{self._op}: route {self.route} on sm_{self._arch}"]
        for launch in self._plan.launches:
            line = f"  tileops_{launch.kernel.name}: {launch.grid} x {launch.block} threads"
            lines.append(line + (f" in clusters of {launch.cluster}" if launch.cluster > 1 else ""))
        scratch = sum(math.prod(b.shape) * b.dtype.itemsize for b in self._plan.scratch if b)
        return "\n".join([*lines, f"  scratch: {scratch} bytes"])


class Unfused(Exception):
    """Raised while a call is explained, by a fused function that would run as plain PyTorch."""


def is_explaining() -> bool:
    return any(isinstance(mode, _StopAtFirstOp) for mode in compat.dispatch_modes())


class _Reached(Exception):
    def __init__(self, op: Op, args: tuple[Any, ...]) -> None:
        self.op, self.arguments = op, args


class _StopAtFirstOp(compat.DispatchMode):
    def __init__(self, overrides: Mapping[str, Op]) -> None:
        super().__init__()
        self.overrides = overrides

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        namespace, _, name = func.name().partition("::")
        op = {"tileops": OPS, "aten": self.overrides}.get(namespace, {}).get(name)
        if op is None:
            return func(*args, **(kwargs or {}))
        raise _Reached(op, op.complete(args, kwargs or {}))


def first_op(
    call: Callable[[], object], overrides: Mapping[str, Op] = NONE
) -> tuple[Op, tuple[Any, ...]] | None:
    """The first of our ops that `call` reaches, and its arguments. The op does not run."""
    try:
        with torch.no_grad(), _StopAtFirstOp(overrides):
            call()
    except _Reached as reached:
        return reached.op, reached.arguments
    return None


def explain_call(
    name: str, call: Callable[[], object], arch: str | None, overrides: Mapping[str, Op] = NONE
) -> Explanation:
    gpu: Gpu | None = None if arch is None else geometry.typical_gpu(arch)
    try:
        reached = first_op(call, overrides)
    except Unfused as reason:
        return Explanation(name, Decline(str(reason)), 0)
    if reached is None:
        return Explanation(name, Decline("PyTorch answers this call without a kernel of ours"), 0)
    op, args = reached
    answer = dispatch.plan_call(op, args, gpu)
    if gpu is None and isinstance(answer, Plan):
        gpu = geometry.installed_gpu(dispatch.device_of(geometry.tensors_in(args)).index or 0)
    return Explanation(name, answer, gpu.arch if gpu else 0)
