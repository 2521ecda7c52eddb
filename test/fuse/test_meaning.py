"""A fused function means what the plain one does, whatever it reads and however it is called."""

import collections
import functools
import inspect
import logging
import math
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_tileops as tileops
from support import meta

each_form = pytest.mark.parametrize(
    "form", [tileops.fuse, tileops.pointwise], ids=["fuse", "pointwise"]
)

SCALE, SETTINGS = 2.5, {"scale": 1.5, "layers": [0.25]}


def assert_fused_like_plain(fused, *args, **kwargs):
    assert tileops.explain(fused, *args, arch="sm_90", **kwargs).reason is None
    plain = functools.partial(
        fused.__wrapped__, *[fused.__self__] if inspect.ismethod(fused) else []
    )
    torch.testing.assert_close(fused(*args, **kwargs), plain(*args, **kwargs))


@each_form
def test_values_from_outside_are_current(form, graphs, monkeypatch):
    x, config = torch.randn(4, 8, device=graphs), types.SimpleNamespace(shift=0.1, is_odd=False)
    offset, weight, activation = 3.3, torch.randn(8, device=graphs), torch.tanh

    def helper(x):
        return x * SCALE

    @form
    def function(x):
        y = activation(helper(x)) * SETTINGS["scale"] + SETTINGS["layers"][0] + config.shift
        return (-y if config.is_odd else y) * weight + offset

    assert_fused_like_plain(function, x)
    for change in (
        lambda: monkeypatch.setitem(globals(), "SCALE", 0.7),
        lambda: monkeypatch.setitem(SETTINGS, "scale", -0.0),
        lambda: monkeypatch.setitem(SETTINGS, "scale", 4),
        lambda: monkeypatch.setitem(SETTINGS, "layers", [0.6, 1]),
        lambda: setattr(config, "shift", x.abs()),
        lambda: setattr(config, "is_odd", True),
        lambda: weight.mul_(2),
    ):
        change()
        assert_fused_like_plain(function, x)
    offset, weight, activation = 4.4, torch.randn(4, 1, device=graphs), lambda x: x.sin() + offset
    assert_fused_like_plain(function, x)
    offset = 5.5
    assert_fused_like_plain(function, x)


def test_a_number_from_outside_that_changes_needs_no_new_op(graphs):
    state, x = {}, torch.randn(4, 8, device=graphs)
    function = tileops.fuse(lambda x: (x * state["scale"]).sum(-1))
    counts = set()
    for state["scale"] in (0.11, 0.12, 0.13):
        assert_fused_like_plain(function, x)
        counts.add(len(tileops.runtime.registry.OPS))
    assert len(counts) == 1


def test_a_function_that_was_replaced_is_called(graphs, monkeypatch):
    function, x = tileops.fuse(lambda x: F.silu(x).sum(-1)), torch.randn(4, 8, device=graphs)
    assert_fused_like_plain(function, x)
    monkeypatch.setattr(F, "silu", lambda x: x * x)
    assert_fused_like_plain(function, x)


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(width)), 0.1
        self.after = nn.Sequential(nn.LayerNorm(width), nn.GELU())

    @property
    def scale(self):
        return 1 + self.weight

    @tileops.fuse
    def forward(self, x):
        y = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.scale
        bias = getattr(self, "bias", None)
        return self.after(y if bias is None else y + bias) * (2 if self.training else 1)


def test_a_method_follows_its_module(graphs):
    first, second = (Norm(40).to(graphs) for _ in range(2))
    x = torch.randn(6, 40, device=graphs)
    for change in (
        lambda: None,
        lambda: setattr(first, "eps", 0.5),
        lambda: setattr(first, "weight", nn.Parameter(x[0].clone())),
        lambda: setattr(first, "bias", nn.Parameter(x[1].clone())),
        first.eval,
        lambda: first.after.append(nn.Tanh()),
        lambda: first.after[0].register_forward_hook(lambda module, args, y: 3 * y),
    ):
        change()
        for module in (first, second):
            assert_fused_like_plain(module.forward, x)
    results = first(x), Norm.forward.__wrapped__(first, x)
    grads = [torch.autograd.grad(y.square().sum(), list(first.parameters())) for y in results]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


@each_form
@pytest.mark.parametrize(
    "function",
    [
        lambda x, b: x + 1 if isinstance(b, torch.Tensor) else x * b,
        lambda x, b: x + 1 if isinstance(b, float) else x * b,
        lambda x, b: x + 1 if type(b) is int else x * b,
        lambda x, b: x + 1 if b is True else x * b,
        lambda x, b: x + 1 if x.dtype is torch.int64 else x * b,
        lambda x, b: x + 1 if not torch.is_tensor(b) and b > 2.2 else x * b,
        lambda x, b: x * (1 if torch.is_tensor(b) else math.sqrt(b) + np.exp(b / 9)),
        lambda x, b: x * (1 if torch.is_tensor(b) else [1, 2, 4, 8][int(b)] + len(f"{b}")),
        lambda x, b: x * (b * 2**40 * 2**40 / 2**79),
    ],
)
def test_branches_and_arithmetic_on_arguments_are_pythons(form, function, graphs):
    fused = form(function)
    for x in (torch.randn(8, device=graphs), torch.arange(8, device=graphs)):
        for b in (2.0, 2.5, 2, 3, True):
            assert_fused_like_plain(fused, x, b)


def accumulate(x, b):
    y = x * 2
    y += b
    return y


