"""Every op under PyTorch's machinery: opcheck, tracing, transforms, autocast and autograd."""

import gc
import itertools
import re
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_tileops as tileops
from support import FLOATS, as_tuple, output_of
from support.entries import ENTRIES, assert_close, each_entry, example, maker_for, resized_example
from support.recorder import Recorder

NO_IMAGES = ("contiguous", "mm", "bmm", "addmm", "linear", "cross_entropy", "linear_cross_entropy")
NO_IMAGES += ("grouped_mm", "scaled_mm", "moe")
"""Their examples have no 4-d form."""


def loss_of(function):
    return lambda x: sum(y.float().square().sum() for y in as_tuple(function(x)))


def differentiable_example(entry, device):
    ours, eager, x = example(entry, device)
    try:
        torch.autograd.grad(loss_of(eager)(x.requires_grad_()), x)
    except RuntimeError:
        pytest.skip("eager has no gradient to compare with")
    return loss_of(ours), loss_of(eager), x


def layout_of(x):
    """A stride means nothing for a dimension of size 1."""
    return x.dtype, x.shape, [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1]


@each_entry
def test_opcheck_passes(entry, device):
    ours, _, x = example(entry, device)
    with Recorder() as recorder:
        ours(x.requires_grad_(x.is_floating_point()))
    assert recorder.calls
    for op, args, kwargs in recorder.calls:
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        if entry.name != "scaled_mm":  # It compares arguments by arithmetic that fp8 lacks.
            checks.append("test_schema")
        if op.name().endswith("_forward"):  # The gradient belongs to the op that called it.
            args = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        torch.library.opcheck(op, args, kwargs, test_utils=checks)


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


@pytest.mark.parametrize(
    "entry", [e for e in ENTRIES if e.name not in NO_IMAGES], ids=lambda entry: entry.name
)
def test_fake_strides_are_the_real_ones_for_channels_last_images(entry, device):
    make = maker_for(entry, device)

    def image(*shape, **options):
        x = make(*((2, 6, 3, 10) if shape == (6, 10) else shape), **options)
        return x.to(memory_format=torch.channels_last) if x.dim() == 4 else x

    args, kwargs = entry.example(image)
    kwargs |= {"keepdim": True} if "dim" in kwargs and entry.name != "count_nonzero" else {}
    with tileops.mode("auto"):  # Some decline this layout, and eager's strides must match too.
        real = as_tuple(entry.ours(*args, **kwargs))
    with FakeTensorMode() as mode:
        fake = as_tuple(entry.ours(*tree_map_only(torch.Tensor, mode.from_tensor, args), **kwargs))
    assert list(map(layout_of, fake)) == list(map(layout_of, real))


@each_entry
def test_dynamic_sizes_compile_once_forward_and_backward(entry, device):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(entry.ours, backend=counter, fullgraph=True, dynamic=True)
    counts = set()
    for length in (37, 38, 41, 64, 67):
        (x, *rest), kwargs = resized_example(entry, device, length)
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
def test_a_graph_from_make_fx_loses_no_gradient_in_silence(entry, device):
    ours, _, x = differentiable_example(entry, device)

    def residual(x):
        return ours(x) + x.sum()

    def gradient(function):
        return torch.autograd.grad(function(x), x)

    assert_close(gradient(make_fx(residual, pre_dispatch=True)(x)), gradient(residual))
    assert_close(gradient(torch.no_grad()(make_fx(residual))(x)), gradient(residual))
    below_autograd = make_fx(residual)(x)
    assert_close(below_autograd(x), residual(x))
    if re.search(r"tileops\._\w+_forward", below_autograd.code):
        with pytest.raises(RuntimeError, match=f"tileops.{entry.name} has no gradient"):
            gradient(below_autograd)
    else:
        assert_close(gradient(below_autograd), gradient(residual))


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
def test_gradients_can_be_batched(entry, device):
    differentiable_example(entry, device)
    ours, eager, x = example(entry, device)
    first = [lambda x, f=f: as_tuple(f(x))[0] for f in (ours, eager)]
    wanted = torch.autograd.functional.jacobian(first[1], x)
    with tileops.mode("auto"):
        got = torch.autograd.functional.jacobian(first[0], x, vectorize=True)
        y = first[0](x.requires_grad_())
        basis = torch.eye(y.numel(), dtype=y.dtype, device=device).view(-1, *y.shape)
        (mapped,) = torch.vmap(lambda g: torch.autograd.grad(y, x, g, retain_graph=True))(basis)
    assert_close((got, mapped.view(wanted.shape)), (wanted, wanted))


@each_entry
def test_a_result_can_be_changed_in_place_wherever_eagers_can(entry, device):
    differentiable_example(entry, device)
    ours, eager, x = example(entry, device)
    x.requires_grad_()
    try:
        wanted = torch.autograd.grad(as_tuple(eager(x))[0].mul_(2).float().square().sum(), x)
    except RuntimeError:
        pytest.skip("eager's backward needs the result")
    for mode in ("force" if device == "cuda" else "auto", "eager"):
        with tileops.mode(mode):
            y = as_tuple(ours(x))[0].mul_(2)
            assert_close(torch.autograd.grad(y.float().square().sum(), x), wanted)


