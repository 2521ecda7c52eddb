import math
from functools import partial

import torch
from torch import Tensor, bfloat16
from torch.nn import functional as F

import torch_tileops as tileops

from ..case import Case, Margins, Recipe, Shape, label

GROUPS = 32


def with_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(tileops.group_norm(x, GROUPS, weight, bias))


def group_norm(
    form: str, shape: Shape, dtype: torch.dtype, target: float | None = None, is_last: bool = False
) -> Case:
    shape = (shape[0], -(-shape[1] // GROUPS) * GROUPS, *shape[2:])
    backward, has_silu = "bwd" in form, "silu" in form
    layout = torch.channels_last if is_last else torch.contiguous_format

    def inputs(device: str) -> tuple[Tensor, ...]:
        x, *affine = [
            torch.randn(s, dtype=dtype, device=device) for s in (shape, *[shape[1:2]] * 2)
        ]
        return tuple(y.requires_grad_(backward) for y in (x.to(memory_format=layout), *affine))

    def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = F.group_norm(x, GROUPS, weight, bias)
        return F.silu(y) if has_silu else y

    return Case(
        "group norm",
        f"{form} {label(shape, dtype)}{' channels_last' * is_last}",
        inputs,
        tileops.fuse(with_silu) if has_silu else lambda x, *p: tileops.group_norm(x, GROUPS, *p),
        eager,
        target,
        bytes_moved=5 * math.prod(shape) * dtype.itemsize if backward else None,
        recipe=Recipe(partial(group_norm, form, is_last=is_last), shape, dtype),
        margins=Margins(1.03, 1.5, 3.5),
        layout=layout,
    )


CASES = [
    group_norm("group_norm", (2, 320, 128, 128), bfloat16, 25.7),
    group_norm("group_norm", (2, 320, 128, 128), bfloat16, 25.7, is_last=True),
    group_norm("group_norm", (1, 128, 512, 512), bfloat16, 69.7),
    group_norm("group_norm fwd+bwd", (32, 640, 32, 32), bfloat16, 105.6),
    group_norm("group_norm fwd+bwd", (32, 640, 32, 32), bfloat16, 105.6, is_last=True),
    group_norm("silu(group_norm) fwd+bwd", (32, 640, 32, 32), bfloat16, is_last=True),
]
