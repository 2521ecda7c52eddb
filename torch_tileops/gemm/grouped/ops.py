"""Declares `grouped_mm`."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...runtime.op import Deferred, Gradient, Op
from ...runtime.operands import HALVES
from ...runtime.registry import define
from .. import ROUTES
from ..ops import to_autocast_dtype
from ..params import VECTOR

_planner = Deferred(__package__, "planner")


def _result_shape(a: Tensor, b: Tensor, offs: Any, bias: Any, out_dtype: Any) -> list[int]:
    """Raises if the arguments do not fit together."""
    given = f"mat_a is {a.dtype}{list(a.shape)} and mat_b {b.dtype}{list(b.shape)}"
    if {a.dim(), b.dim()} - {2, 3} or a.shape[-1] != b.shape[-2] or a.dtype != b.dtype:
        raise RuntimeError(f"the operands must be matrices, or batches, that fit: {given}")
    if not a.is_floating_point() or out_dtype not in (
        None,
        a.dtype,
        *[torch.float32] * (a.dtype in HALVES),
    ):
        raise RuntimeError(f"the operands must be floats, and out_dtype theirs or float32: {given}")
    if (offs is None) != (a.dim() == b.dim() == 3):
        raise RuntimeError(f"offs must be given exactly if an operand is a matrix: {given}")
    if offs is not None and (offs.dim() != 1 or offs.dtype != torch.int32):
        raise RuntimeError(f"offs must be an int32 vector, but is {offs.dtype}{list(offs.shape)}")
    count = (a if offs is None else offs).shape[0]
    if any(x.dim() == 3 and x.shape[0] != count for x in (a, b)):
        raise RuntimeError(f"a batch must have a matrix for each of the {count} groups: {given}")
    if bias is not None and (a.dim(), b.dim(), *bias.shape, bias.dtype) != (
        2,
        3,
        count,
        b.shape[-1],
        a.dtype,
    ):
        raise RuntimeError(f"a bias must be (groups, N), and needs groups along M: {given}")
    return [count] * (a.dim() == b.dim()) + [a.shape[-2], b.shape[-1]]


def _fake(a: Tensor, b: Tensor, offs: Any, bias: Any, out_dtype: Any) -> Tensor:
    return a.new_empty(_result_shape(a, b, offs, bias, out_dtype), dtype=out_dtype)


def _eager(a: Tensor, b: Tensor, offs: Any, bias: Any, out_dtype: Any) -> Tensor:
    """A product for each group. It waits for the GPU, to learn their ends."""
    shape = _result_shape(a, b, offs, bias, out_dtype)
    a, b = a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype)
    if offs is None:
        return torch.bmm(a, b)
    ends = [0, *map(int, offs.cpu())]
    length = a.shape[0] if b.dim() == 3 else b.shape[1] if a.dim() == 3 else a.shape[1]
    if ends != sorted(ends) or ends[-1] > length:
        raise RuntimeError(f"offs must not decrease, and must lie within 0 and {length}")
    sizes = [stop - start for start, stop in itertools.pairwise([*ends, length])]
    if len(sizes) == 1:
        return a.new_zeros(shape)
    if a.dim() == b.dim():
        return torch.stack(
            [x @ y for x, y in zip(a.split(sizes, 1)[:-1], b.split(sizes), strict=False)]
        )
    if a.dim() == 3:
        parts = [x @ y for x, y in zip(a.unbind(), b.split(sizes, 1), strict=False)]
        return F.pad(torch.cat(parts, 1), (0, sizes[-1]))
    biases = [None] * len(b) if bias is None else bias.to(a.dtype).unbind()
    parts = [
        F.linear(x, y.mT, c) for x, y, c in zip(a.split(sizes), b.unbind(), biases, strict=False)
    ]
    return F.pad(torch.cat(parts), (0, 0, 0, sizes[-1]))


def like(x: Tensor, a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    """`grouped_mm(a, b)`, with its last two dimensions in the order that `x` has in memory."""
    if x.dim() == 3 and x.stride(1) == 1 and x.stride(2) != 1:
        return grouped_mm(b.mT, a.mT, offs).mT
    result: Tensor = grouped_mm(a, b, offs)
    return result


def sum_rows(x: Tensor, offs: Tensor, weights: Tensor | None = None) -> Tensor:
    """Those of each group. A product does it, with one vector's width of ones or of the weights."""
    column = x.new_ones(()) if weights is None else weights.to(x.dtype)[:, None]
    result: Tensor = grouped_mm(x.mT, column.expand(x.shape[0], VECTOR).contiguous(), offs)
    return result[..., 0]


def _save(ctx: Any, results: tuple[Tensor], a: Tensor, b: Tensor, offs: Any, *_: Any) -> None:
    ctx.save_for_backward(a, b, offs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, offs), wanted = ctx.saved_tensors, ctx.needs_input_grad
    grad, of_a = grad.to(a.dtype), None
    if wanted[0]:
        is_along_k = a.dim() == b.dim() == 2
        of_a = grouped_mm(b, grad.mT, offs).mT if is_along_k else like(a, grad, b.mT, offs)
    of_b = like(b, a.mT, grad, offs) if wanted[1] else None
    return of_a, of_b, None, sum_rows(grad, offs) if wanted[3] else None


def _flops(a: Tensor, b: Tensor, *_: Any) -> int:
    is_along_n = a.dim() > b.dim()
    return 2 * (b.numel() * a.shape[1] if is_along_n else a.numel() * b.shape[-1])


grouped_mm = define(
    Op(
        "grouped_mm(Tensor mat_a, Tensor mat_b, Tensor? offs=None, Tensor? bias=None, "
        "ScalarType? out_dtype=None) -> Tensor",
        _planner.plan,
        ROUTES,
        reference=_eager,
        fake=_fake,
        gradient=Gradient(_save, _backward, is_pure=True),
        autocast=to_autocast_dtype,
        flops=_flops,
    )
)
