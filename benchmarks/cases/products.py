"""Products of middling sizes in each layout, products with an epilogue, and heads."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, bfloat16
from torch.nn import functional as F

import torch_tileops as tileops

from .. import quack_products
from ..case import SHORT_NAMES, Case, Function, Margins, Recipe, Shape

HALVES = torch.float16, bfloat16


def _name(label: str, sizes: Shape, dtype: torch.dtype) -> str:
    return "{} m{} n{} k{} {}".format(label, *sizes, SHORT_NAMES[dtype])


def mm(
    layouts: str, sizes: Shape, target: float | None = None, dtype: torch.dtype = bfloat16
) -> Case:
    """In `layouts`, "n" is row-major."""
    m, n, k = sizes

    def inputs(device: str) -> tuple[Tensor, ...]:
        draw = partial(torch.randn, dtype=dtype, device=device)
        pairs = zip(((m, k), (k, n)), layouts, strict=True)
        return tuple(
            draw(shape) if layout == "n" else draw(shape[::-1]).T for shape, layout in pairs
        )

    return Case(
        "products",
        _name(f"mm {layouts}", sizes, dtype),
        inputs,
        tileops.mm,
        torch.mm,
        target,
        flops=2 * m * n * k,
        peers={"quack": quack_products.mm},
        recipe=Recipe(lambda sizes, dtype: mm(layouts, sizes, None, dtype), sizes, dtype, HALVES),
        margins=Margins(1.03, 1.5, 2.5),
    )


def gelu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, w, bias), approximate="tanh")


def swiglu(x: Tensor, w: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, w)) * F.linear(x, up)


def residual(x: Tensor, w: Tensor, y: Tensor) -> Tensor:
    return y + F.linear(x, w)


def mlp(x: Tensor, w: Tensor, up: Tensor, down: Tensor, skip: Tensor) -> Tensor:
    return skip + F.linear(swiglu(x, w, up), down)


def head_loss(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, w).float(), target)


def policy_terms(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    log_p = (F.linear(x, w).float() / 0.7).log_softmax(-1)
    return log_p.gather(-1, target[:, None])[:, 0] - 0.01 * (log_p.exp() * log_p).sum(-1)


EPILOGUE = "products with an epilogue", False, Margins(0.97, 1.25, 2.5)
KINDS = {
    gelu: (1, *EPILOGUE),
    swiglu: (2, *EPILOGUE),
    residual: (1, *EPILOGUE),
    mlp: (9, EPILOGUE[0], True, Margins(0.93, 1.5, 0)),
    head_loss: (3, "heads", True, Margins(0.95, 1.4, 0)),
    policy_terms: (3, "heads", True, Margins(1.15, 1.85, 0)),
}
"""The fewest products, the group, whether the backward is timed too, and the margins."""


def _cublaslt(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return torch._addmm_activation(bias, x, w.T, use_gelu=True)


PEERS: dict[Function, Any] = {
    gelu: {"cublaslt": lambda: _cublaslt, "quack": quack_products.gelu},
    swiglu: {"quack": quack_products.swiglu},
    residual: {"quack": quack_products.linear},
}


def fused(
    function: Function, sizes: Shape, target: float | None = None, dtype: torch.dtype = bfloat16
) -> Case:
    (m, n, k), (products, group, backward, margins) = sizes, KINDS[function]
    shapes = {"x": (m, k), "skip": (m, k), "w": (n, k), "up": (n, k), "down": (k, n)}
    shapes |= {"bias": (1, n), "y": (m, n)}

    def draw(name: str, device: str) -> Tensor:
        if name == "target":
            return torch.randint(n, (m,), device=device)
        x = torch.empty(shapes[name], dtype=dtype, device=device)
        x.normal_(std=x.shape[1] ** -0.5 if name in ("w", "up", "down") else 1)
        return (x[0] if name == "bias" else x).requires_grad_(backward)

    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    built_in = partial(tileops.linear_cross_entropy, out_dtype=torch.float32)
    return Case(
        group,
        _name(function.__name__ + (" fwd+bwd" if backward else "(linear)"), sizes, dtype),
        lambda device: tuple(draw(name, device) for name in names),
        built_in if function is head_loss else tileops.fuse(function),
        function,
        target,
        flops=products * 2 * m * n * k,
        peers=PEERS.get(function, {}),
        recipe=Recipe(
            lambda sizes, dtype: fused(function, sizes, None, dtype), sizes, dtype, HALVES
        ),
        margins=margins,
    )


CASES = [
    mm("nt", (256, 4096, 4096), 19.1),
    mm("nt", (512, 14336, 4096), 90.1),
    mm("nt", (1024, 1024, 1024), 6.5),
    mm("nt", (2048, 2048, 2048), 25.8),
    mm("nt", (4096, 384, 4096), 21.7),
    mm("nt", (8192, 768, 768), 17.8),
    mm("nt", (8192, 3072, 768), 61.9),
    mm("nn", (8192, 768, 3072), 54.6),
    mm("tn", (3072, 768, 8192), 55.4),
    mm("tn", (14336, 4096, 8192), 1236),
    mm("nt", (16384, 4096, 256), 70.3),
    fused(gelu, (8192, 3072, 768), 64.8),
    fused(gelu, (25216, 4096, 1024), 307.4),
    fused(swiglu, (8192, 14336, 4096), 2606),
    fused(swiglu, (8192, 3072, 1024), 165.4),
    fused(swiglu, (16, 14336, 4096), 85.0),
    fused(residual, (8192, 1024, 3072), 79.2),
    fused(mlp, (8192, 3072, 1024)),
    fused(head_loss, (4096, 128256, 4096), 19078),
    fused(head_loss, (4096, 151936, 1024), 6301),
    fused(policy_terms, (4096, 128256, 4096), 26019),
    fused(policy_terms, (4096, 151936, 1024), 8845),
]
