"""What can be told from a Dynamo graph about views, side effects, and what Inductor will fuse."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from ..runtime.compat import FakeTensor, tree_leaves
from ..runtime.operands import HALVES

UNFUSED = frozenset(
    "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d scaled_dot_product_attention "
    "multinomial sort topk".split()
)
"""Inductor calls a library for these, so their operands and results are in memory anyway."""
CASTS = frozenset(("float", "to", "type"))
VIEWS = frozenset(
    "view view_as reshape flatten unflatten squeeze unsqueeze transpose t permute expand getitem "
    "narrow select contiguous to".split()
)
"""Some of these copy at times, which the fake results show."""


def name_of(node: Node) -> str:
    is_call = node.op in ("call_function", "call_method")
    return str(getattr(node.target, "__name__", node.target)) if is_call else ""


def value_of(node: Any) -> torch.Tensor | None:
    """The fake result, if the node gives a plain dense tensor."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, FakeTensor) and value.layout is torch.strided else None


def base_of(node: Node) -> Node | None:
    """The node of which this one is a view."""
    base = node.args[0] if node.args else None
    value, base_value = value_of(node), value_of(base)
    if value is None or base_value is None or name_of(node) not in VIEWS:
        return None
    is_view = _share_memory(value, base_value) and value.dtype == base_value.dtype
    return base if is_view and isinstance(base, Node) else None


def source_of(node: Node) -> Node:
    """The node that made this one's memory."""
    while base := base_of(node):
        node = base
    return node


def readers_of(node: Node) -> Iterator[Node]:
    """Those that read its data, directly or through views."""
    for user in node.users:
        if base_of(user) is node:
            yield from readers_of(user)
        elif not _is_size(user):
            yield user


def is_boundary(node: Node) -> bool:
    """Whether Inductor fuses nothing with it."""
    target = (
        node.args[0].target
        if name_of(node) == "getitem" and isinstance(node.args[0], Node)
        else node.target
    )
    is_ours = str(getattr(target, "__module__", "")).startswith("torch_tileops.")
    is_ours |= str(target).startswith("tileops._fuse_")
    return node.op in ("placeholder", "get_attr", "output") or name_of(node) in UNFUSED or is_ours


def widened_operand(node: Node) -> Node | None:
    """If the node converts a 16-bit float tensor to float32 and does nothing else, that tensor."""
    operand = node.args[0] if name_of(node) in CASTS and node.args else None
    before, after = value_of(operand), value_of(node)
    if before is None or after is None or not isinstance(operand, Node):
        return None
    widens = before.dtype in HALVES and after.dtype == torch.float32
    is_alike = (before.device, before.requires_grad) == (after.device, after.requires_grad)
    return operand if widens and is_alike and before.is_contiguous() else None


def leaves_alone(node: Node, other: Node) -> bool:
    """Whether the node surely changes neither the other's data nor a mode, such as grad mode."""
    if base_of(node) or _is_size(node):
        return True
    guarded = other.meta["example_value"]
    operands = tree_leaves([each.meta.get("example_value") for each in node.all_input_nodes])
    touches = any(isinstance(x, torch.Tensor) and _share_memory(x, guarded) for x in operands)
    return value_of(node) is not None and not touches


def may_write(node: Node) -> bool:
    """Whether it may be one of the functions that take `inplace`, called with it."""
    name, flags = name_of(node), [*node.args, *node.kwargs.values()]
    parameters = (
        inspect.signature(node.target).parameters if inspect.isfunction(node.target) else ()
    )
    return bool(name) and "inplace" in parameters and any(flag is True for flag in flags)


def is_pure(node: Node) -> bool:
    """Whether the node surely changes neither data nor a mode, such as grad mode."""
    if node.op in ("placeholder", "get_attr") or base_of(node) or _is_size(node):
        return True
    operands = tree_leaves([each.meta.get("example_value") for each in node.all_input_nodes])
    value = value_of(node)
    # Custom ops, and the norms that keep running statistics, write to arguments.
    may_update = hasattr(node.target, "namespace") or name_of(node) in (
        "batch_norm",
        "instance_norm",
    )
    is_fresh = value is not None and not any(
        isinstance(x, torch.Tensor) and _share_memory(x, value) for x in operands
    )
    return is_fresh and not may_update and node.op != "call_module"


def example_of(node: Node) -> Any:
    """A meta tensor or a number like the node's value, at the sizes that the graph was traced with.

    It adds no guard on them.
    """
    value = value_of(node)
    if value is None:
        return _hint(node.meta.get("example_value"))
    sizes, strides = ([_hint(n) for n in each] for each in (value.shape, value.stride()))
    options: Any = {"dtype": value.dtype, "requires_grad": value.requires_grad}
    return torch.empty_strided(sizes, strides, device="meta", **options)


def _hint(value: Any) -> Any:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        value = value.node.hint
    if not isinstance(value, int | float):
        raise TypeError("the value is not known while tracing")
    return value


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.layout is b.layout and a.untyped_storage() is b.untyped_storage()


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), int | torch.SymInt | torch.Size)
