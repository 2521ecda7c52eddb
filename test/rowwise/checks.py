"""Compares a row op's results and gradients with float64, beside eager's."""

import pytest
import torch
from rowwise import plain
from torch.utils._pytree import tree_leaves, tree_map

import torch_tileops as tileops
from support import as_tuple
from support.accuracy import assert_accurate, to_float64
from torch_tileops.runtime import geometry

OPS = ["softmax", "log_softmax", "rms_norm", "add_rms_norm", "layer_norm", "cross_entropy"]


def needs_arch(arch):
    if geometry.installed_gpu(0).arch < arch:
        pytest.skip(f"needs sm_{arch}")


def randn(device, dtype, *shape):
    return torch.randn(shape, device=device).to(dtype)


def classes(device, count, *shape):
    return torch.randint(count, shape, device=device)


def check(name, x, arrange=lambda x: x):
    """A typical call on the rows of `x`. `arrange` lays out what has the shape of `x`."""
    width = x.shape[-1]
    weight, bias = (randn(x.device, x.dtype, width) for _ in range(2))
    args, options = {
        "softmax": ((-1,), {}),
        "log_softmax": ((-1,), {}),
        "rms_norm": (([width], weight, 1e-5), {}),
        "add_rms_norm": ((arrange(torch.randn_like(x)), weight, 1e-5), {}),
        "layer_norm": (([width], weight, bias), {}),
        "cross_entropy": ((classes(x.device, width, len(x)),), {"reduction": "none"}),
    }[name]
    check_call(name, arrange(x), *args, arrange=arrange, **options)


def check_call(name, *args, arrange=lambda x: x, frozen=(), **options):
    """Every floating-point tensor gets a gradient, unless it is among the `frozen`."""

    def leaf(x):
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return x.detach().requires_grad_() if is_float and all(x is not y for y in frozen) else x

    def run(function, args, options, grads):
        results = as_tuple(function(*args, **options))
        inputs = [x for x in tree_leaves((args, options)) if getattr(x, "requires_grad", False)]
        pairs = [(y, grad) for y, grad in zip(results, grads, strict=True) if y.requires_grad]
        outputs, given = zip(*pairs, strict=True)
        return *results, *torch.autograd.grad(outputs, inputs, given)

    call, eager = tree_map(leaf, (args, options)), getattr(plain, name)
    with torch.no_grad():
        results = as_tuple(getattr(tileops, name)(*args, **options))
    grads = [arrange(torch.randn_like(y)) if y.dim() > 1 else torch.randn_like(y) for y in results]
    ours = run(getattr(tileops, name), *call, grads)
    assert_accurate(ours, run(eager, *call, grads), run(eager, *to_float64((*call, grads))))
    torch.testing.assert_close(results, ours[: len(results)], rtol=0, atol=0, equal_nan=True)
