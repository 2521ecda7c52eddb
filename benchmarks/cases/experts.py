"""Experts with SwiGLU. Sizes are tokens, experts, experts per token, hidden and inner."""

import torch
from torch import Tensor, bfloat16
from torch.nn import functional as F

import torch_tileops as tileops

from ..case import Case, Margins, Shape


def sorted_and_grouped(
    x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weights: Tensor
) -> Tensor:
    """The usual way in PyTorch: sort the slots by expert, and take two grouped products."""
    chosen, order = index.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(down), device=x.device), right=True).int()
    g, u = F.grouped_mm(x[order // index.shape[1]], gate_up.mT, offs=ends).chunk(2, -1)
    y = F.grouped_mm(F.silu(g) * u, down.mT, offs=ends) * weights.flatten()[order, None].to(x.dtype)
    return y[order.argsort()].view(*index.shape, -1).sum(1)


def moe(sizes: Shape, target: float | None = None, backward: bool = False) -> Case:
    tokens, experts, k, hidden, inner = sizes
    slots = tokens * k

    def inputs(device: str) -> tuple[Tensor, ...]:
        """The routing is uneven, but with few tokens no two slots share an expert."""
        shapes = (tokens, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner)
        tensors = [torch.empty(shape, dtype=bfloat16, device=device) for shape in shapes]
        for x in tensors:
            x.normal_(std=x.shape[-1] ** -0.5 if x.dim() > 2 else 1).requires_grad_(backward)
        scores = (
            torch.randn(tokens, experts, device=device) + torch.randn(experts, device=device) / 2
        )
        weights, index = scores.topk(k)
        if slots <= experts:
            index = torch.randperm(experts, device=device)[:slots].view(tokens, k)
        return *tensors, index, weights.softmax(-1).to(bfloat16).requires_grad_(backward)

    passes, used = 3 if backward else 1, min(slots, experts) * 3 * inner * hidden
    return Case(
        "experts",
        "moe{} t{} e{} top{} h{} i{}".format(" fwd+bwd" * backward, *sizes),
        inputs,
        tileops.moe,
        sorted_and_grouped,
        target,
        bytes_moved=2 * passes * (used + 2 * tokens * hidden),
        flops=passes * 6 * slots * inner * hidden,
        margins=Margins(0.85, 1.8, 12),
    )


CASES = [
    moe((8192, 128, 8, 2048, 768), 1406),
    moe((8192, 128, 8, 2048, 768), 4189, backward=True),
    moe((8192, 8, 2, 4096, 3584), 7550, backward=True),
    moe((1, 128, 8, 2048, 768), 57.8),
    moe((8, 128, 8, 2048, 768), 267.8),
]
