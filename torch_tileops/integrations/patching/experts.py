"""Runs the experts of Transformers through `moe`, as an implementation of its experts interface."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe as interface

from ... import functions as ops
from .binding import Replacement, Unfit, is_as_shipped, is_watched
from .blocks import SILU, kind_of
from .layers import PLAIN, has_16_bit_products

NAME = "tileops"
REPLACED = (None, "auto", "eager", "grouped_mm", "batched_mm", NAME)
"""Any other implementation is the user's choice."""
HOPPER = 9
"""On later GPUs, PyTorch has a faster grouped product than our WMMA route."""
EVEN, ODD = ((..., slice(start, None, 2)) for start in (None, 1))


class _Halves:
    """Stands for the tensor that a module's `_apply_gate` takes apart."""

    def __init__(self, gate: Tensor, up: Tensor, is_interleaved: bool) -> None:
        self.halves, self.is_interleaved = (gate, up), is_interleaved

    def chunk(self, chunks: int, dim: int) -> tuple[Tensor, Tensor]:
        if self.is_interleaved or (chunks, dim) != (2, -1):
            raise TypeError("these are not the halves")
        return self.halves

    def __getitem__(self, index: Any) -> Tensor:
        if not self.is_interleaved or index not in (EVEN, ODD):
            raise TypeError("these are not the halves")
        return self.halves[1 if index == ODD else 0]


def _gate(experts: Any, is_interleaved: bool, gate: Tensor, up: Tensor) -> Any:
    return experts._apply_gate(_Halves(gate, up, is_interleaved))


def replacement_for(module: Any) -> Replacement | None:
    forward = type(module).forward
    if forward.__globals__ is not vars(interface):
        return None
    if inspect.getclosurevars(forward).nonlocals.get("experts_interface") is not _INTERFACE:
        raise Unfit("its experts have an interface of their own, as quantised ones do")
    if not is_as_shipped(forward):
        raise Unfit("other code has replaced or wrapped its class's forward")
    if (reason := _obstacle(module)) is not None:
        raise Unfit(reason)
    return _REPLACEMENT


def _obstacle(experts: Any) -> str | None:
    """One that a call may meet too."""
    if experts.config._experts_implementation not in REPLACED:
        return f"its experts_implementation is {experts.config._experts_implementation!r}"
    if getattr(experts, "has_post_expert_norm", False):
        return "its experts end in a norm"
    if not experts.has_gate or _interleaving(type(experts), experts) is None:
        return "its experts have no gate, or one that is not a function of two halves"
    return None


_interleavings: dict[Any, bool | None] = {}


def _interleaving(cls: Any, experts: Any) -> bool | None:
    """Whether the gate's columns alternate with the others, by how `_apply_gate` reads them."""
    if cls._apply_gate not in _interleavings:
        _interleavings[cls._apply_gate] = next(
            (x for x in (False, True) if _reads(experts, x)), None
        )
    return _interleavings[cls._apply_gate]


def _reads(experts: Any, is_interleaved: bool) -> bool:
    half = torch.empty(2, 3, device="meta")
    try:
        return bool(_gate(experts, is_interleaved, half, half).shape == half.shape)
    except Exception:
        return False


def _can_serve(experts: Any, x: Tensor) -> bool:
    # Under expert parallelism, an index past the last expert marks a slot of another rank.
    is_shared = torch.distributed.is_initialized() and is_watched(experts)
    if getattr(experts, "_is_expert_parallel", is_shared) or "_apply_gate" in vars(experts):
        return False
    if _obstacle(experts) or x.dim() != 2 or not x.is_floating_point():
        return False
    if any(type(each) not in PLAIN for each in (x, experts.gate_up_proj, experts.down_proj)):
        return False
    if isinstance(act := getattr(experts, "act_fn", None), nn.Module) and is_watched(act):
        return False
    return not x.is_cuda or (
        has_16_bit_products(experts.down_proj)
        and torch.cuda.get_device_capability(x.device)[0] <= HOPPER
    )


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the tokens, their experts and those experts' weights."""
    if kwargs or len(args) != 3 or not _can_serve(self, args[0]):
        is_named = self.config._experts_implementation == NAME
        theirs = interface.grouped_mm_experts_forward if is_named else type(self).forward
        return theirs(self, *args, **kwargs)
    (x, index, weights), is_interleaved = args, bool(_interleavings[type(self)._apply_gate])
    is_swiglu = type(self)._apply_gate is _DEFAULT_GATE and kind_of(self.act_fn) == SILU
    y = ops.moe(
        x if x.is_cuda and torch.is_autocast_enabled("cuda") else x.to(self.down_proj.dtype),
        self.gate_up_proj,
        self.down_proj,
        index,
        weights,
        gate=None if is_swiglu else functools.partial(_gate, self, is_interleaved),
        gate_up_bias=self.gate_up_proj_bias if self.has_bias else None,
        down_bias=self.down_proj_bias if self.has_bias else None,
        transposed=self.is_transposed,
        interleaved=is_interleaved,
    )
    return y.to(x.dtype)


_INTERFACE, _DEFAULT_GATE = interface.ALL_EXPERTS_FUNCTIONS, interface._default_apply_gate
_REPLACEMENT = Replacement("experts", forward, lambda _: "moe", when_compiled=True)
_INTERFACE.register(NAME, forward)
