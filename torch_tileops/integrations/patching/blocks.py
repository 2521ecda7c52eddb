"""Replacements for the norms and the MLP of a Hugging Face decoder layer.

These MLPs call each projection as a module, so adapters, hooks and sharding work as before.
Arguments keep the names that the originals have.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import activations

from ... import functions as ops
from .binding import Forward, Replacement, Unfit, is_watched

SILU = "silu"
ACTIVATIONS: dict[type, str] = {
    nn.SiLU: SILU,
    activations.SiLUActivation: SILU,
    activations.GELUActivation: "none",
    activations.GELUTanh: "tanh",
    activations.NewGELUActivation: "tanh",
    activations.FastGELUActivation: "tanh",
    activations.AccurateGELUActivation: "tanh",
}
"""SiLU, or the `approximate` of a GELU."""


def _norm(self: Any, hidden_states: Tensor) -> Tensor:
    weight, shape = self.weight, hidden_states.shape[-1:]
    if weight.shape != shape:
        return type(self).forward(self, hidden_states)
    dtype = hidden_states.dtype
    if dtype != weight.dtype:
        dtype = torch.promote_types(dtype, weight.dtype)
    return ops.rms_norm(hidden_states, shape, weight, self.variance_epsilon, out_dtype=dtype)


def _offset_norm(self: Any, x: Tensor) -> Tensor:
    if "_norm" in self.__dict__ or self.weight.shape != x.shape[-1:]:
        return type(self).forward(self, x)
    return ops.rms_norm(x, x.shape[-1:], self.weight, self.eps, weight_offset=1, out_dtype=x.dtype)


def kind_of(activation: nn.Module) -> str | None:
    """None if the activation has to be called."""
    kind = ACTIVATIONS.get(type(activation))
    return None if kind is None or is_watched(activation) else kind


def _gated(kind: str, gate: Tensor, up: Tensor) -> Tensor:
    return ops.swiglu(gate, up) if kind == SILU else ops.geglu(gate, up, kind)


def _gated_mlp(self: Any, x: Tensor) -> Tensor:
    if not (kind := kind_of(self.act_fn)):
        return type(self).forward(self, x)
    return self.down_proj(_gated(kind, self.gate_proj(x), self.up_proj(x)))


def _packed_mlp(self: Any, hidden_states: Tensor) -> Tensor:
    if not (kind := kind_of(self.activation_fn)):
        return type(self).forward(self, hidden_states)
    return self.down_proj(_gated(kind, *self.gate_up_proj(hidden_states).chunk(2, -1)))


def _mlp(self: Any, hidden_states: Tensor) -> Tensor:
    if not (kind := kind_of(self.act)):
        return type(self).forward(self, hidden_states)
    x = self.c_fc(hidden_states)
    return self.dropout(self.c_proj(ops.silu(x) if kind == SILU else ops.gelu(x, kind)))


def _op_for(activation: nn.Module, with_silu: str, with_gelu: str) -> str:
    if type(activation) not in ACTIVATIONS:
        raise Unfit(f"its activation, {type(activation).__name__}, is neither SiLU nor GELU")
    return with_silu if ACTIVATIONS[type(activation)] == SILU else with_gelu


def _mlp_of(forward: Forward, attribute: str, *ops: str) -> Replacement:
    bypasses = ((F, "silu"), (F, "gelu"), *[(cls, "forward") for cls in ACTIVATIONS])

    def op_of(mlp: nn.Module) -> str:
        return _op_for(getattr(mlp, attribute), *ops)

    return Replacement("mlp", forward, op_of, bypasses=bypasses, absorbs=attribute)


NORM = Replacement("norm", _norm, lambda _: "rms_norm", bypasses=((torch, "rsqrt"),))
OFFSET_NORM = Replacement("norm", _offset_norm, NORM.op, bypasses=((None, "_norm"), *NORM.bypasses))
GATED_MLP = _mlp_of(_gated_mlp, "act_fn", "swiglu", "geglu")
PACKED_MLP = _mlp_of(_packed_mlp, "activation_fn", "swiglu", "geglu")
MLP = _mlp_of(_mlp, "act", "silu", "gelu")
