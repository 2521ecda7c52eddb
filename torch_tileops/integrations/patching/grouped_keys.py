"""Masked attention that reads each group's keys and values in place.

Transformers copies them for every head of the group if there is a mask, because most of PyTorch's
kernels take a mask or groups, but not both. cuDNN's takes both, and gives the same result.
"""

import ast
import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn import functional as F
from transformers.integrations import sdpa_attention

from ...runtime import compat
from ...runtime.operands import narrowed
from .binding import Forward, is_as_shipped
from .code import exchanged, source_of, tree_of

REGISTRY = "ALL_ATTENTION_FUNCTIONS"
SDPA = sdpa_attention.sdpa_attention_forward


def globals_for(forward: Forward) -> dict[str, Any]:
    """For `exchanged`: a registry that gives `_attend` in the place of Transformers' `sdpa`."""
    text, source = ast.unparse(tree_of(forward)), source_of(forward)
    only_asks = text.count(REGISTRY) == text.count(f" {REGISTRY}.get_interface(") > 0
    if not (only_asks and is_as_shipped(SDPA)):
        return {}

    def get_interface(*args: Any, **kwargs: Any) -> Any:
        function = getattr(source, REGISTRY).get_interface(*args, **kwargs)
        return _attend if function is SDPA else function

    return {REGISTRY: SimpleNamespace(get_interface=get_interface)}


def _attend(module: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and _would_copy(*args) and kwargs.get("position_bias") is None:
        if torch.is_autocast_enabled("cuda"):
            args = *map(narrowed, args[:3]), args[3]
        if _goes_to_cudnn(kwargs.get("dropout", 0.0), *args):
            return _without_copies()(module, *args, **kwargs)
    return SDPA(module, *args, **kwargs)


def _would_copy(query: Any, key: Any, value: Any, mask: Any) -> bool:
    """With no earlier tokens, so that the copies have the shape of the query."""
    return (
        type(mask) is type(query) is type(key) is type(value) is Tensor
        and query.is_cuda
        and key.shape == value.shape != query.shape
        and key.shape[2:] == query.shape[2:]
        and is_as_shipped(F.scaled_dot_product_attention)
        and not (compat.is_transformed() or compat.is_jit_tracing())
    )


def _goes_to_cudnn(dropout: float, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> bool:
    """With the copies and without. Kernels differ in what they give a row that is all masked."""
    return compat.prefers_cudnn_attention(query, query, query, mask, dropout) and (
        can_use_cudnn_attention(SDPAParams(query, key, value, mask, dropout, False, True))
    )


@functools.cache
def _without_copies() -> Forward:
    return exchanged(SDPA, {"use_gqa_in_sdpa": lambda *_: True})
