"""The kinds of input on which we know that we are slow: a case for each, and its cause."""

import dataclasses
from functools import partial

import torch
from torch import Tensor, bfloat16
from torch.nn import functional as F

import torch_tileops as tileops

from .case import Case
from .cases.gemm import linear
from .cases.rowwise import row_op

SOFTCAP = 30.0


def capped_cross_entropy() -> Case:
    case = row_op("cross_entropy", (4096, 50257))
    return dataclasses.replace(
        case,
        name=f"{case.name} softcap",
        ours=partial(tileops.cross_entropy, softcap=SOFTCAP),
        eager=lambda x, target: F.cross_entropy(torch.tanh(x / SOFTCAP) * SOFTCAP, target),
    )


def masked_copy() -> Case:
    def inputs(device: str) -> tuple[Tensor, ...]:
        destination, source = torch.randn(2, 2**25, dtype=bfloat16, device=device)
        return destination, source, torch.rand(2**25, device=device) < 0.5

    return Case(
        "copies",
        "copy_ 2^25 bf16 random mask",
        inputs,
        lambda destination, source, mask: tileops.copy_(destination, source, mask=mask),
        lambda destination, source, mask: torch.where(mask, source, destination),
    )


CAUSES = [
    (linear((128, 4096, 4093)), "few rows and an odd K: TMA cannot read them in place"),
    (row_op("layer_norm", (65536, 769)), "an odd width: shifted loads of the weights"),
    (capped_cross_entropy(), "a precise `tanh` for each logit"),
    (masked_copy(), "a mixed vector is stored element by element"),
]
