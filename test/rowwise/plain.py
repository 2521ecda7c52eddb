"""The row ops as a user would write them in PyTorch, apart from the package's own references."""

import torch
from torch.nn import functional as F

LIMITS = {torch.int8: 127, torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344}

softmax, log_softmax = torch.softmax, torch.log_softmax


def wide(x):
    return x if x is None or x.dtype == torch.float64 else x.float()


def rms_norm(x, shape, weight=None, eps=None, *, bias=None, weight_offset=0.0, out_dtype=None):
    if bias is None and not weight_offset and not out_dtype:
        if weight is None or weight.dtype == x.dtype:
            return F.rms_norm(x, shape, weight, eps)
    y = F.rms_norm(wide(x), shape, None if weight is None else wide(weight) + weight_offset, eps)
    return (y if bias is None else y + bias).to(out_dtype or x.dtype)


def add_rms_norm(x, residual, weight=None, eps=None, **options):
    total = (x + residual).contiguous()
    return rms_norm(total, total.shape[-1:], weight, eps, **options), total


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5, *, out_dtype=None):
    if not out_dtype and all(p is None or p.dtype == x.dtype for p in (weight, bias)):
        return F.layer_norm(x, shape, weight, bias, eps)
    return F.layer_norm(wide(x), shape, wide(weight), wide(bias), eps).to(out_dtype or x.dtype)


def cross_entropy(x, target, weight=None, *, softcap=None, out_dtype=None, **options):
    if out_dtype:
        x, weight = wide(x), wide(weight)
    x = x if softcap is None else softcap * torch.tanh(x / softcap)
    loss = F.cross_entropy(x, target, weight, **options)
    return loss.to(out_dtype) if out_dtype else loss


def linear_cross_entropy(x, linear_weight, target, *, linear_bias=None, **options):
    return cross_entropy(F.linear(x, linear_weight, linear_bias), target, **options)


def rope(q, k, cos, sin):
    rotary, cos, sin = cos.shape[-1], cos.unsqueeze(-3), sin.unsqueeze(-3)

    def rotate(x):
        low, high = x[..., : rotary // 2], x[..., rotary // 2 : rotary]
        turned = x[..., :rotary] * cos + torch.cat([-high, low], -1) * sin
        y = torch.cat([turned.to(x.dtype), x[..., rotary:]], -1)
        is_transposed = 0 < x.stride(1) < x.stride(2)
        return y.transpose(1, 2).contiguous().transpose(1, 2) if is_transposed else y.contiguous()

    return rotate(q), rotate(k)


def quantize_rowwise(x, dtype):
    x = x.detach().float().contiguous()
    scale = (x.abs().amax(-1, keepdim=True) * (1 / LIMITS[dtype])).clamp(min=2.0**-126)
    return (x / scale if dtype.is_floating_point else (x / scale).round()).to(dtype), scale
