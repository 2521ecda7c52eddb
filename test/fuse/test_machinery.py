"""Fused functions on every route, and under PyTorch's machinery."""

import gc
import re
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from rowwise.checks import needs_arch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import torch_tileops as tileops
from benchmarks.cases.fused import divergence, entropy, modulate, normalize
from support import meta, offset_copy, output_of, start_python
from support.fused import check_fused, with_gradients
from support.recorder import Recorder
from torch_tileops.runtime import build


def gated_loss(x, w, target):
    x = x.float()
    return F.cross_entropy(x * x.square().mean(-1, keepdim=True).rsqrt() * w, target)


FUNCTIONS = [modulate, normalize, entropy, divergence, gated_loss]
each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)


def arguments(function, rows, width, device, dtype=torch.float32, offset=0):
    def draw(*shape):
        return offset_copy(torch.randn(shape, device=device).to(dtype), offset).requires_grad_()

    if function is modulate:
        return draw(3, rows, width), draw(3, 1, width), draw(3, 1, width)
    if function is gated_loss:
        return draw(rows, width), draw(width), torch.randint(width, (rows,), device=device)
    return tuple(draw(rows, width) for _ in range(2 if function is divergence else 1))


@each_function
@pytest.mark.parametrize("route", ["resident", "cluster", "split", "packed"])
def test_every_route_at_any_width_and_alignment(function, route, gpu):
    needs_arch(90 if route == "cluster" else 80)
    if (function, route) == (modulate, "packed"):
        pytest.skip("its operands are not all dense")
    with tileops.mode("force", route=route):
        for rows, width, offset in ((67, 7, 0), (35, 1000, 0), (35, 1001, 3)):
            args = arguments(function, rows, width, gpu, torch.bfloat16, offset)
            assert tileops.explain(tileops.fuse(function), *args).route == route
            check_fused(function, *args, slack=2)


@each_function
@pytest.mark.parametrize("shape", [(2, 2**20), (8, 151936), (9001, 129), (2100, 1152)], ids=str)
def test_few_long_rows_and_many_short_ones(function, shape, gpu):
    check_fused(function, *arguments(function, *shape, gpu, torch.bfloat16), slack=2)


@pytest.mark.parametrize("function", [normalize, entropy, divergence], ids=lambda f: f.__name__)
def test_it_is_one_kernel_each_way(function, gpu):
    before = tileops.stats()[f"fuse_{function.__name__}"].launches
    with_gradients(tileops.fuse(function), *arguments(function, 64, 1000, gpu))
    assert tileops.stats()[f"fuse_{function.__name__}"].launches == before + 2


@each_function
def test_it_saves_only_inputs_and_values_of_rows(function, graphs):
    args, saved = arguments(function, 5, 40, graphs), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        tileops.fuse(function)(*args)
    further = [x for x in saved if not any(x.data_ptr() == arg.data_ptr() for arg in args)]
    assert further and all(x.numel() <= args[0].numel() // 40 for x in further)


@pytest.mark.parametrize("function", [entropy, divergence], ids=lambda f: f.__name__)
@pytest.mark.parametrize("mask", [torch.finfo(torch.float32).min, -1e4, -torch.inf])
def test_expectations_over_masked_and_shifted_rows(function, mask, graphs):
    x, y = torch.randn(2, 70, 20_000, device=graphs) * 3
    y[:10], x[10:20] = x[:10] + y[:10] / 100, x[10:20] + 1000
    x[20:40, 5000:], y[30:40, 10_000::2] = mask, mask
    check_fused(function, *(x, y)[: 1 + (function is divergence)])


def test_a_thousand_sizes_need_few_kernels():
    fused, names = tileops.fuse(entropy), set()
    for width in [*range(2, 300), *range(1000, 2**20, 1499)]:
        names |= {
            launch.kernel
            for launch in tileops.explain(fused, meta(64, width), arch="sm_90")._answers[0].launches
        }
    assert len(names) <= 12


@each_function
def test_transforms_checkpoints_and_second_derivatives_are_eagers(function, graphs):
    x, *rest = arguments(function, 4, 40, graphs)
    found = []
    for each in (tileops.fuse(function), function):

        def loss(x, each=each):
            return each(x, *rest).sin().sum()

        (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, x.cos()))).tangent
        with tileops.mode("auto"):
            jacobian = torch.autograd.functional.jacobian(loss, x, vectorize=True)
        found.append(
            [
                torch.autograd.grad(first.square().sum(), x),
                torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x),
                torch.func.grad(loss)(x),
                torch.func.jvp(loss, (x,), (x.cos(),)),
                torch.vmap(loss)(torch.stack([x, x + 1])),
                tangent,
                jacobian,
            ]
        )
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


