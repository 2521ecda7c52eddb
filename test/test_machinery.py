"""Every op under PyTorch's machinery: opcheck, tracing, transforms, autocast and autograd."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_tileops as tileops
from support import FLOATS, as_tuple
from support.entries import ENTRIES
from support.opinfo import maker

each_entry = pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)


def example(entry, device, dtype=torch.float32):
    """Our op and eager's as functions of the first argument, and a value for it."""
    dtype = dtype if dtype in entry.dtypes else entry.dtypes[0]
    (x, *rest), kwargs = entry.example(maker(device, dtype, low=0.5, high=2))
    return (
        lambda x: entry.ours(x, *rest, **kwargs),
        lambda x: entry.eager(x, *rest, **kwargs),
        x,
    )


def loss_of(function):
    return lambda x: sum(y.float().square().sum() for y in as_tuple(function(x)))


def differentiable_example(entry, device):
    ours, eager, x = example(entry, device)
    try:
        torch.autograd.grad(loss_of(eager)(x.requires_grad_()), x)
    except RuntimeError:
        pytest.skip("eager has no gradient to compare with")
    return loss_of(ours), loss_of(eager), x


def assert_close(ours, eager):
    """Gradients are compared closely in test_opinfo. Here they must be the right ones."""
    for got, wanted in zip(as_tuple(ours), as_tuple(eager), strict=True):
        assert got.dtype == wanted.dtype
        assert (got.double() - wanted.double()).norm() <= 0.02 * wanted.double().norm() + 1e-5


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tileops":
            self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


@each_entry
def test_opcheck_passes(entry, device):
    ours, _, x = example(entry, device)
    with Recorder() as recorder:
        ours(x.requires_grad_(x.is_floating_point()))
    assert recorder.calls
    for op, args, kwargs in recorder.calls:
        torch.library.opcheck(op, args, kwargs)


@each_entry
def test_it_traces_whole_and_fake_strides_are_the_real_ones(entry, device):
    ours, _, x = example(entry, device)
    torch._dynamo.reset()
    for given in (x, x.mT.contiguous().mT):
        traced = []

        def backend(graph, _, traced=traced):
            (results,) = graph.graph.find_nodes(op="output")[0].args
            traced += [node.meta["example_value"] for node in results]
            return graph

        results = as_tuple(torch.compile(ours, backend=backend, fullgraph=True)(given))
        assert_close(results, ours(given))
        layouts = [
            sorted((str(y.dtype), y.shape, y.stride()) for y in ys) for ys in (traced, results)
        ]
        assert layouts[0] == layouts[1]


@each_entry
def test_dynamic_sizes_compile_once_forward_and_backward(entry, device):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(entry.ours, backend=counter, fullgraph=True, dynamic=True)
    dtype = torch.float32 if torch.float32 in entry.dtypes else entry.dtypes[0]
    make = maker(device, dtype, low=0.5, high=2)
    leading = entry.example(make)[0][0].shape[0]
    counts = set()
    for length in (37, 38, 41, 64, 67):
        # The size of the first dimension is replaced wherever it occurs.
        (x, *rest), kwargs = entry.example(
            lambda *shape, n=length, **o: make(*(n if s == leading else s for s in shape), **o)
        )
        x.requires_grad_(x.is_floating_point() and not entry.name.endswith("_"))
        got, wanted = compiled(x, *rest, **kwargs), entry.ours(x, *rest, **kwargs)
        assert_close(got, wanted)
        if as_tuple(wanted)[0].requires_grad:
            assert_close(*(torch.autograd.grad(loss_of(as_tuple)(y), x) for y in (got, wanted)))
        counts.add(counter.frame_count)  # A float argument makes Dynamo start the first one over.
    assert len(counts) == 1


@each_entry
def test_it_exports(entry, device):
    ours, _, x = example(entry, device)
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: as_tuple(ours(x))})()
    program = torch.export.export(module, (x,))
    assert "torch.ops.tileops" in str(program)
    assert_close(program.module()(x), ours(x))


@each_entry
def test_a_subclass_gets_eagers_answer_in_inference_mode_too(entry, device):
    ours, eager, x = example(entry, device)
    if entry.name.endswith("_"):
        pytest.skip("the two halves of the subclass would be written separately")
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            results = as_tuple(ours(TwoTensor(x.clone(), x + 1)))
            wrapped = [(i, y) for i, y in enumerate(results) if isinstance(y, TwoTensor)]
            assert wrapped
            for i, y in wrapped:
                assert_close((y.a, y.b), (as_tuple(eager(x))[i], as_tuple(eager(x + 1))[i]))


@each_entry
def test_transforms_give_eagers_answer(entry, device):
    ours, eager, x = differentiable_example(entry, device)
    x, tangent = x.detach(), torch.rand_like(x)
    assert_close(torch.func.grad(ours)(x), torch.func.grad(eager)(x))
    assert_close(torch.func.jvp(ours, (x,), (tangent,)), torch.func.jvp(eager, (x,), (tangent,)))
    batch = torch.stack([x, x + 0.25])
    assert_close(torch.vmap(ours)(batch), torch.vmap(eager)(batch))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        assert_close(*(tuple(forward_ad.unpack_dual(f(dual))) for f in (ours, eager)))


@each_entry
def test_double_backward_gives_eagers_answer(entry, device):
    ours, eager, x = differentiable_example(entry, device)

    def second(loss):
        (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
        return torch.autograd.grad(first.float().square().sum(), x, materialize_grads=True)

    assert_close(second(ours), second(eager))


@each_entry
def test_backward_can_be_repeated_and_checkpointed(entry, device):
    ours, _, x = differentiable_example(entry, device)
    loss, before = ours(x), x.detach().clone()
    first, again = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    (recomputed,) = torch.autograd.grad(checkpoint(ours, x, use_reentrant=False), x)
    assert torch.equal(first, again) and torch.equal(first, recomputed) and torch.equal(x, before)


@each_entry
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_autocast_picks_eagers_dtypes(entry, dtype, device):
    ours, eager, x = example(entry, device, dtype)
    with torch.autocast(device, torch.bfloat16):
        wanted = eager(x)
        assert_close(ours(x), wanted)
        with tileops.mode("eager"):
            assert_close(ours(x), wanted)