@each_form
@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (accumulate, 1, 0.5),
        (lambda x, b: x * (1 / b), 2.0, 0.0),
        (lambda x, b: x * (b**2), 2.0, 1e200),
        (lambda x, b: torch.add(x, x, alpha=b), 2, 2**31),
        (lambda x, b: x.masked_fill(x > 0, b), 2, 2**31),
        (lambda x, b: x.half().masked_fill(x > 0, b), 2.0, 1e6),
        (lambda x, b: x + x.new_tensor(b), 1, 2**40),
        (lambda x, b: x.clamp(b), 1, None),
        (lambda x, b: (x > 0) - b if b is True else x - b, 1, True),
    ],
)
def test_errors_are_eagers(form, function, good, bad, graphs):
    fused, x = form(function), torch.arange(8, dtype=torch.int32, device=graphs)
    torch.testing.assert_close(fused(x, good), function(x, good))
    with pytest.raises(Exception) as wanted:
        function(x, bad)
    with pytest.raises(wanted.type) as raised:
        fused(x, bad)
    assert str(raised.value) == str(wanted.value)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


CALLS, TABLE = [], np.ones(3)


def counting(x):
    SETTINGS["calls"] = SETTINGS.get("calls", 0) + 1
    return x * 2


UNFUSABLE = {
    "cumsum": lambda x: x.cumsum(-1),
    "bmm": lambda x: x[None].bmm(x[None]),
    "sum over dimensions other than the last": lambda x: x.sum(0),
    "branch on a tensor's value": lambda x: x if x.sum() > 0 else -x,
    "as a Python number": lambda x: x * x.max().item(),
    "dropout": lambda x: x + 0 * F.dropout(x, 0.5),
    "randn_like": lambda x: x + 0 * torch.randn_like(x),
    "call of random": lambda x: x + 0 * random.random(),
    "call of append": lambda x: (CALLS.append(1), x * 2)[1],
    "autograd.Function": Reversed.apply,
    "custom autograd.Function": functools.partial(Reversed.apply),
    "ndarray": lambda x: x * TABLE[0],
    "in-place add": lambda x: x.detach().add_(0),
    "view of an argument": lambda x: (x * 2, x[None]),
    "do not line up": lambda x: x - x.sum(-1),
    "then used with values of the rows": lambda x: x.sum(-1) / x.sum(),
    "float64": lambda x: x.double().sum(-1),
    "effect would be lost": counting,
}


@pytest.mark.parametrize("named", UNFUSABLE)
def test_what_cannot_be_fused_runs_plain_and_is_named(named, device, caplog):
    function, x = UNFUSABLE[named], torch.randn(8, 8, device=device)
    fused = tileops.fuse(lambda x: function(x))
    with tileops.mode("auto"), caplog.at_level(logging.INFO, "torch_tileops"):
        for _ in range(2):
            torch.testing.assert_close(fused(x), function(x), rtol=0, atol=0)
        assert named in caplog.text and named in tileops.explain(fused, x, arch="sm_90").reason
    with tileops.mode("force"), pytest.raises(tileops.Declined, match=named):
        fused(x)


def test_a_side_effect_happens_once_in_each_call(device, monkeypatch):
    monkeypatch.setitem(SETTINGS, "calls", 0)
    seen, x = [], torch.ones(4, device=device)
    with tileops.mode("auto"):
        for _ in range(3):
            tileops.fuse(counting)(x), tileops.fuse(lambda x: (seen.append(1), x + 1)[1])(x)
    assert SETTINGS["calls"] == len(seen) == 3


Pair = collections.namedtuple("Pair", "low high")


def test_arguments_and_results_may_be_nested_and_named(graphs):
    @tileops.fuse
    def function(xs, options, *, scale=1.25, dim=-1):
        parts = []
        for x in xs:
            parts.append(x * scale + options["shift"])
        return {"pair": Pair(sum(parts).amin(dim), parts[0].amax(dim)), "first": xs[0], "no": None}

    x, y = torch.randn(2, 4, 8, device=graphs)
    for xs in ([x, y], [y, x], [x, x], (x, y, x * y)):
        assert_fused_like_plain(function, xs, {"shift": y})
        assert_fused_like_plain(function, xs, scale=0.3, options={"shift": 2}, dim=1)
    assert function([x], {"shift": 1})["first"] is x


def test_no_grad_inside_stops_the_gradient(graphs):
    def function(x):
        with torch.no_grad():
            scale = x.abs().amax(-1, keepdim=True)
        return x / scale, scale

    x = torch.randn(4, 8, device=graphs, requires_grad=True)
    ours, eager = tileops.fuse(function)(x), function(x)
    assert not ours[1].requires_grad
    torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y, _ in (ours, eager)])


def test_on_the_cpu_it_is_the_plain_function():
    def function(x):
        return (x * 0.3).softmax(-1).square().sum(-1)

    x = torch.randn(4, 100, dtype=torch.bfloat16)
    assert torch.equal(tileops.fuse(function)(x), function(x))
    assert "cpu" in tileops.explain(tileops.fuse(function), x).reason
    assert tileops.explain(tileops.fuse(function), meta(4, 4096), arch="sm_90").route == "resident"


@pytest.mark.parametrize("shape", [(0, 8), (8, 0)])
def test_empty_tensors_get_eagers_answer(shape, graphs):
    x = torch.ones(shape, device=graphs)
    for function in (lambda x: x.softmax(-1).sum(-1), lambda x: x * 2):
        torch.testing.assert_close(tileops.fuse(function)(x), function(x))


def test_only_a_function_can_be_fused():
    with pytest.raises(TypeError, match=r"tileops\.fuse takes a function"):
        tileops.fuse("softmax")
