"""The `tileops` backend: what it takes from Inductor, and that the results stand."""

import importlib.metadata

import pytest
import torch
from torch.nn import functional as F

import torch_tileops as tileops
from support import KERNEL_DEVICE, as_tuple, run_python
from torch_tileops.integrations import regions, rewriting
from torch_tileops.runtime.geometry import TYPICAL_GPUS

BF16 = torch.bfloat16
VOCABULARY = 50257


@pytest.fixture(autouse=True)
def planning_for_an_h100(monkeypatch):
    monkeypatch.setattr(rewriting, "gpu_of", lambda device: TYPICAL_GPUS[90])
    torch._dynamo.reset()
    tileops.backend.rewritten.clear()


def ops_in(lines):
    return [line.partition("tileops.")[2].partition("(")[0] for line in lines]


def taken_from(function, *shapes):
    """Traces on the meta device, so that large shapes cost nothing."""
    lines = []

    def backend(graph, _):
        lines.extend(rewriting.rewrite(graph))
        return graph

    inputs = [
        torch.empty(shape, dtype=BF16 if len(shape) > 1 else torch.int64, device="meta")
        for shape in shapes
    ]
    results = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    for got, wanted in zip(as_tuple(results), as_tuple(function(*inputs)), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    return ops_in(lines)


def head_and_loss(x, w, target):
    logits = F.linear(x, w)
    return F.cross_entropy(logits.float().view(-1, w.shape[0]), target), logits


def overwritten_logits(x, target):
    wide = x.float()
    F.relu(x, True)
    return F.cross_entropy(wide, target)


def logits_of_another_mode(x, target):
    with torch.no_grad():
        wide = x.float()
    return F.cross_entropy(wide, target)


def shifted_loss(x, labels):
    wide = x.float()
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous().view(-1)
    return F.cross_entropy(wide.view(-1, x.shape[-1]), shifted.to(wide.device))


@pytest.mark.parametrize(
    ("function", "shapes", "ops"),
    [
        (lambda x: x.sum(1), [(2, 2**22)], ["sum"]),
        (lambda x: torch.argmax(x, dim=-1), [(4096, VOCABULARY)], ["argmax"]),
        (lambda x: F.softmax(x / 0.7, -1, _stacklevel=5), [(8, 128256)], ["softmax"]),
        (lambda x: x.float().log_softmax(-1), [(2048, 131072)], ["log_softmax"]),
        (lambda a, b: a @ b, [(8, 512, 768), (768, VOCABULARY)], ["matmul"]),
        (head_and_loss, [(8, 512, 768), (VOCABULARY, 768), (4096,)], ["linear", "cross_entropy"]),
        (head_and_loss, [(8, 512, 768), (128256, 768), (4096,)], ["cross_entropy"]),
        (shifted_loss, [(1, 4096, 128256), (4096,)], ["cross_entropy"]),
        (lambda x: x.sum(axis=1), [(2, 2**22)], ["sum"]),
    ],
)
def test_it_takes_the_calls_that_kernels_win(function, shapes, ops):
    assert taken_from(function, *shapes) == ops


def test_in_force_mode_it_takes_topk_and_scans():
    with tileops.mode("force"):
        assert taken_from(lambda x: torch.topk(x / 0.7, 50).values, (8, VOCABULARY)) == ["topk"]
        assert taken_from(lambda x: (x * 2).cumsum(-1) > 1, (8, VOCABULARY)) == ["cumsum"]
        assert taken_from(lambda x: torch.cumsum(x, dim=1), (16384, 4096)) == ["cumsum"]
        assert taken_from(lambda x: x.cumsum(1) * 2, (16384, 4096)) == []


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: x.softmax(-1), [(16384, 4096)]),
        (lambda x: (x * x).sum(1), [(2, 2**22)]),
        (lambda x: (x.sum(1), x.amax(1)), [(2, 2**22)]),
        (lambda x: (x * 2).softmax(-1), [(4096, VOCABULARY)]),
        (lambda x: x.softmax(-1) * 2, [(4096, VOCABULARY)]),
        (lambda x: x.double().sum(1), [(2, 2**22)]),
        (lambda x, w: F.linear(x, w), [(4096, 4096), (4096, 4096)]),
        (lambda x: x.cumsum(1) * 2, [(16384, 4096)]),
        (lambda x: x.topk(4096), [(8, VOCABULARY)]),
        (overwritten_logits, [(4096, VOCABULARY), (4096,)]),
        (logits_of_another_mode, [(4096, VOCABULARY), (4096,)]),
    ],
)
def test_it_leaves_what_inductor_fuses_or_does_as_well(function, shapes):
    assert taken_from(function, *shapes) == []


