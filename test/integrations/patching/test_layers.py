"""`patch` on models that are plain `torch.nn`."""

import contextlib
import copy

import pytest
import torch
from integrations.patching.models import ops_of, twins
from torch import nn

import torch_tileops as tileops
from support import run_python
from support.fused import evaluating, with_gradients


def stack():
    return nn.Sequential(
        nn.LayerNorm(24),
        nn.Linear(24, 16),
        nn.RMSNorm((4, 16), eps=0.1),
        nn.Linear(16, 13),
        nn.LayerNorm(13, elementwise_affine=False),
        nn.Linear(13, 8, bias=False),
    )


def test_norms_and_odd_linears_are_replaced():
    report = tileops.patch(stack())
    assert list(report.replaced.values()) == [
        *("layer_norm", "rms_norm", "linear", "layer_norm", "linear")
    ]
    assert list(report.left) == ["1"]
    assert "layer_norm: 0, 4" in str(report) and "cuBLAS is as fast: 1" in str(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_and_gradients_are_the_originals(device, dtype):
    model, patched = twins(stack().to(device, dtype))
    x = torch.randn(3, 4, 24).to(device, dtype)
    results = []
    for each in (patched, model, copy.deepcopy(model).double()):
        y = each(x.to(each[0].weight.dtype))
        results.append([y, *torch.autograd.grad(y.sin().sum(), list(each.parameters()))])
    for ours, eagers, exact in zip(*results, strict=True):
        rounding = 2 * torch.finfo(dtype).eps * exact.norm()
        assert (ours - exact).norm() <= 2 * (eagers - exact).norm() + rounding
    products = {"linear"} if dtype == torch.bfloat16 else set()
    assert ops_of(patched, x) == {"layer_norm", "rms_norm"} | products


@pytest.mark.cuda
def test_float32_layers_under_autocast_reach_kernels(gpu):
    model, patched = twins(stack().to(gpu))
    x, before = torch.randn(3, 4, 24, device=gpu), tileops.stats()["linear"].launches
    with torch.autocast(gpu, torch.bfloat16):
        for ours, original in zip(patched, model, strict=True):
            actual, x = ours(x), original(x)
            torch.testing.assert_close(actual, x, rtol=2e-2, atol=2e-2)
    assert tileops.stats()["linear"].launches > before


def test_the_result_of_a_patched_layer_can_be_changed_in_place(device):
    layers = nn.Sequential(nn.Linear(20, 30), nn.ReLU(inplace=True)).to(device, torch.bfloat16)
    x = torch.randn(2, 3, 20).to(device, torch.bfloat16)
    found = [torch.autograd.grad(each(x).sum(), each[0].weight) for each in twins(layers)]
    torch.testing.assert_close(*found)


def test_a_weight_of_a_tensor_subclass_keeps_pytorchs_op():
    class Quantised(torch.Tensor):
        pass

    _, layer = twins(nn.Linear(5, 3, dtype=torch.bfloat16))
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Quantised))
    assert not ops_of(layer, torch.ones(2, 5, dtype=torch.bfloat16))


def test_a_subclass_is_replaced_only_if_it_computes_as_its_base():
    class Renamed(nn.LayerNorm):
        pass

    class Transposing(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.mT).mT

    report = tileops.patch(nn.Sequential(Renamed(4), Transposing(4), nn.BatchNorm1d(4)))
    assert report.replaced == {"0": "layer_norm"}
    assert "transpose" in report.left["1"] and "BatchNorm1d" in report.left["2"]


class ScaleNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.centres = nn.Parameter(torch.randn(24)), False

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True) if self.centres else x
        return self.gain * x / x.norm(dim=-1, keepdim=True)


class SquaredReLU(nn.Module):
    def forward(self, x):
        return x.relu().square()


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x.softmax(-1)


def test_a_users_own_norm_and_activation_are_fused(device):
    model = nn.Sequential(ScaleNorm(), SquaredReLU(), Counting()).to(device)
    (model, patched), x = twins(model), torch.randn(5, 3, 24, device=device)
    assert tileops.patch(patched).kinds == {"0": "norm", "1": "activation"}
    assert patched[2].calls == 0
    for centres in (False, True):
        model[0].centres = patched[0].centres = centres
        with contextlib.nullcontext() if device != "cpu" else evaluating():
            results = [
                with_gradients(lambda x, _, m=m: m(x), x, m[0].gain) for m in (patched, model)
            ]
            assert len([op for op in ops_of(patched, x) if op.startswith("fuse_")]) == 2
        torch.testing.assert_close(*results)


class Static(nn.Module):
    forward = staticmethod(lambda x: x.relu().square())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modules_that_are_not_plain_python_are_left():
    lazy = ScaleNorm()
    lazy.gain = nn.parameter.UninitializedParameter()
    script = getattr(torch.jit, "script", torch.fx.symbolic_trace)  # It is gone in PyTorch 2.16.
    scripted, graph = script(SquaredReLU()), torch.fx.symbolic_trace(SquaredReLU())
    model = nn.Sequential(nn.LayerNorm(4), scripted, graph, Static(), lazy)
    assert tileops.patch(model).replaced == {"0": "layer_norm"}
    assert model[:4](torch.randn(2, 4)).shape == (2, 4)


def test_a_patch_that_replaces_nothing_warns():
    with pytest.warns(UserWarning, match="replaced nothing") as caught:
        assert not tileops.patch(nn.Linear(8, 8)).replaced
    assert caught[0].filename == __file__


def test_bad_arguments_are_errors():
    for function in (tileops.patch, tileops.unpatch):
        with pytest.raises(TypeError, match=r"torch\.nn\.Module, but got str"):
            function("gpt2")
    with pytest.raises(TypeError, match="keep_logits must be a bool"):
        tileops.patch(stack(), keep_logits="no")


def test_transformers_is_not_needed():
    run_python("""
        import sys, torch, torch_tileops as tileops
        from examples.train_gpt import GPT
        assert tileops.patch(GPT(64, 4, 32, 1)).replaced[""] == "linear_cross_entropy"
        assert "transformers" not in sys.modules and "torch._dynamo" not in sys.modules
    """)
