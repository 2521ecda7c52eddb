"""Declares `rope`, and plans its kernel."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..primitives.hardware import VECTOR_BYTES
from ..rowwise.problem import MAX_COUNT
from ..runtime.geometry import Geometry, Target
from ..runtime.op import Gradient, Op
from ..runtime.operands import FLOATS, widened
from ..runtime.plan import Buffer, Decline, KernelSpec, Launch, Plan, buffer_address, ceil_div
from ..runtime.registry import define

BLOCK = 128
"""Threads share nothing, so small CTAs only spread a few tokens over more of the GPU."""
HEADS_PER_THREAD = 2
"""Each takes two loads, and four in flight cover the latency of DRAM."""


class Config(NamedTuple):
    dtype: torch.dtype
    table_dtype: torch.dtype
    vector: int
    """Elements per access. With 1, the last dimension may have any stride."""
    transposed: bool
    """Apply the rotation's transpose, which is its gradient."""


class Strided(NamedTuple):
    """An address and strides in bytes."""

    address: Any
    sample: Any
    head: Any
    token: Any
    step: Any


class Heads(NamedTuple):
    x: Strided
    y: Strided
    heads: Any


class Params(NamedTuple):
    q: Heads
    k: Heads
    cos: Strided
    sin: Strided
    samples: Any
    tokens: Any
    width: Any
    half: Any
    """Of the rotary width."""
    slots: Any
    q_groups: Any
    groups: Any


def mismatch(q: Any, k: Any, cos: Any, sin: Any) -> str | None:
    """What is wrong with the shapes of these tensors or geometries."""
    if len(q.shape) != 4 or len(k.shape) != 4 or any(q.shape[d] != k.shape[d] for d in (0, 2, 3)):
        return "q and k must be (batch, heads, tokens, width), and may differ only in their heads"
    samples, _, tokens, width = q.shape
    if len(cos.shape) not in (2, 3) or cos.shape != sin.shape or cos.shape[-2] not in (1, tokens):
        return "cos and sin must both be (batch, tokens, rotary width) or (tokens, rotary width)"
    if len(cos.shape) == 3 and cos.shape[0] != 1 and cos.shape[0] != samples:
        return "cos and sin must have a batch of 1, or that of q"
    if cos.shape[-1] % 2 or cos.shape[-1] > width:
        return "the rotary width must be even, and at most the width of a head"
    return None


def _has_heads_inside(strides: Sequence[int]) -> bool:
    """Whether this is a view of (batch, tokens, heads, width), as attention layers make."""
    return 0 < strides[1] < strides[2]


def _result(x: Geometry) -> Buffer:
    _, heads, tokens, width = (size or 1 for size in x.shape)
    middle = (width, heads * width) if _has_heads_inside(x.strides) else (tokens * width, width)
    return Buffer(x.shape, (heads * tokens * width, *middle, 1), x.dtype)


def _plan(
    transposed: bool, target: Target, q: Geometry, k: Geometry, cos: Geometry, sin: Geometry
) -> Plan | Decline:
    if not all(x.dtype in FLOATS for x in (q, k, cos, sin)):
        return Decline("the tensors are not all float16, bfloat16 or float32")
    if reason := mismatch(q, k, cos, sin):
        return Decline(reason)
    if q.dtype != k.dtype or cos.dtype != sin.dtype:
        return Decline("q and k, or cos and sin, differ in dtype")
    samples, _, tokens, width = q.shape
    half, outputs = cos.shape[-1] // 2, (_result(q), _result(k))

    vector = math.gcd(VECTOR_BYTES // q.dtype.itemsize, width, half)
    views = []
    for x in (q, k, cos, sin):
        *outer, step = [
            stride * (size > 1) for size, stride in zip(x.shape, x.strides, strict=True)
        ]
        start = x.misalignment // x.dtype.itemsize
        vector = math.gcd(vector, start, *outer) if step == 1 else 1
        if len(outer) < 3:
            outer = [outer[0] if len(outer) == 2 else 0, 0, outer[-1]]
        views.append(Strided(x.address, *[s * x.dtype.itemsize for s in (*outer, step)]))

    def heads(i: int) -> Heads:
        shape, strides, dtype = outputs[i]
        output = Strided(buffer_address(i), *[s * dtype.itemsize for s in strides])
        return Heads(views[i], output, shape[1])

    q_groups, k_groups = (ceil_div(x.shape[1], HEADS_PER_THREAD) for x in (q, k))
    slots, groups = ceil_div(width, 2 * vector), q_groups + k_groups
    threads = samples * tokens * groups * slots
    if threads > MAX_COUNT:
        return Decline("q and k are too large; call it on slices of the batch")
    sizes = samples, tokens, width, half, slots, q_groups, groups
    params = Params(heads(0), heads(1), views[2], views[3], *sizes)
    config = Config(q.dtype, cos.dtype, vector, transposed)
    name = "rope_backward_heads" if transposed else "rope_heads"
    kernel = KernelSpec(name, f"{__package__}.kernel_rope", config)
    launch = Launch(kernel, ceil_div(threads, BLOCK), BLOCK, params)
    return Plan("heads", outputs, (launch,) if threads else ())


def _rotate_half(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def _eager(transposed: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    if reason := mismatch(q, k, cos, sin):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, cos, sin))
        raise RuntimeError(f"{reason}, but q, k, cos and sin are {shapes}")
    if not all(x.is_floating_point() for x in (q, k, cos, sin)):
        raise RuntimeError("q, k, cos and sin must have floating-point dtypes")
    rotary, cos, sin = cos.shape[-1], cos.unsqueeze(-3), sin.unsqueeze(-3)

    def rotate(x: Tensor) -> Tensor:
        part = x.narrow(-1, 0, rotary).to(widened(x.dtype))
        turned = -_rotate_half(part * sin) if transposed else _rotate_half(part) * sin
        y = torch.cat(((part * cos + turned).to(x.dtype), x[..., rotary:]), -1)
        if _has_heads_inside(x.stride()):
            return y.transpose(1, 2).contiguous().transpose(1, 2)
        return y.contiguous()

    return rotate(q), rotate(k)


def _save(ctx: Any, results: tuple[Tensor, ...], q: Tensor, k: Tensor, *tables: Tensor) -> None:
    learned = any(table.requires_grad for table in tables)
    ctx.save_for_backward(*tables, *((q, k) if learned else ()))


def _backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin, *inputs = ctx.saved_tensors
    run = partial(_eager, True) if torch.is_grad_enabled() else _transposed
    grads = run(dq, dk, cos, sin)
    if not inputs:
        return tuple(grads)
    rotary, wide = cos.shape[-1], widened(cos.dtype)
    x, dy = (torch.cat(pair, 1).narrow(-1, 0, rotary).to(wide) for pair in (inputs, (dq, dk)))
    tables = [(dy * factor).sum(1).sum_to_size(cos.shape) for factor in (x, _rotate_half(x))]
    return *grads, *tables


_ARGUMENTS = "(Tensor q, Tensor k, Tensor cos, Tensor sin) -> (Tensor, Tensor)"
_transposed = define(
    Op(
        f"_rope_backward{_ARGUMENTS}",
        partial(_plan, True),
        ("heads",),
        reference=partial(_eager, True),
        part_of="rope",
    )
)
define(
    Op(
        f"rope{_ARGUMENTS}",
        partial(_plan, False),
        ("heads",),
        reference=partial(_eager, False),
        gradient=Gradient(_save, _backward, is_pure=True),
    )
)
