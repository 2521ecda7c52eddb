"""Calls that between them reach the kernels of ordinary use, for `precompile`."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ..runtime.operands import FLOATS

DTYPES = FLOATS
NUMBERS = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}


def calls(make: Callable[..., torch.Tensor], dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    """Of a list's three places, one has a misaligned gradient and one a misaligned parameter."""

    def op(name: str) -> Callable[..., object]:
        return getattr(torch.ops.aten, f"_{name}")

    def tensors(*offsets: int) -> list[torch.Tensor]:
        return [make(1000, offset=offset) for offset in offsets]

    def value() -> torch.Tensor:
        return make(dtype=torch.float32)

    lists = tensors(0, 0, 1), tensors(0, 1, 0), tensors(0, 0, 0), tensors(0, 0, 0)
    scalers: list[dict[str, Any]] = [
        {},
        {"found_inf": value()},
        {"found_inf": value(), "grad_scale": value()},
    ]
    for name, lr, scaler in itertools.product(("adam", "adamw"), (0.1, value()), scalers):
        options = NUMBERS | scaler | {"lr": lr, "amsgrad": False, "maximize": False}
        yield partial(op(f"fused_{name}_"), *lists, [], [value() for _ in range(3)], **options)
    yield partial(op("foreach_mul_"), lists[1], make())
    yield from (partial(op("foreach_norm"), lists[1], order) for order in (1, 2, math.inf))
