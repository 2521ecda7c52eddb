"""Grouped and 8-bit products as a user would write them, apart from the package's own formulas."""

import torch
from torch.nn import functional as F


def grouped_mm(a, b, *, offs, bias=None):
    """Every group's product of everything, with the rest masked out."""
    if offs.dtype != torch.int32 or a.dtype != b.dtype or not a.is_floating_point():
        raise RuntimeError("bad dtypes")
    place = torch.arange(a.shape[b.dim() == 2], device=a.device)
    masks = (place >= F.pad(offs, (1, -1))[:, None]) & (place < offs[:, None])
    if b.dim() == 2:
        return torch.stack([a.where(mask, 0) @ b.where(mask[:, None], 0) for mask in masks])
    biases = [None] * len(b) if bias is None else bias
    parts = zip(masks, b, biases, strict=True)
    return sum(
        F.linear(a.where(mask[:, None], 0), w.mT, c).where(mask[:, None], 0) for mask, w, c in parts
    )


def quantized_linear(x, values, scales, bias=None):
    return F.linear(x, (values.double() * scales).to(x.dtype), bias)


def scaled_mm(a, b, scale_a, scale_b, bias=None, *, out_dtype):
    product = (a.double() * scale_a) @ (b.double() * scale_b)
    return (product if bias is None else product + bias).to(out_dtype)


def on_fp8(function):
    """For the tests that vary a first argument of 16-bit floats."""

    def call(a, b, *args):
        # cuBLAS refuses a single row with an odd stride, which `contiguous` would keep.
        layout = {"memory_format": torch.contiguous_format}
        a, b = (x.detach().to(torch.float8_e4m3fn, **layout) for x in (a, b))
        return function(a, b.mT, *[x.detach() for x in args], out_dtype=torch.bfloat16)

    return call


def swiglu(g, u):
    return F.silu(g) * u


def moe(
    x,
    gate_up,
    down,
    index,
    weights,
    *,
    gate=swiglu,
    transposed=False,
    interleaved=False,
    gate_up_bias=None,
    down_bias=None,
):
    """Each expert on every token."""
    if (
        index.is_floating_point()
        or weights.shape != index.shape
        or x.shape[:-1] != index.shape[:-1]
    ):
        raise RuntimeError("bad routing")
    x = x.view(x.shape)  # Only dense tensors.
    gate_up, down = (w.mT if transposed else w for w in (gate_up, down))
    total = 0
    for e in range(len(down)):
        both = F.linear(x, gate_up[e], None if gate_up_bias is None else gate_up_bias[e])
        halves = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
        y = F.linear(gate(*halves), down[e], None if down_bias is None else down_bias[e])
        share = weights.where(index == e, 0).sum(-1, keepdim=True)
        total = total + (y * share).where((index == e).any(-1, keepdim=True), 0)
    return total.to(y.dtype)