@each_entry
def test_a_training_step_is_counted_under_the_ops_own_name(entry, gpu):
    ours, _, x = differentiable_example(entry, gpu)
    before = tileops.stats()
    loss = ours(x)
    name = "clone" if entry.name == "contiguous" else entry.name  # Which is all that it calls.
    assert tileops.stats()[name].launches > before[name].launches
    loss.backward()
    assert not [name for name in tileops.stats().ops if name.startswith("_")]


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "linear", "linear_cross_entropy"])
def test_products_are_seen_by_the_flop_counter(name, device):
    (entry,) = [entry for entry in ENTRIES if entry.name == name]
    counts = []
    for function in differentiable_example(entry, device)[:2]:
        x = example(entry, device)[2].requires_grad_()
        with FlopCounterMode(display=False) as counter:
            function(x).backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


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
def test_each_subset_of_the_inputs_gets_its_gradients_and_nothing_is_overwritten(entry, device):
    differentiable_example(entry, device)
    args, kwargs = entry.example(maker_for(entry, device))
    floats = [x for x in args if torch.is_tensor(x) and x.is_floating_point()]
    for flags in list(itertools.product((False, True), repeat=len(floats)))[1:]:
        for x, flag in zip(floats, flags, strict=True):
            x.requires_grad_(flag)
        inputs = list(itertools.compress(floats, flags))
        pairs = zip(*(as_tuple(f(*args, **kwargs)) for f in (entry.ours, entry.eager)), strict=True)
        ours, eager = zip(*[pair for pair in pairs if pair[1].requires_grad], strict=True)
        weights = [torch.rand_like(y) + 0.5 for y in eager]
        watched = (*floats, *ours, *weights)
        before = [x.detach().clone() for x in watched]
        got = torch.autograd.grad(ours, inputs, weights)
        assert all(map(torch.equal, watched, before))
        assert_close(got, torch.autograd.grad(eager, inputs, weights))


@each_entry
def test_nothing_keeps_a_tensor_of_a_finished_call(entry, device):
    def storages_of_a_step():
        args, kwargs = resized_example(entry, device, 23)  # A size that has no plan yet.
        args[0].requires_grad_(args[0].is_floating_point())
        results = as_tuple(entry.ours(*args, **kwargs))
        if results[0].requires_grad:
            loss_of(as_tuple)(results).backward()
        tensors = filter(torch.is_tensor, tree_leaves((args, results, args[0].grad)))
        return [weakref.ref(x.untyped_storage()) for x in tensors]

    storages = storages_of_a_step()
    if any(storage() is not None for storage in storages):
        gc.collect()  # It is slow, and needed only for the cycles that compiling leaves behind.
    assert storages and all(storage() is None for storage in storages)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "step",
    [
        lambda ops, x, w: ops.sum(x, 1) * w[:, 0],
        lambda ops, x, w: ops.mul(x, w),
        lambda ops, x, w: ops.clone(x) * w,
        lambda ops, x, w: ops.mm(x, w),
        lambda ops, x, w: ops.layer_norm(x, [64], w[0], w[1]),
    ],
    ids=["reductions", "elementwise", "copies", "gemm", "rowwise"],
)
def test_float32_weights_beside_bfloat16_activations_get_eagers_gradients(step, gpu):
    x, w = (torch.rand(64, 64, device=gpu, dtype=t).requires_grad_() for t in FLOATS[1:])
    with torch.autocast(gpu, torch.bfloat16):
        ours, eager = step(tileops, x, w), step(torch, x, w)
    weights = torch.randn_like(eager)
    assert_close(ours, eager)
    assert_close(*(torch.autograd.grad(y, (x, w), weights) for y in (ours, eager)))


def test_every_op_gives_eagers_answer_when_no_kernel_compiles(recorded, tmp_path):
    code = f"""
        import os, sys, warnings
        from support.entries import ENTRIES
        from support.opinfo import maker
        os.environ["TILEOPS_CACHE_DIR"], sys.modules["cutlass"] = "{tmp_path}", None
        warnings.simplefilter("always")

        def step(entry):
            torch.manual_seed(0)
            (x, *rest), kwargs = entry.example(maker("cpu", entry.dtypes[0], low=0.5, high=2))
            y = entry.ours(x.requires_grad_(), *rest, **kwargs)
            y = y[0] if isinstance(y, tuple) else y
            return y, *(torch.autograd.grad(y, x, y) if y.requires_grad else ())

        for entry in ENTRIES:
            got = step(entry)
            with tileops.mode("eager"):
                torch.testing.assert_close(got, step(entry), rtol=0, atol=0, msg=entry.name)
        assert not driver.launches()
    """
    assert output_of(recorded(code)).count("UserWarning: tileops leaves") == 1


@each_entry
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_autocast_picks_eagers_dtypes(entry, dtype, device):
    ours, eager, x = example(entry, device, dtype)
    with torch.autocast(device, torch.bfloat16):
        wanted = eager(x)
        assert_close(ours(x), wanted)
        with tileops.mode("eager"):
            assert_close(ours(x), wanted)
