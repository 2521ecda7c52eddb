"""Runs a fused function's graphs on the CPU, and compares a fused function with the plain one."""

import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_tileops as tileops
from torch_tileops import fusing
from torch_tileops.expr import evaluate, stages
from torch_tileops.expr.graph import needed_for
from torch_tileops.expr.operations import REDUCERS
from torch_tileops.rowwise import fused
from torch_tileops.rowwise.params import TABLE
from torch_tileops.rowwise.schedule import Schedule, schedule_of

from .accuracy import assert_accurate, to_float64


@contextlib.contextmanager
def evaluating():
    """On the CPU too, a function is traced, differentiated and staged. The evaluator runs that."""

    def staged(fusion, args, frame):
        if torch.is_grad_enabled():
            return evaluate.evaluate_fusion(fusion, args, frame)
        if not fusion.group_axes:
            check_rounds(fusion)
        simple = fusion._replace(expression=stages.simplified(fusion))
        return evaluate.evaluate_fusion(simple, args, frame)

    everywhere = mock.patch.object(fusing, "has_kernels", lambda _: True)
    with everywhere, mock.patch.object(fused, "evaluate_fusion", staged):
        yield


def check_rounds(fusion):
    """Every reduction is made once, in a round after those that it depends on, from inputs
    that are loaded whole."""
    numbers = tuple(None if hasattr(port, "dims") else torch.float32 for port in fusion.inputs)
    schedule = schedule_of(fusion, numbers, 90)
    assert isinstance(schedule, Schedule), schedule
    expression, done = schedule.formula.expression, []
    reducers = {value for value, node in expression.numbered() if node.op in REDUCERS}
    gathers = {value for value, node in expression.numbered() if node.op == "gather"}
    tables = {operand.value for _, operand in schedule.inputs if operand.role == TABLE}
    for folds in schedule.rounds:
        operands = [operand for fold in folds for operand in fold.operands]
        assert reducers & needed_for(expression, operands) <= set(done)
        assert not tables & needed_for(expression, operands, reducers | gathers)
        done += [value for fold in folds for value in fold.values]
    assert sorted(done) == sorted(reducers)


def with_gradients(function, *args):
    """The results, and the gradients of the arguments for fixed gradients of theirs."""
    results = [y for y in tree_leaves(function(*args)) if y is not None]
    outputs = [y for y in results if y.requires_grad]
    inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not outputs:
        return tuple(results)
    weights = [(torch.arange(y.numel()) * 5 % 11 - 4).view(y.shape).to(y) / 4 for y in outputs]
    return *results, *torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


def check_fused(function, *args, decorator=tileops.fuse, slack=0):
    """`slack` is in roundings of float32 at a result's largest value, for those of few elements."""
    with mock.patch.object(fusing, "_unfused", wraps=fusing._unfused) as unfused:
        ours = with_gradients(decorator(function), *args)
    assert not unfused.called, unfused.call_args.args[1]
    eager = with_gradients(function, *args)
    truth = with_gradients(in_float64(function), *to_float64(args))
    for got, peer, exact in zip(ours, eager, truth, strict=True):
        assert (got.dtype, got.shape, got.requires_grad) == (
            peer.dtype,
            peer.shape,
            peer.requires_grad,
        )
        if slack and got.is_floating_point() and got.numel():
            noise = slack * 2.0**-23 * max(exact.nan_to_num(0, 0, 0).abs().max().item(), 1)
            got = torch.where((got - exact).abs() <= noise, exact.to(got.dtype), got)
        assert_accurate(got, peer, exact)


class _Widening(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
            func = torch.Tensor.double
        args, kwargs = tree_map(
            lambda x: to_float64(x) if type(x) is torch.dtype else x, (args, kwargs)
        )
        return func(*args, **(kwargs or {}))


def in_float64(function):
    """Its own casts to floats give float64 too."""

    def widened(*args):
        with _Widening(), tileops.mode("auto"):
            return function(*args)

    return widened
