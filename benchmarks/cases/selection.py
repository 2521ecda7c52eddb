"""Top-k, sampling and scans."""

import importlib
import math
from functools import partial

import torch
from torch import Tensor, bfloat16, float32

import torch_tileops as tileops

from ..case import Case, Function, Margins, Recipe, Shape, label

GROUP = "selection and scans"
TEMPERATURE = 0.7
QUACK_MAX_LENGTH = 4096


def logits(shape: Shape, dtype: torch.dtype) -> Function:
    return lambda device: (3 * torch.randn(shape, dtype=dtype, device=device),)


def topk(shape: Shape, dtype: torch.dtype, k: int, target: float | None = None) -> Case:
    def quack() -> Function:
        return partial(importlib.import_module("quack.topk").topk, k=k)

    return Case(
        GROUP,
        f"topk {label(shape, dtype)} k{k}",
        logits(shape, dtype),
        lambda x: tileops.topk(x, k),
        lambda x: torch.topk(x, k),
        target,
        peers={"quack": quack} if shape[-1] <= QUACK_MAX_LENGTH else {},
        recipe=Recipe(partial(topk, k=k), shape, dtype),
        margins=Margins(1.03, 2, 12),
        comparable=lambda result, x: (result[0], x.gather(-1, result[1].long())),
    )


def filtered(x: Tensor, top_k: int, top_p: float) -> Tensor:
    """The steps of Transformers' `generate`."""
    scores = x.float() / TEMPERATURE
    if top_k:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[:, -1:], -math.inf)
    ascending, order = scores.sort()
    is_dropped = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
    return scores.masked_fill(is_dropped.scatter(1, order, is_dropped), -math.inf)


def sample(
    shape: Shape, dtype: torch.dtype, top_k: int, top_p: float, target: float | None = None
) -> Case:
    def is_kept(tokens: Tensor, x: Tensor) -> Tensor:
        least = x.masked_fill(filtered(x, top_k, top_p).isinf(), math.inf).amin(-1)
        return x.gather(-1, tokens[:, None])[:, 0] >= least

    return Case(
        GROUP,
        f"sample {label(shape, dtype)} top_k {top_k} top_p {top_p}",
        logits(shape, dtype),
        lambda x: tileops.sample(x, temperature=TEMPERATURE, top_k=top_k, top_p=top_p),
        lambda x: torch.multinomial(filtered(x, top_k, top_p).softmax(-1), 1)[:, 0],
        target,
        recipe=Recipe(partial(sample, top_k=top_k, top_p=top_p), shape, dtype),
        margins=Margins(1.03, 3, 25),
        comparable=is_kept,
    )


def cumsum(shape: Shape, dtype: torch.dtype, target: float | None = None) -> Case:
    return Case(
        GROUP,
        f"cumsum {label(shape, dtype)}",
        logits(shape, dtype),
        lambda x: tileops.cumsum(x, -1),
        lambda x: torch.cumsum(x, -1),
        target,
        recipe=Recipe(cumsum, shape, dtype),
        margins=Margins(1.03, 1.15, 3.5),
    )


CASES = [
    topk((1, 151936), float32, 50, 15.4),
    topk((64, 128256), bfloat16, 50, 25.4),
    topk((4096, 32768), bfloat16, 64, 185.8),
    topk((65536, 128), float32, 8, 18.8),
    sample((1, 151936), float32, 50, 0.9, 30.1),
    sample((16, 128256), float32, 0, 0.9, 37.3),
    sample((256, 151936), float32, 0, 0.9, 177.7),
    cumsum((16, 151936), float32, 12.3),
    cumsum((16384, 4096), float32, 201.2),
]
