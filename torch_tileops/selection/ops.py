"""Declares `torch.ops.tileops.topk` and `torch.ops.tileops.sample`."""

from typing import Any

from torch import Tensor

from ..runtime.op import Deferred, Gradient, Op
from ..runtime.registry import define
from . import SAMPLE_ROUTES, TOPK_ROUTES, references

problem = Deferred(__package__, "problem")


def _save(ctx: Any, results: tuple[Tensor, ...], x: Tensor, k: int, dim: int, *_: Any) -> None:
    ctx.shape, ctx.dim = x.shape, dim
    ctx.save_for_backward(results[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor]:
    return (grad.new_zeros(ctx.shape).scatter(ctx.dim, ctx.saved_tensors[0], grad),)


topk = define(
    Op(
        "topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True)"
        " -> (Tensor values, Tensor indices)",
        problem.topk,
        TOPK_ROUTES,
        "topk",
        gradient=Gradient(_save, _backward, is_pure=True),
    )
)
sample = define(
    Op(
        # A tensor takes the place of the number with its name.
        "sample(Tensor logits, Scalar temperature=1.0, SymInt top_k=0, Scalar top_p=1.0, "
        "Scalar min_p=0.0, Tensor? row_temperature=None, Tensor? row_top_k=None, "
        "Tensor? row_top_p=None, Tensor? row_min_p=None, *, Generator? generator=None) -> Tensor",
        problem.sample,
        SAMPLE_ROUTES,
        reference=references.sample,
        fake=references.empty_tokens,
        run_time=tuple(references.RANGES),
    )
)
