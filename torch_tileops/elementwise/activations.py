"""ATen's activations and their backward ops, which `enable` serves, with ATen's argument names."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..expr.intrinsics import narrowed, primitive, wide
from ..expr.operations import GELUS

Results = dict[str, Tensor]


def _primitive(op: str, **operands: Tensor) -> Results:
    return {"y": primitive(op, *operands.values())}


def _gelu(suffix: str, approximate: str, **operands: Tensor) -> Results:
    return _primitive(GELUS[approximate] + suffix, **operands)


def _relu(self: Tensor) -> Results:
    return {"y": self.clamp_min(0)}


def _threshold_backward(grad_output: Tensor, self: Tensor, threshold: Tensor) -> Results:
    return {"y": torch.where(self <= threshold, 0, grad_output)}


def _leaky_relu(self: Tensor, negative_slope: Tensor) -> Results:
    return _leaky_relu_backward(self, self, negative_slope, False)


def _leaky_relu_backward(
    grad_output: Tensor, self: Tensor, negative_slope: Tensor, self_is_result: bool
) -> Results:
    if self_is_result:
        raise ValueError("eager checks the slope's sign when it is given the result")
    grad = wide(grad_output)
    return {"y": narrowed(torch.where(self > 0, grad, grad * negative_slope), self.dtype)}


FORWARD: dict[str, Callable[..., Results]] = {
    **{name: partial(_primitive, name) for name in ("silu", "sigmoid", "tanh")},
    "gelu": partial(_gelu, ""),
    "relu": _relu,
    "leaky_relu": _leaky_relu,
}
BACKWARD: dict[str, Callable[..., Results]] = {
    **{name: partial(_primitive, f"{name}_backward") for name in ("silu", "sigmoid", "tanh")},
    "gelu": partial(_gelu, "_backward"),
    "relu": _threshold_backward,
    "leaky_relu": _leaky_relu_backward,
}
