"""Chooses the calls in a Dynamo graph that our kernels take from Inductor."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.nn import functional as F

from .. import functions
from ..gemm.params import VECTOR
from ..primitives.hardware import VECTOR_BYTES
from ..runtime import dispatch, geometry
from ..runtime.dispatch import gpu_of
from ..runtime.explanation import first_op
from ..runtime.plan import Plan
from . import graphs, regions

LONG_ROW, LONG_ODD_ROW = 32768, 8192
"""From these lengths on, Inductor reads a row twice, or reads it without vectors."""
FEW_ROWS = 64
"""Inductor gives a row of a softmax to one CTA, so that these leave half of a GPU idle."""
CACHED_BYTES = 2**24
"""An input of up to this size passes through the L2, for the price of one more launch."""

SOFTMAXES = ("softmax", "log_softmax")
SLOW_WHEN_FUSED = (*SOFTMAXES, "argmax", "argmin", "logsumexp", "cross_entropy")
"""On few rows, Inductor is several launches behind on these, whatever it fuses with them."""
PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm")
REDUCTIONS = (
    "sum nansum mean amax amin aminmax max min argmax argmin var std var_mean std_mean logsumexp"
).split()

_SHARED = (*REDUCTIONS, *SOFTMAXES, *PRODUCTS[1:], "topk", "cumsum")
NAMES: dict[Any, str] = {
    **{name: name for name in _SHARED},  # The target of a method call is its name.
    **{getattr(torch, name): name for name in _SHARED},
    **{getattr(F, name): name for name in (*SOFTMAXES, "cross_entropy", "linear")},
    torch.linalg.vector_norm: "vector_norm",
    operator.matmul: "matmul",
}


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b`, where `b` is a matrix, or both are batches of them."""
    return functions.linear(a, b.t()) if b.dim() == 2 else functions.bmm(a, b)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: matmul if name == "matmul" else getattr(functions, name) for name in NAMES.values()
}


