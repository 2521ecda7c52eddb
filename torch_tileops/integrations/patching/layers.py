"""Replacements for the layers of `torch.nn`. Arguments keep the names that the originals have."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ... import functions as ops
from ...gemm.params import VECTOR
from ...runtime.operands import HALVES
from .binding import Forward, Replacement, Unfit

PLAIN = (nn.Parameter, Tensor)
"""Subclasses, such as quantised and sharded weights, know PyTorch's ops and not ours."""


def has_16_bit_products(weight: Tensor) -> bool:
    if weight.dtype == torch.float32:
        return weight.is_cuda and torch.is_autocast_enabled("cuda")
    return weight.dtype in HALVES


def _layer_norm(self: nn.LayerNorm, input: Tensor) -> Tensor:
    return ops.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


def _rms_norm(self: nn.RMSNorm, x: Tensor) -> Tensor:
    return ops.rms_norm(x, self.normalized_shape, self.weight, self.eps)


def _linear(self: nn.Linear, input: Tensor) -> Tensor:
    weight, bias = self.weight, self.bias
    if type(weight) in PLAIN and type(input) in PLAIN and has_16_bit_products(weight):
        return ops.linear(input, weight, bias)
    return F.linear(input, weight, bias)


def _op_of_linear(module: nn.Linear) -> str:
    """cuBLAS has its fast kernels for 16-bit rows that are whole vectors."""
    if module.in_features % VECTOR == 0 and module.out_features % VECTOR == 0:
        raise Unfit(f"its sizes are multiples of {VECTOR}, where cuBLAS is as fast")
    return "linear"


def _norm(forward: Forward, name: str) -> Replacement:
    return Replacement("norm", forward, lambda _: name, bypasses=((F, name), (torch, name)))


REPLACEMENTS: dict[type, Replacement] = {
    nn.LayerNorm: _norm(_layer_norm, "layer_norm"),
    nn.RMSNorm: _norm(_rms_norm, "rms_norm"),
    nn.Linear: Replacement("linear", _linear, _op_of_linear, True, bypasses=((F, "linear"),)),
}
