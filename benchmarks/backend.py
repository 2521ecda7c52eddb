"""GPU time of the `tileops` backend beside plain `torch.compile`, on a few rows of logits."""

import itertools

import torch

import torch_tileops as tileops

from .case import Case

OPS = ("softmax", "argmax", "logsumexp")
ROWS = (1, 4, 16)
VOCABULARY = 128256


def compiled(op: str, rows: int) -> Case:
    def function(x: torch.Tensor) -> torch.Tensor:
        return getattr(torch, op)(x, -1)

    return Case(
        "the backend",
        f"{op} {rows}x{VOCABULARY} f32",
        lambda device: (torch.randn(rows, VOCABULARY, device=device),),
        torch.compile(function, backend=tileops.backend, dynamic=False),
        function,
    )


def cases() -> list[Case]:
    return list(itertools.starmap(compiled, itertools.product(OPS, ROWS)))
