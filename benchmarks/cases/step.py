"""Plain PyTorch calls of a training step, under `enable`."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, bfloat16, float32
from torch.optim.adamw import adamw

import torch_tileops as tileops

from ..case import SHORT_NAMES, Case, Function, Recipe, Shape, label

LAYERS = 28
OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "lr": 1e-3, "weight_decay": 0.01}


def _case(name: str, inputs: Function, function: Function, *args: Any, **options: Any) -> Case:
    def enabled(*tensors: Tensor) -> Any:
        with tileops.enable():
            return function(*tensors)

    return Case("under enable", name, inputs, enabled, function, *args, **options)


def _model(width: int, dtype: torch.dtype) -> tuple[list[Shape], str, int]:
    """Its parameters' shapes, its name and its bytes."""
    layer: list[Shape] = [(width, width)] * 2 + [(3 * width, width)] * 2 + [(width,)] * 3
    name = f"{len(layer) * LAYERS} tensors {width} wide {SHORT_NAMES[dtype]}"
    return layer * LAYERS, name, sum(map(math.prod, layer)) * LAYERS * dtype.itemsize


def optimizer(shape: Shape, dtype: torch.dtype, target: float | None = None) -> Case:
    shapes, name, size = _model(shape[0], dtype)

    def inputs(device: str) -> tuple[Tensor, ...]:
        draws = torch.randn, torch.randn, torch.randn, torch.rand
        tensors = [draw(each, dtype=dtype, device=device) for draw in draws for each in shapes]
        return *tensors, *[torch.ones((), device=device) for _ in shapes]

    def step(*tensors: Tensor) -> list[Tensor]:
        *lists, steps = [
            list(tensors[i : i + len(shapes)]) for i in range(len(tensors))[:: len(shapes)]
        ]
        params, grads, means, squares = lists
        flags: dict[str, Any] = {"fused": True, "amsgrad": False, "maximize": False, "eps": 1e-8}
        adamw(params, grads, means, squares, [], steps, **flags, **OPTIONS)
        return [*params, *means]

    recipe = Recipe(optimizer, shape, dtype)
    return _case(
        f"AdamW {name}", inputs, step, target, 7 * size, is_compilable=False, recipe=recipe
    )


def clipping(shape: Shape, dtype: torch.dtype, target: float | None = None) -> Case:
    shapes, name, size = _model(shape[0], dtype)

    def inputs(device: str) -> tuple[Tensor, ...]:
        return tuple(torch.randn(each, dtype=dtype, device=device) for each in shapes)

    def clip(*grads: Tensor) -> list[Tensor]:
        params = [grad.detach() for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        return [torch.nn.utils.clip_grad_norm_(params, 1000.0), *grads]

    recipe = Recipe(clipping, shape, dtype)
    return _case(
        f"clip_grad_norm_ {name}",
        inputs,
        clip,
        target,
        3 * size,
        is_compilable=False,
        recipe=recipe,
    )


def binary(
    name: str, is_mixed: bool, shape: Shape, dtype: torch.dtype, target: float | None = None
) -> Case:
    def inputs(device: str) -> tuple[Tensor, ...]:
        a, b = (torch.randn(shape, dtype=dtype, device=device) for _ in range(2))
        return a.to(memory_format=torch.channels_last) if is_mixed else a, b

    title = f"{name} {label(shape, dtype)}{' one channels_last' * is_mixed}"
    recipe = Recipe(partial(binary, name, is_mixed), shape, dtype)
    return _case(title, inputs, getattr(torch.ops.aten, name), target, recipe=recipe)


def stack(shape: Shape, dtype: torch.dtype, target: float | None = None) -> Case:
    batch, heads, tokens, width = shape

    def inputs(device: str) -> tuple[Tensor, ...]:
        draw = partial(torch.randn, batch, tokens, heads, width, dtype=dtype, device=device)
        return tuple(draw().transpose(1, 2) for _ in range(3))

    name, recipe = f"stack of 3 {label(shape, dtype)} transposed", Recipe(stack, shape, dtype)
    return _case(name, inputs, lambda *parts: torch.stack(parts), target, recipe=recipe)


CASES = [
    optimizer((1024,), bfloat16, 1205),
    optimizer((1024,), float32, 2406),
    clipping((1024,), bfloat16, 518.9),
    binary("silu_backward", True, (16, 320, 64, 64), bfloat16, 50.2),
    binary("add_", True, (16, 320, 64, 64), bfloat16, 50.2),
    binary("gelu_backward", False, (25216, 3072), bfloat16, 158.5),
    stack((128, 12, 197, 64), bfloat16, 89.1),
]
