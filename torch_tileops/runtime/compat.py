"""PyTorch's private names. Nothing else in the package uses one."""

import torch
from torch import Tensor


def is_batched(x: Tensor) -> bool:
    """Whether `vmap`, or `is_grads_batched`, has put several gradients into this one."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(x) or functorch.is_functorch_wrapped_tensor(x)
