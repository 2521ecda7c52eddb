"""Our ops under Inductor."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import torch_tileops as tileops
from support import KERNEL_DEVICE, as_tuple
from support.entries import ENTRIES
from support.opinfo import maker
from torch_tileops.expr.operations import FAST
from torch_tileops.integrations import inductor

DEVICE = KERNEL_DEVICE or "cpu"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@tileops.pointwise
def bump(x, scale):
    return tileops.fast_exp(-x * x) * scale


def chain(x, y):
    gated = tileops.swiglu(bump(x + 1, 0.5), tileops.mul(y, 3))
    return tileops.where(tileops.lt(x, y), gated, tileops.cast(y.half(), torch.float32)) * 2


def with_gradients(function, inputs):
    results = as_tuple(function(*inputs))
    loss = sum(y.float().square().sum() for y in results)
    wanted = [x for x in inputs if x.requires_grad]
    grads = torch.autograd.grad(loss, wanted, materialize_grads=True) if loss.requires_grad else ()
    return [y.detach().to(torch.float32, copy=True) for y in (*results, *grads)]


def test_elementwise_ops_fuse_with_their_neighbours_in_both_directions():
    inputs = [torch.randn(33, 65, device=DEVICE, requires_grad=True) for _ in range(2)]
    compiled = torch.compile(chain, fullgraph=True)
    ours, codes = run_and_get_code(with_gradients, compiled, inputs)
    torch.testing.assert_close(ours, with_gradients(chain, inputs), rtol=2e-3, atol=2e-3)
    assert len(codes) == 2
    for code in codes:
        assert "= torch.ops.tileops" not in code and code.count("= async_compile.") == 1


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_fast_ops_stay_fast(dtype, gpu):
    def every_fast_op(x):
        return [getattr(tileops, name)(x) for name in FAST]

    x = torch.linspace(0.3, 1.27, 999, device=gpu, dtype=dtype)
    ours, (code,) = run_and_get_code(torch.compile(every_fast_op, fullgraph=True), x)
    torch.testing.assert_close(ours, every_fast_op(x))
    assert all(f"{name}.approx" in code for name in ("ex2", "lg2", "sin", "cos", "div"))
    assert "= torch.ops.tileops" not in code


@pytest.mark.parametrize("family", sorted({entry.ours.__module__ for entry in ENTRIES}))
def test_every_op_runs_forward_and_backward_with_reduced_overhead(family):
    calls = []
    for entry in ENTRIES:
        if entry.ours.__module__ == family and not entry.name.endswith("_"):
            dtype = torch.float32 if torch.float32 in entry.dtypes else entry.dtypes[0]
            (x, *rest), kwargs = entry.example(maker(DEVICE, dtype, low=0.5, high=2))
            calls.append((entry.ours, x.requires_grad_(x.is_floating_point()), rest, kwargs))

    def all_of_them(*inputs):
        results = []
        for (function, _, rest, kwargs), x in zip(calls, inputs, strict=True):
            results += as_tuple(function(x, *rest, **kwargs))
        return results

    inputs = [x for _, x, _, _ in calls]
    compiled = torch.compile(all_of_them, fullgraph=True, mode="reduce-overhead")
    wanted = with_gradients(all_of_them, inputs)
    for _ in range(3):  # A warm-up, the capture and a replay.
        torch.testing.assert_close(with_gradients(compiled, inputs), wanted, rtol=4e-3, atol=1e-4)


def test_a_graph_from_other_sources_is_not_served_from_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x = torch.ones(3, 5, device=DEVICE, requires_grad=True)

    def hits():
        """Of the cache that holds the gradient formulas, and of the one that holds the code."""
        torch._dynamo.reset()
        counters.clear()
        torch.compile(lambda x: tileops.sum(x, 1), fullgraph=True)(x).sum().backward()
        traced, lowered = counters["aot_autograd"], counters["inductor"]
        return traced["autograd_cache_hit"], lowered["fxgraph_cache_hit"]

    assert not any(hits()) and all(hits())
    monkeypatch.setattr(inductor.sources, "of_package", lambda: "another release")
    assert not any(hits())
