"""The modules are interchangeable with PyTorch's."""

import copy
import pickle

import pytest
import torch

import torch_tileops as tileops
from torch_tileops import nn

MODULES = [
    ("RMSNorm", (64,), {}),
    ("RMSNorm", ((5, 64),), {"eps": 0.1, "elementwise_affine": False}),
    ("LayerNorm", (64,), {}),
    ("LayerNorm", ((5, 64),), {"eps": 0.1, "bias": False}),
    ("GroupNorm", (1, 5), {}),
    ("GroupNorm", (5, 5), {"eps": 0.1, "affine": False}),
    ("Linear", (64, 37), {}),
    ("Linear", (64, 37), {"bias": False}),
    ("CrossEntropyLoss", (), {}),
    ("CrossEntropyLoss", (torch.rand(5),), {"ignore_index": 1, "label_smoothing": 0.1}),
    ("CrossEntropyLoss", (), {"reduction": "none"}),
]
each_module = pytest.mark.parametrize(("name", "args", "kwargs"), MODULES)


def twins(name, args, kwargs, device, dtype):
    """Ours, loaded from the state dict of PyTorch's, and the inputs of both."""
    ours, theirs = (getattr(m, name)(*copy.deepcopy(args), **kwargs) for m in (nn, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    inputs = [torch.randn(3, 5, 64, device=device, dtype=dtype, requires_grad=True)]
    if name == "CrossEntropyLoss":
        inputs.append(torch.randint(5, (3, 64), device=device))
    return ours.to(device, dtype), theirs.to(device, dtype), inputs


def assert_same_step(ours, theirs, inputs, forward=lambda module, inputs: module(*inputs)):
    results = [forward(module, inputs) for module in (ours, theirs)]
    grad = torch.randn_like(results[1])
    steps = [
        (y, *torch.autograd.grad(y, [inputs[0], *module.parameters()], grad))
        for y, module in zip(results, (ours, theirs), strict=True)
    ]
    for got, wanted in zip(*steps, strict=True):
        assert got.dtype == wanted.dtype
        assert (got.double() - wanted.double()).norm() <= 0.02 * wanted.double().norm()


@each_module
def test_results_and_gradients_are_the_namesakes(name, args, kwargs, device):
    def calls():
        return tileops.stats().launches + tileops.stats().declines

    before = calls()
    assert_same_step(*twins(name, args, kwargs, device, torch.bfloat16))
    assert calls() > before


@each_module
def test_autocast_gives_the_namesakes_dtypes(name, args, kwargs, device):
    def forward(module, inputs):
        with torch.autocast(device, torch.bfloat16):
            return module(*inputs)

    with tileops.mode("auto"):
        assert_same_step(*twins(name, args, kwargs, device, torch.float32), forward)


@each_module
def test_state_dicts_go_both_ways_and_modules_pickle(name, args, kwargs):
    ours, theirs, _ = twins(name, args, kwargs, "cpu", torch.float32)
    restored = pickle.loads(pickle.dumps(ours))
    assert type(restored) is type(ours) and isinstance(ours, type(theirs))
    torch.testing.assert_close(restored.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert not any(theirs.load_state_dict(ours.state_dict())) and repr(ours) == repr(theirs)
