"""Plans a call without running it."""

import math
from collections.abc import Callable, Mapping, Sequence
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
    """How a call would run. If it takes several ops, `route` and `reason` are the first one's."""

    def __init__(self, op: str, answers: Sequence[Plan | Decline], arch: int) -> None:
        self._op, self._answers, self._arch, first = op, answers, arch, answers[0]
        self.route: str | None = first.route if isinstance(first, Plan) else None
        self.reason: str | None = first.reason if isinstance(first, Decline) else None

    def ptx(self) -> str:
        """The PTX of the call's kernels, compiled if need be."""
        plans = [plan for plan in self._answers if isinstance(plan, Plan)]
        if not plans:
            raise ValueError(f"{self._op} runs no kernel here: {self.reason}")
        specs = dict.fromkeys(launch.kernel for plan in plans for launch in plan.launches)
        return "\n".join(
            kernels.binary(spec, self._arch, self._op.removeprefix("tileops.")).ptx
            for spec in specs
        )

    def __repr__(self) -> str:
        return f"{self._op}: " + "\nthen: ".join(map(self._described, self._answers))

    def _described(self, plan: Plan | Decline) -> str:
        if isinstance(plan, Decline):
            return f"declined: {plan.reason}"
        lines = [f"route {plan.route} on sm_{self._arch}"]
        for launch in plan.launches:
            line = f"  tileops_{launch.kernel.name}: {launch.grid} x {launch.block} threads"
            lines.append(line + (f" in clusters of {launch.cluster}" if launch.cluster > 1 else ""))
        scratch = sum(math.prod(b.shape) * b.dtype.itemsize for b in plan.scratch if b)
        return "\n".join([*lines, f"  scratch: {scratch} bytes"])


class Unfused(Exception):
    """Raised while a call is explained, by a fused function that would run as plain PyTorch."""


def is_explaining() -> bool:
    return any(isinstance(mode, _StopAtFirstOp | _NoteEveryOp) for mode in compat.dispatch_modes())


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


class _NoteEveryOp(compat.DispatchMode):
    def __init__(self, enters_loops: bool) -> None:
        super().__init__()
        self.enters_loops = enters_loops
        self.reached: list[tuple[Op, tuple[Any, ...]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        namespace, _, name = func.name().partition("::")
        if namespace != "tileops":
            return func(*args, **(kwargs or {}))
        op = OPS[name]
        complete = compat.tree_map_only(
            torch.Tensor, _without_data, op.complete(args, kwargs or {})
        )
        if op.steps and self.enters_loops:
            with self:
                return op.steps(*complete)
        self.reached.append((op, complete))
        return op.call(*complete)


def _without_data(x: torch.Tensor) -> torch.Tensor:
    if x.is_meta or (x.is_cpu and not x.dim()):
        return x
    memory = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype, device="meta")
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def every_op(call: Callable[[], object], enters_loops: bool) -> list[tuple[Op, tuple[Any, ...]]]:
    """All of our ops that `call` reaches. They get meta tensors, and give meta tensors back."""
    with torch.no_grad(), _NoteEveryOp(enters_loops) as noted:
        call()
    return noted.reached


def explain_call(
    name: str,
    call: Callable[[], object],
    arch: str | None,
    overrides: Mapping[str, Op] = NONE,
    is_whole: bool = False,
) -> Explanation:
    """If `is_whole`, the call does nothing but call ops, and all of them are explained."""
    gpu: Gpu | None = None if arch is None else geometry.typical_gpu(arch)
    try:
        reached = first_op(call, overrides)
    except Unfused as reason:
        return Explanation(name, [Decline(str(reason))], 0)
    if reached is None:
        return Explanation(name, [Decline("PyTorch answers this call without a kernel of ours")], 0)
    answers = [dispatch.plan_call(*reached, gpu)]
    gpu = gpu or dispatch.gpu_of(dispatch.device_of(geometry.tensors_in(reached[1])))
    if gpu and is_whole:
        answers += [dispatch.plan_call(*each, gpu) for each in every_op(call, False)[1:]]
    return Explanation(name, answers, gpu.arch if gpu else 0)
