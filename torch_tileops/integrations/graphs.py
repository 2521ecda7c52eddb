"""What can be told from a Dynamo graph about views, side effects, and what Inductor will fuse."""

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
    is_ours = str(getattr(node.target, "__module__", "")).startswith("torch_tileops.")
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


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.layout is b.layout and a.untyped_storage() is b.untyped_storage()


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), int | torch.SymInt | torch.Size)