class Call(NamedTuple):
    """A node, spelled as a call of one of `FUNCTIONS`."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def rewrite(module: GraphModule) -> list[str]:
    """Changes the graph in place, and describes each change."""
    lines: list[Any] = regions.rewrite(module, gpu_of)
    lines += [_take(node, call) for node in list(module.graph.nodes) if (call := _as_call(node))]
    module.recompile()
    return [line for line in lines if line]


def _as_call(node: Node) -> Call | None:
    name = NAMES.get(node.target) if graphs.name_of(node) else None
    args, kwargs = node.args, dict(node.kwargs)
    if name is None or not args or graphs.value_of(args[0]) is None or "out" in kwargs:
        return None
    if node.target in (F.softmax, F.log_softmax):  # These have an argument before `dtype`.
        kwargs.update(zip(("dim", "_stacklevel", "dtype"), args[1:], strict=False))
        kwargs.pop("_stacklevel", None)
        args = args[:1]
    return Call(name, args, kwargs)


def _take(node: Node, call: Call) -> str | None:
    """Point the node at our function if its kernel would win, and then describe the change."""
    first = call.args[0]
    cast = _absorbable_cast(node, call)
    narrow = cast and graphs.widened_operand(cast)
    dtypes = {}
    if narrow:
        keyword = "out_dtype" if call.name == "cross_entropy" else "dtype"
        call.kwargs[keyword] = call.kwargs.get(keyword) or torch.float32
        dtypes[first] = narrow.meta["example_value"].dtype
    elif call.name in PRODUCTS:  # As autocast will make them.
        dtypes = dict.fromkeys(node.all_input_nodes, node.meta["example_value"].dtype)

    planned = _plan(call, dtypes)
    if planned is None:
        return None
    plan, tensors = planned
    if call.name in PRODUCTS:
        wins = _is_odd_sized(plan, tensors)
    elif call.name == "topk":
        wins = True  # Inductor calls ATen's.
    elif call.name == "cumsum":
        wins = _wins_on_scan(node, plan, tensors[0])
    else:
        wins = _wins_on_rows(node, call.name, narrow or first, cast, plan, tensors[0])
    if not wins:
        return None

    node.op, node.target = "call_function", FUNCTIONS[call.name]
    node.args, node.kwargs = call.args, call.kwargs
    if cast and narrow:
        cast.replace_all_uses_with(narrow)
        node.graph.erase_node(cast)
    shapes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors)
    return f"{node.name} = tileops.{call.name}({shapes}): route {plan.route}"


def _absorbable_cast(node: Node, call: Call) -> Node | None:
    """A conversion to float32 that only this call reads. The kernel can do it while loading."""
    if call.name != "cross_entropy" and (call.name not in SOFTMAXES or len(call.args) > 2):
        return None
    cast = graphs.source_of(call.args[0])
    narrow = graphs.widened_operand(cast)
    if not narrow or list(graphs.readers_of(cast)) != [node]:
        return None
    step = cast.next
    while step is not node:
        if not graphs.leaves_alone(step, narrow):
            return None
        step = step.next
    return cast


def _plan(call: Call, dtypes: dict[Node, torch.dtype]) -> tuple[Plan, list[torch.Tensor]] | None:
    """For the sizes that the graph was traced with. It adds no guard on them."""
    gpu = gpu_of(call.args[0].meta["example_value"].device)

    def example(node: Node) -> Any:
        x = graphs.example_of(node)
        return x.detach().to(dtypes.get(node, x.dtype)) if isinstance(x, torch.Tensor) else x

    if gpu is None:
        return None
    try:
        args, kwargs = map_arg((call.args, call.kwargs), example)
        reached = first_op(lambda: FUNCTIONS[call.name](*args, **kwargs))
    except (TypeError, RuntimeError):  # A spelling that we lack, or a size that depends on data.
        return None
    plan = reached and dispatch.plan_call(*reached, gpu)
    return (plan, geometry.tensors_in(reached[1])) if reached and isinstance(plan, Plan) else None


def _is_odd_sized(plan: Plan, tensors: list[torch.Tensor]) -> bool:
    """Whether rows of an operand or of the result are off the 16 bytes that cuBLAS needs."""
    (result,) = plan.outputs
    assert result is not None
    pitches = [stride for x in tensors for stride in x.stride() if stride > 1]
    return any(pitch % VECTOR for pitch in (*pitches, *result.strides[-2:-1]))


def _wins_on_rows(
    node: Node, name: str, operand: Node, cast: Node | None, plan: Plan, x: torch.Tensor
) -> bool:
    """Whether a reduction, a softmax or a loss over `x` is faster than Inductor's code."""
    assert plan.outputs[0] is not None
    is_reduction = name not in (*SOFTMAXES, "cross_entropy")
    if is_reduction:
        rows = math.prod(plan.outputs[0].shape)
    else:
        rows = math.prod(x.shape[:-1]) if name in SOFTMAXES or x.dim() <= 2 else x.numel()
    length = x.numel() // max(rows, 1)
    is_odd = length * x.itemsize % VECTOR_BYTES != 0
    if plan.route == "column" or length < LONG_ODD_ROW:
        return False
    if rows <= FEW_ROWS and name in SLOW_WHEN_FUSED and x.numel() * x.itemsize <= CACHED_BYTES:
        return True
    if not (rows <= FEW_ROWS or is_odd or (length >= LONG_ROW and not is_reduction)):
        return False

    return _stands_alone(node, operand, cast, has_large_result=name in SOFTMAXES)


def _wins_on_scan(node: Node, plan: Plan, x: torch.Tensor) -> bool:
    if plan.route == "xcta":
        return x.numel() * x.itemsize <= CACHED_BYTES
    return _stands_alone(node, node.args[0], None, has_large_result=True)


def _stands_alone(node: Node, operand: Any, cast: Node | None, has_large_result: bool) -> bool:
    """If not, fusing may save Inductor a pass over memory, which is more than most wins."""
    source = graphs.source_of(operand)
    neighbours = [source, *graphs.readers_of(source)]
    if has_large_result:
        neighbours += graphs.readers_of(node)
    return all(other in (node, cast) or graphs.is_boundary(other) for other in neighbours)
