"""Modules on our ops. Those with a namesake in `torch.nn` stand in for it, state dicts included."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from .gemm.functions import linear, quantized_linear
from .gemm.quantized.ops import WEIGHTS
from .rowwise.functions import cross_entropy, group_norm, layer_norm, quantize_rowwise, rms_norm

__all__ = ["CrossEntropyLoss", "GroupNorm", "LayerNorm", "Linear", "QuantizedLinear", "RMSNorm"]


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `tileops.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `tileops.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` on `tileops.group_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on `tileops.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class QuantizedLinear(torch.nn.Module):
    """A linear layer with a frozen 8-bit weight: `values`, and `scales` with one for each row.

    `dtype` is that of the values, and `bias_dtype` that of the inputs. Casting the module changes
    only its bias.
    """

    values: Tensor
    scales: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: torch.dtype = torch.int8,
        *,
        device: torch.device | str | None = None,
        bias_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if dtype not in WEIGHTS:
            raise ValueError(f"dtype must be one of {', '.join(map(str, WEIGHTS))}, but is {dtype}")
        self.in_features, self.out_features = in_features, out_features
        self.register_buffer(
            "values", torch.zeros(out_features, in_features, dtype=dtype, device=device)
        )
        self.register_buffer(
            "scales", torch.ones(out_features, 1, dtype=torch.float32, device=device)
        )
        zeros = torch.zeros(out_features, dtype=bias_dtype, device=device)
        self.register_parameter("bias", torch.nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, dtype: torch.dtype = torch.int8) -> Self:
        """It has a copy of the bias, and `linear` stays as it is."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"from_linear takes a torch.nn.Linear, but got {type(linear).__name__}")
        module = cls(linear.in_features, linear.out_features, False, dtype, device="meta")
        module.values, module.scales = quantize_rowwise(linear.weight.detach(), dtype)
        if linear.bias is not None:
            module.bias = torch.nn.Parameter(
                linear.bias.detach().clone(), linear.bias.requires_grad
            )
        return module.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        return quantized_linear(input, self.values, self.scales, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, dtype={self.values.dtype}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The buffers move between devices, and no cast reaches them."""

        def keeping_dtypes(x: Tensor) -> Tensor:
            y, is_buffer = fn(x), x is self.values or x is self.scales
            return x.to(y.device) if is_buffer and y.dtype != x.dtype else y

        return super()._apply(keeping_dtypes, recurse)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *args: Any) -> None:
        """Buffers of another dtype have been rounded, or would be without a word."""
        errors = [
            f"{prefix}{name} is {given.dtype}, but the module has {own.dtype}"
            for name, own in (("values", self.values), ("scales", self.scales))
            if isinstance(given := state.get(prefix + name), Tensor) and given.dtype != own.dtype
        ]
        args[-1].extend(errors)
        if not errors:
            super()._load_from_state_dict(state, prefix, *args)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on `tileops.cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
