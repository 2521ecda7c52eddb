"""What can be told from a Dynamo graph about views, mutation, and what Inductor will fuse."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node

UNFUSED = frozenset(
    "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d scaled_dot_product_attention "
    "multinomial sort topk".split()
)
"""Inductor calls a library for these, so their operands and results are in memory anyway."""
CASTS = frozenset(("float", "to", "type"))
IN_PLACE_OPERATORS = frozenset(
    getattr(operator, name)
    for name in "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor".split()
)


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
    if value is None or base_value is None or mutates(node):
        return None
    is_view = (
        value.untyped_storage() is base_value.untyped_storage() and value.dtype == base_value.dtype
    )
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
        elif not isinstance(user.meta.get("example_value"), int | torch.SymInt | torch.Size):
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
    widens = before.dtype in (torch.float16, torch.bfloat16) and after.dtype == torch.float32
    return operand if widens and before.device == after.device and before.is_contiguous() else None


def mutates(node: Node) -> bool:
    name = name_of(node)
    schema = getattr(node.target, "_schema", None)
    return bool(
        (name.endswith("_") and name not in ("and_", "or_", "not_"))
        or node.target in IN_PLACE_OPERATORS
        or node.kwargs.get("out")
        or node.kwargs.get("inplace")
        or (schema and schema.is_mutable)
    )
