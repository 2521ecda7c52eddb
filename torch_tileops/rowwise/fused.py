"""Declares the ops of a `Fusion`: the forward, and as gradients are asked for, their backward."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..expr import row_autodiff
from ..expr.evaluate import as_returned, evaluate_fusion
from ..expr.fusion import Fusion, Port, Size
from ..expr.row_autodiff import Share
from ..runtime import store
from ..runtime.geometry import Geometry, Scalar, Target
from ..runtime.layout import dense_strides
from ..runtime.op import Deferred, Gradient, Op
from ..runtime.plan import Decline, Plan
from ..runtime.registry import OPS, define, registration_lock
from . import ROUTES, groups
from .problem import Number, Problem, Site

Overwrites = tuple[tuple[int, int], ...]
"""Results that are not returned, each with the argument that it is written to."""
_groups = Deferred(groups.__name__, "problem")


def declare(
    label: str,
    fusion: Fusion,
    are_tensors: Sequence[bool],
    kernel: str = "",
    overwrites: Overwrites = (),
) -> Op:
    """The op takes the fusion's arguments, and then the frame. With a `kernel`, which then ends its
    kernels' names, it is a part of another op and has no gradient."""
    digest = store.fingerprint([repr((fusion, tuple(are_tensors), kernel, overwrites)).encode()])
    name = f"_{label}_{digest[:16]}"
    with registration_lock:
        if name not in OPS:
            formals = [
                f"{'Tensor' if is_tensor else 'Scalar'} x{i}"
                for i, is_tensor in enumerate(are_tensors)
            ]
            for letter, (_, i) in zip(string.ascii_lowercase, overwrites, strict=False):
                formals[i] = f"Tensor({letter}!) x{i}"
            returns = ", ".join(["Tensor"] * (len(fusion.orders) - len(overwrites)))
            define(
                Op(
                    f"{name}({', '.join(formals)}, int[] frame) -> ({returns})",
                    functools.partial(
                        _plan, label + kernel.replace("_forward", ""), fusion, overwrites
                    ),
                    groups.ROUTES if fusion.group_axes else ROUTES,
                    reference=functools.partial(_evaluate, fusion, overwrites),
                    gradient=None if kernel else _Derived(label, fusion, are_tensors).gradient,
                    run_time=tuple(
                        [f"x{i}" for i, is_tensor in enumerate(are_tensors) if not is_tensor]
                    ),
                    takes_cpu_scalars=True,
                    part_of=label,
                )
            )
    return OPS[name]


def _evaluate(fusion: Fusion, overwrites: Overwrites, *args: Any) -> Any:
    results = dict(enumerate(evaluate_fusion(fusion, args[:-1], args[-1])))
    for result, argument in overwrites:
        args[argument].copy_(results.pop(result))
    return as_returned(list(results.values())) if results else None


def _plan(
    name: str, fusion: Fusion, overwrites: Overwrites, target: Target, *args: Any
) -> Plan | Decline:
    frame = tuple(args[-1])
    problem: Any = Problem(name, frame, fusion.outer_axes, fusion.rank)
    if fusion.group_axes:
        problem = _groups.FusedProblem(name, frame)

    def site(port: Port, x: Geometry, address: Any) -> Site:
        strides = [0] * fusion.rank
        for axes, stride in zip(port.dims, x.strides, strict=True):
            for axis in reversed(axes):
                strides[axis], stride = stride, stride * frame[axis]
        dim, number, parts = port.part
        offset = number and number * x.shape[dim] // parts * x.strides[dim]
        address += offset * x.dtype.itemsize
        found = problem.site("a tensor", address, x.dtype, x.start + offset, tuple(strides))
        return found if fusion.group_axes or fusion.runs_along_row(port) else found._replace(step=1)

    inputs: list[Any] = []
    for port, dtype in zip(fusion.inputs, fusion.dtypes, strict=True):
        x: Any = port if isinstance(port, Size) else args[port.position]
        if isinstance(x, Scalar):
            x = (
                Number(x.as_float64, torch.float64)
                if dtype.is_floating_point
                else Number(x.as_int64, torch.int64)
            )
        elif isinstance(port, Port):
            if (list(x.shape), x.dtype) != (port.shape(frame), dtype):
                return Decline("a tensor's shape or dtype is not what was traced")
            x = site(port, x, x.address)
        inputs.append(x)

    outputs, results = [], {}
    for port, value in zip(fusion.outputs, fusion.expression.outputs, strict=True):
        if port.position in dict(overwrites):
            x = args[dict(overwrites)[port.position]]
            outputs.append(site(port, x, x.address))
            continue
        shape = tuple(port.shape(frame))
        y = Geometry(
            shape, dense_strides(shape, fusion.orders[port.position]), fusion.types[value].dtype
        )
        if port.position not in results:
            results[port.position] = problem.allocate(shape, y.dtype, y.strides)
        outputs.append(site(port, y, results[port.position]))
    return problem.planned(target, fusion, inputs, outputs, len(results))