@each_function
def test_it_compiles_whole_and_once_for_all_sizes(function, device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(tileops.fuse(function), backend=counter, fullgraph=True, dynamic=True)
    for rows in (5, 9, 14):
        args = arguments(function, rows, 40, device)
        torch.testing.assert_close(*(with_gradients(f, *args) for f in (compiled, function)))
    assert counter.frame_count == 1


def record_with_jit(function, args):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("it is gone in PyTorch 2.16")
    traced = torch.jit.trace(function, args)
    return traced, str(traced.inlined_graph)


def record_with_fx(function, args):
    traced = torch.fx.symbolic_trace(lambda x: function(x))
    return traced, traced.code


def record_with_make_fx(function, args):
    traced = make_fx(function)(*args)
    return traced, traced.code


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("record", [record_with_jit, record_with_fx, record_with_make_fx])
@pytest.mark.parametrize(
    ("decorator", "function"),
    [(tileops.fuse, lambda x: x.softmax(-1) * x), (tileops.pointwise, lambda x: x.tanh() * x)],
    ids=["fuse", "pointwise"],
)
def test_a_recorded_graph_holds_no_op_of_this_process(decorator, function, record, graphs):
    fused, (x, other) = decorator(function), [torch.randn(n, 40, device=graphs) for n in (4, 7)]
    check_fused(function, x.requires_grad_(), decorator=lambda _: fused, slack=2)
    traced, text = record(lambda x: fused(x), (x,))
    assert not re.search(r"tileops[.:]+_", text)
    other.requires_grad_()
    torch.testing.assert_close(with_gradients(traced, other), with_gradients(function, other))


@each_function
def test_its_ops_pass_opcheck(function, graphs):
    with Recorder() as recorder:
        with_gradients(tileops.fuse(function), *arguments(function, 4, 40, graphs))
    assert len(recorder.calls) == 2
    for op, args, kwargs in recorder.calls:
        detached = [x.detach() if torch.is_tensor(x) else x for x in args]
        torch.library.opcheck(op, detached, kwargs, test_utils=("test_schema", "test_faketensor"))


def test_a_subclass_gets_the_plain_function(device):
    x = torch.randn(4, 8, device=device)
    y = tileops.fuse(entropy)(TwoTensor(x, 2 * x))
    torch.testing.assert_close((y.a, y.b), (entropy(x), entropy(2 * x)))


@pytest.mark.cuda
def test_the_first_call_may_be_captured_in_a_graph(gpu):
    x, graph = torch.randn(8, 3000, device=gpu, requires_grad=True), torch.cuda.CUDAGraph()
    fused = tileops.fuse(lambda x: entropy(x * 1.375))
    with torch.cuda.graph(graph):
        y = fused(x)
        (grad,) = torch.autograd.grad(y.sum(), x)
    x.detach().normal_()
    graph.replay()
    wanted = entropy(x * 1.375)
    torch.testing.assert_close((y, grad), (wanted, *torch.autograd.grad(wanted.sum(), x)))


@pytest.mark.cuda
def test_an_index_out_of_range_stops_with_an_assertion():
    process = start_python("""
        import torch, torch_tileops as tileops
        x, at = torch.ones(2, 100, device="cuda"), torch.tensor([[3], [100]], device="cuda")
        with tileops.mode("force"):
            print(tileops.fuse(lambda x, at: x.exp().gather(-1, at))(x, at))
    """)
    output, _ = process.communicate(timeout=300)
    assert process.returncode and "an index is out of range" in output


def test_threads_may_make_the_first_call_together(graphs):
    fused, x = tileops.fuse(lambda x: (x * 0.123).sum(-1)), torch.randn(4, 64, device=graphs)
    with ThreadPoolExecutor(8) as pool:
        for result in pool.map(fused, [x] * 32):
            torch.testing.assert_close(result, (x * 0.123).sum(-1))


def test_no_tensor_and_no_module_is_kept(graphs):
    norm, x = torch.nn.LayerNorm(8).to(graphs), torch.randn(4, 8, device=graphs)
    fused = tileops.fuse(lambda module, x: module(x).sum(-1))
    gc.collect()
    gc.disable()
    try:
        fused(norm, x).sum().backward()
        watched = [weakref.ref(each) for each in (norm, norm.weight, x)]
        del norm, x
        assert all(each() is None for each in watched)
    finally:
        gc.enable()


def test_a_second_process_compiles_nothing_and_a_repeated_call_traces_nothing(recorded, tmp_path):
    code = """
        import threading
        fused = tileops.fuse(lambda x, t: (x / t).softmax(-1).amax(-1))
        fused(torch.ones(4, 64), 0.7)
        threading.Thread.start = None
        fused(torch.ones(4, 64), 0.8)
        assert len(driver.launches()) == 2
        print("compiles:", tileops.stats().compiles)
    """
    shutil.copy(build.launcher_library(), tmp_path)
    for count in (1, 0):
        assert f"compiles: {count}" in output_of(recorded(code, TILEOPS_CACHE_DIR=tmp_path))
