"""What the ops of several families ask of their arguments."""

from typing import Any

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def autocasts(x: Any) -> bool:
    """Whether CUDA autocast converts this argument."""
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64


def unwrapped(number: Any) -> Any:
    """PyTorch's functions take NumPy's scalars, and a schema's `Scalar` does not."""
    if type(number) in (int, float) or torch.compiler.is_dynamo_compiling():
        return number
    return number.item() if type(number).__module__ == "numpy" and not number.ndim else number