class _Derived:
    """What it declares for a choice of gradients, it looks up without hashing the fusion again."""

    def __init__(self, label: str, fusion: Fusion, are_tensors: Sequence[bool]) -> None:
        self.label, self.fusion, self.are_tensors = label, fusion, are_tensors
        self.gradient = Gradient(self.save, self.backward, self.forward, is_pure=True)
        self.for_wanted = functools.cache(self._for_wanted)
        self.for_seeds = functools.cache(self._for_seeds)

    def _for_wanted(self, wanted: tuple[int, ...]) -> tuple[Any, list[int], list[int]]:
        """The forward that saves, the arguments to keep, and the results that have no gradient."""
        fusion, seeds = self.fusion, tuple(range(len(self.fusion.outputs)))
        has_gradient = row_autodiff.differentiable_outputs(fusion, wanted)
        saving = declare(
            self.label, row_autodiff.with_saved(fusion, wanted), self.are_tensors, "_forward"
        )
        reads = row_autodiff.backward_of(fusion, wanted, seeds, False).reads
        kept = [i for source, i in reads if source == "argument"]
        return saving.overload, kept, [i for i in seeds if not has_gradient[i]]

    def _for_seeds(self, wanted: tuple[int, ...], seeds: tuple[int, ...]) -> tuple[Any, Any]:
        backward = row_autodiff.backward_of(self.fusion, wanted, seeds)
        are_tensors = [source != "argument" or self.are_tensors[i] for source, i in backward.reads]
        op = backward.shares and declare(self.label, backward.fusion, are_tensors, "_backward")
        return backward, op and op.overload

    def forward(self, *args: Any) -> Any:
        wanted = [
            i for i, is_tensor in enumerate(self.are_tensors) if is_tensor and args[i].requires_grad
        ]
        return self.for_wanted(tuple(wanted))[0](*args)

    def save(self, ctx: Any, results: tuple[Tensor, ...], *args: Any) -> None:
        ctx.wanted = tuple([i for i, is_needed in enumerate(ctx.needs_input_grad) if is_needed])
        _, kept, constant = self.for_wanted(ctx.wanted)
        ctx.frame, ctx.numbers = args[-1], {i: args[i] for i in kept if not self.are_tensors[i]}
        ctx.kept = [i for i in kept if self.are_tensors[i]]
        ctx.save_for_backward(*[args[i] for i in ctx.kept], *results[len(self.fusion.outputs) :])
        ctx.mark_non_differentiable(*[results[i] for i in constant])
        ctx.set_materialize_grads(False)

    def backward(self, ctx: Any, *grads: Tensor | None) -> list[Tensor | None]:
        seeds, tensors = tuple([i for i, g in enumerate(grads) if g is not None]), ctx.saved_tensors
        arguments = dict(zip(ctx.kept, tensors, strict=False)) | ctx.numbers
        known = {"argument": arguments, "saved": tensors[len(ctx.kept) :], "grad": grads}
        backward, op = self.for_seeds(ctx.wanted, seeds)
        if not op:
            return []
        if torch.is_grad_enabled():
            backward = row_autodiff.backward_of(self.fusion, ctx.wanted, seeds, False)
        operands = [known[source][i] for source, i in backward.reads]
        if torch.is_grad_enabled():
            results = evaluate_fusion(backward.fusion, operands, ctx.frame)
        else:
            results = op(*operands, ctx.frame)
            results = list(results) if isinstance(results, tuple) else [results]
        found: list[Tensor | None] = [None] * len(self.are_tensors)
        for share, result in zip(backward.shares, results, strict=True):
            result = _placed(share, result, ctx.frame) if share.port else result
            so_far = found[share.position]
            found[share.position] = result if so_far is None else so_far + result
        return found


def _placed(share: Share, result: Tensor, frame: Sequence[int]) -> Tensor:
    """The rare gradient that no kernel sums or lays out as its argument is."""
    assert share.port
    _, dims, (dim, number, parts) = share.port
    missing = [axis for axis in range(result.dim()) if axis not in share.port.axes]
    shape = [math.prod([frame[axis] for axis in own]) for own in dims]
    result = (result.sum(missing) if missing else result).reshape(shape)
    if parts == 1:
        return result
    before, after = number * shape[dim], (parts - number - 1) * shape[dim]
    return torch.nn.functional.pad(result, [0, 0] * (len(shape) - dim - 1) + [before, after])