@pytest.mark.parametrize("options", [{"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_a_rewritten_graph_gives_eagers_loss_and_gradient(options):
    device = KERNEL_DEVICE or "cpu"

    def loss(logits, target):
        return F.cross_entropy(logits.float(), target, label_smoothing=0.1)

    compiled = torch.compile(loss, backend=tileops.backend, fullgraph=True, **options)
    launches = tileops.stats().launches
    for rows in (5, 6, 7) if "dynamic" in options else (5, 5, 5):
        x = torch.randn(rows, VOCABULARY, dtype=BF16, device=device, requires_grad=True)
        target = torch.randint(VOCABULARY, (rows,), device=device)
        for_each = [f(x, target) for f in (compiled, loss)]
        ours, eager = ([y, *torch.autograd.grad(y, x)] for y in for_each)
        torch.testing.assert_close(ours, eager, rtol=2**-7, atol=1e-7)
    assert set(ops_in(tileops.backend.rewritten)) == {"cross_entropy"}
    assert (tileops.stats().launches > launches) == bool(KERNEL_DEVICE)


def test_inductors_options_are_checked_and_applied():
    x = torch.ones(3, device=KERNEL_DEVICE or "cpu")
    with pytest.raises(Exception, match="Unexpected optimization option"):
        torch.compile(torch.sin, backend=tileops.backend, options={"nothing": 1})(x)
    graphs = []
    options = {"post_grad_custom_post_pass": lambda graph: graphs.append(str(graph))}
    torch.compile(torch.cos, backend=tileops.backend, options=options)(x)
    assert len(graphs) == 1 and "aten.cos" in graphs[0]


@pytest.mark.skipif(
    not importlib.metadata.entry_points(group="torch_dynamo_backends", name="tileops"),
    reason="the package is not installed",
)
def test_it_is_found_by_name_without_an_import():
    code = """
        import sys, torch
        compiled = torch.compile(torch.sin, backend="tileops")
        assert compiled(torch.zeros(3)).tolist() == [0] * 3
        print(sys.modules["torch_tileops"].backend.rewritten)
    """
    assert "deque([]" in run_python(code)


def mlp(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def block(x, up, down):
    hidden = F.gelu(F.linear(F.layer_norm(x, x.shape[-1:]), up), approximate="tanh")
    return F.layer_norm(x + F.linear(hidden, down), x.shape[-1:])


def changed_meanwhile(x, w):
    y = F.linear(x, w)
    x.mul_(2)
    return y.relu()


def read_meanwhile(x, gate, up):
    a, b = F.linear(x, gate), F.linear(x, up)
    total = b.cumsum(0)
    return a * b, total


def loss_on_head(x, w, target):
    return F.cross_entropy(F.linear(x, w).float(), target)


def log_probabilities(x, w, target):
    return F.linear(x, w).float().log_softmax(-1).gather(-1, target[:, None])


def regions_of(function, args, backend=None, **options):
    """The steps of each region that is taken, and the compiled function's result."""
    lines = []

    def rewriting_only(graph, _):
        lines.extend(rewriting.rewrite(graph))
        return graph

    result = torch.compile(function, backend=backend or rewriting_only, fullgraph=True, **options)(
        *args
    )
    found = [
        line.partition("fuse(")[2].partition(")")[0]
        for line in (*lines, *tileops.backend.rewritten)
    ]
    return list(filter(None, found)), result


def tensors(shapes, device):
    return [
        (torch.randn(shape, device=device) / shape[1] ** 0.5).to(BF16).requires_grad_()
        if len(shape) > 1
        else torch.randint(100, shape, device=device)
        for shape in shapes
    ]


X, UP, DOWN, HEAD = (4096, 512), (2048, 512), (512, 2048), (32000, 512)


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (mlp, [X, UP, UP, DOWN], ["linear, silu, linear, mul, linear, add"]),
        (block, [X, UP, DOWN], ["linear, gelu, linear, add"]),
        (loss_on_head, [X, HEAD, X[:1]], ["linear, float, cross_entropy"]),
        (mlp, [(64, 512), UP, UP, DOWN], []),
        (log_probabilities, [X, HEAD, X[:1]], []),
        (lambda x, w: F.linear(x, w).float() * 2, [X, UP], []),
        (lambda x, w: changed_meanwhile(x * 1, w), [X, UP], []),
        (read_meanwhile, [X, UP, UP], []),
    ],
)
def test_products_are_taken_with_the_steps_after_them_where_that_wins(function, shapes, expected):
    assert regions_of(function, tensors(shapes, "meta"))[0] == expected


@pytest.mark.parametrize(
    ("function", "shapes", "dynamic"),
    [
        (mlp, [(96, 64), (256, 64), (256, 64), (64, 256)], True),
        (loss_on_head, [(96, 64), (300, 64), (96,)], False),
    ],
)
def test_a_region_keeps_its_results_and_gradients(function, shapes, dynamic, device, monkeypatch):
    monkeypatch.setattr(regions, "MIN_MULTIPLIES", 0)
    monkeypatch.setattr(regions, "MIN_CLASSES", 0)
    args = tensors(shapes, device)
    inputs = [x for x in args if x.requires_grad]
    taken, result = regions_of(function, args, tileops.backend, dynamic=dynamic)
    found = [
        (y, *torch.autograd.grad(y.float().square().sum(), inputs))
        for y in (result, function(*args))
    ]
    assert len(taken) == 1
    for ours, eager in zip(*found, strict=True):
        assert (ours - eager).float().norm() < 0.02 * eager.float().norm()


def test_a_gradient_op_that_is_declared_while_the_backward_is_traced_compiles(device, monkeypatch):
    monkeypatch.setattr(regions, "MIN_MULTIPLIES", 0)

    def layer(x, weight):
        return F.gelu(F.linear(x, weight), approximate="tanh") * 0.37  # No other test's formula.

    args = tensors([(96, 64), (256, 64)], device)
    with torch._inductor.utils.fresh_cache():
        taken, result = regions_of(layer, args, tileops.backend)
        found = [
            torch.autograd.grad(y.float().square().sum(), args) for y in (result, layer(*args))
        ]
    assert len(taken) == 1
    for ours, eager in zip(*found, strict=True):
        assert (ours - eager).float().norm() < 0.02 * eager.float().norm()


def test_a_second_process_runs_the_graphs_that_the_first_one_cached(device):
    code = f"""
        import torch, torch_tileops as tileops
        from torch._dynamo.utils import counters
        from integrations.test_backend import *
        from support.entries import ENTRIES, example

        rewriting.gpu_of = lambda device: TYPICAL_GPUS[90]
        regions.MIN_MULTIPLIES = regions.MIN_CLASSES = 0

        def gradient(function, x, *rest):
            return torch.autograd.grad(function(x, *rest).float().square().sum(), x)[0].float()

        calls = [
            (mlp, tensors([(96, 64), (256, 64), (256, 64), (64, 256)], "{device}")),
            (loss_on_head, tensors([(96, 64), (300, 64), (96,)], "{device}")),
        ]
        for entry in ENTRIES:  # These declare further ops as they run.
            if entry.name in ("quantized_linear", "moe", "linear_cross_entropy"):
                ours, _, x = example(entry, "{device}", BF16)
                calls.append((ours, [x.requires_grad_()]))
        for function, args in calls:
            compiled = torch.compile(function, backend=tileops.backend, fullgraph=True)
            ours, eager = gradient(compiled, *args), gradient(function, *args)
            assert (ours - eager).norm() < 0.02 * eager.norm()
        print("regions:", ops_in(tileops.backend.rewritten).count("fuse"))
        print("new code:", counters["inductor"]["fxgraph_cache_miss"])
    """
    run_python(code)
    assert "regions: 2\nnew code: 0\n" in run_python(code)


def test_a_retained_graph_does_not_get_cached_code_that_overwrites_what_it_saved(
    device, monkeypatch
):
    monkeypatch.setattr(regions, "MIN_MULTIPLIES", 0)

    def loss(x, weight, other):
        hidden = F.gelu(F.linear(x, weight)).flip(0)
        return torch.sin(hidden.float() @ other.float()).square().sum()

    args = tensors([(96, 64), (256, 64), (256, 64)], device)
    wanted = torch.autograd.grad(loss(*args), args)
    with torch._inductor.utils.fresh_cache():
        for retains in (False, False, True):  # The first trace declares ops, and so differs.
            torch._dynamo.reset()
            result = torch.compile(loss, backend=tileops.backend, fullgraph=True)(*args)
            for _ in range(1 + retains):
                found = torch.autograd.grad(result, args, retain_graph=retains)
                for ours, eager in zip(found, wanted, strict=True):
                    assert (ours - eager).float().norm() < 0.02 * eager.float().norm()
    assert ops_in(tileops.backend.rewritten) == ["fuse"] * 3
