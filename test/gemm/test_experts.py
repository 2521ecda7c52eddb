"""`moe`, against every expert on every token."""

from functools import partial

import pytest
import torch
from gemm import plain
from torch.nn import functional as F

import torch_tileops as tileops
from benchmarks.cases.experts import sorted_and_grouped
from support import KERNEL_DEVICE, meta, run_python
from support.accuracy import assert_accurate, assert_same, to_float64
from support.fused import with_gradients


def routing(tokens, experts, k, device):
    """Uneven, and the last expert gets nothing."""
    scores = torch.randn(tokens, experts - 1, device=device) + torch.randn(
        experts - 1, device=device
    )
    weights, index = scores.softmax(-1).topk(k)
    return index, weights


def arguments(
    device, tokens=200, hidden=136, inner=72, experts=7, k=2, dtype=torch.bfloat16, transposed=False
):
    def draw(*shape):
        x = torch.randn(shape, device=device) / (shape[-1] ** 0.5 if len(shape) > 2 else 1)
        return (
            (x.mT.contiguous() if transposed and len(shape) > 2 else x).to(dtype).requires_grad_()
        )

    index, weights = routing(tokens, experts, k, device)
    tensors = draw(tokens, hidden), draw(experts, 2 * inner, hidden), draw(experts, hidden, inner)
    return [*tensors, index, weights.requires_grad_()], [
        draw(experts, 2 * inner),
        draw(experts, hidden),
    ]


def check(args, biases=(), **options):
    def call(module):
        names = "gate_up_bias", "down_bias"
        return lambda *all: module.moe(
            *all[:5], **dict(zip(names, all[5:], strict=False)), **options
        )

    args = [*args, *biases]
    ours = with_gradients(call(tileops), *args)
    assert_accurate(
        ours, with_gradients(call(plain), *args), with_gradients(call(plain), *to_float64(args))
    )
    with torch.no_grad():
        assert_same(call(tileops)(*args), ours[0])
    return ours


@pytest.mark.parametrize("route", [None, "wmma"])
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"tokens": 1},
        {"tokens": 37, "hidden": 35, "inner": 13, "k": 3},
        {"tokens": 700, "experts": 40, "k": 9, "dtype": torch.float16},
        {"tokens": 2100, "k": 4},  # The routing's CTAs have 1,024 threads.
    ],
    ids=str,
)
def test_results_and_gradients_are_accurate_and_an_idle_expert_gets_zeros(sizes, route, device):
    with tileops.mode("force" if device == "cuda" else "auto", route=route):
        _, _, of_gate_up, of_down, _ = check(arguments(device, **sizes)[0])
    assert not of_gate_up[-1].any() and not of_down[-1].any()


class Clamped:
    alpha, limit = 1.702, 0.8

    def gate(self, g, u):
        g, u = g.clamp(max=self.limit), u.clamp(-self.limit, self.limit)
        return (u + 1) * g * (g * self.alpha).sigmoid()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_biases_layouts_and_another_gate(transposed, interleaved, device):
    options = {"transposed": transposed, "interleaved": interleaved}
    args, biases = arguments(device, transposed=transposed)
    ours = check(args, biases, gate=lambda g, u: F.gelu(g) * (u + 1), **options)
    assert ours[2].is_contiguous() and ours[3].is_contiguous()


def test_a_bias_that_cancels_an_experts_result_leaves_the_weights_their_gradient(graphs):
    """The expert gives 2 + 1/256 - 2, of which bfloat16 keeps nothing if the sum is not last."""
    make = partial(torch.tensor, dtype=torch.bfloat16, device=graphs)
    x, gate_up, down = make([[1.0]]), make([[[1.0]] * 4]), make([[[2, 2**-8]]])
    index, weights = make([[0]]).long(), make([[1.0]]).requires_grad_()
    options = {"gate": lambda g, u: g * u, "down_bias": make([[-2.0]])}
    y = tileops.moe(x, gate_up, down, index, weights, **options)
    assert torch.autograd.grad(y, weights)[0].item() == 2**-8


def test_a_gate_reads_its_settings_afresh(device):
    (args, _), owner = arguments(device), Clamped()
    for owner.limit in (0.75, 7.0):
        with torch.no_grad():
            results = [
                f(*own, gate=owner.gate)
                for f, own in (
                    (tileops.moe, args),
                    (plain.moe, args),
                    (plain.moe, to_float64(args)),
                )
            ]
        assert_accurate(*results)


def test_a_gate_that_is_not_elementwise_runs_between_the_products(device):
    args, _ = arguments(device)
    with tileops.mode("auto"):
        check(args, gate=lambda g, u: g.softmax(-1) * u)
    with tileops.mode("force"), pytest.raises(tileops.Declined):
        tileops.moe(*args, gate=lambda g, u: g.softmax(-1) * u)


def test_another_gate_compiles_whole(device):
    (args, _), gate = arguments(device), Clamped().gate
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda *args: tileops.moe(*args, gate=gate), backend="aot_eager", fullgraph=True
    )
    for ours, eager in zip(
        with_gradients(compiled, *args),
        with_gradients(lambda *args: plain.moe(*args, gate=gate), *args),
        strict=True,
    ):
        assert (ours - eager).float().norm() < 0.05 * eager.float().norm()


def test_the_same_call_gives_the_same_bits(device):
    args, _ = arguments(device, tokens=3000, k=4)
    assert_same(with_gradients(tileops.moe, *args), with_gradients(tileops.moe, *args))


def test_an_expanded_input_gives_the_bits_of_its_copy(device):
    (x, *others), _ = arguments(device)
    for expanded in (x[:1].expand_as(x), x[:, :1].expand_as(x)):
        found = [with_gradients(tileops.moe, y, *others) for y in (expanded, expanded.contiguous())]
        assert_same(*found)


def test_a_retained_graph_gives_the_same_gradients_again(device):
    args, _ = arguments(device)
    y, inputs = tileops.moe(*args), [x for x in args if x.requires_grad]
    first, *later = [torch.autograd.grad(y, inputs, y, retain_graph=x) for x in (True, True, False)]
    assert_same(later[0], first), assert_same(later[1], first)


def test_no_gathered_input_is_kept(device):
    args, _ = arguments(device)
    y = tileops.moe(*args)
    sizes = [x.shape for x in y.grad_fn.saved_tensors if x is not None]
    assert [size for size in sizes if size[:1] == (400,) and len(size) > 1] == [(400, 144)]


@pytest.mark.cuda
def test_a_graph_follows_new_indices_and_nothing_waits_for_the_gpu(gpu):
    args, _ = arguments(gpu)

    def step():
        y = tileops.moe(*args)
        return y, *torch.autograd.grad(y, args[:3], y)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    args[3].copy_(6 - routing(200, 7, 2, gpu)[0])
    graph.replay()
    assert_same(captured, step())


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [(2048, 1024, 384, 32, 8), (2048, 1024, 896, 8, 2)], ids=str)
def test_peak_memory_is_at_most_six_tenths_of_eagers(sizes, gpu):
    args, _ = arguments(gpu, *sizes)
    inputs = [x for x in args if x.requires_grad]

    def peak(function):
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            y = function(*args)
            held = torch.cuda.max_memory_allocated() - before
            y = torch.autograd.grad(y, inputs, torch.ones_like(y))
            most = torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in y)
            del y
        return max(held, most)

    assert peak(tileops.moe) <= 0.6 * peak(sorted_and_grouped)


def test_few_tokens_get_tiles_for_their_own_experts_only():
    tensors = meta(1, 2048), meta(128, 1536, 2048), meta(128, 2048, 768)
    plan = tileops.explain("moe", *tensors, meta(1, 8, dtype=torch.int64), meta(1, 8), arch="sm_90")
    assert plan.route == "skinny" and int(repr(plan).split()[-2]) < 2**16


@pytest.mark.parametrize("bad", [-1, 3, 2**32])
def test_an_index_out_of_range_stops_the_call(bad, device):
    output = run_python(f"""
        import torch, torch_tileops as tileops
        shapes = (2, 8), (3, 16, 8), (3, 8, 8), (2, 1)
        x, gate_up, down, weights = (torch.ones(s, device="{device}").half() for s in shapes)
        index = torch.tensor([[0], [{bad}]], device=x.device)
        try:
            tileops.moe(x, gate_up, down, index, weights).cpu()
        except (RuntimeError, IndexError) as error:
            print("raised", error)
    """)
    assert "raised" in output and ("not the number of an expert" in output or device == "cpu")


def test_bad_shapes_are_named(device):
    x, gate_up, down, index, weights = arguments(device)[0]
    with pytest.raises(RuntimeError, match=r"gate_up must have the shape \[7, 144, 136\]"):
        tileops.moe(x, gate_up[:, :72], down, index, weights)
    with pytest.raises(RuntimeError, match="index must be int32 or int64"):
        tileops.moe(x, gate_up, down, weights, weights)


@pytest.mark.parametrize(
    "gate",
    [lambda g, u: g * u / g.shape[-1], lambda g, u: g * u / len(u[0]), lambda g, u: g.double() * u],
)
def test_a_gate_that_reads_a_size_or_widens_to_float64_keeps_its_meaning(gate):
    args, _ = arguments(KERNEL_DEVICE or "cpu")
    own = lambda g, u: gate(g, u).to(g.dtype)  # noqa: E731
    found = [with_gradients(partial(module.moe, gate=own), *args) for module in (tileops, plain)]
    for ours, eager in zip(*found, strict=True):
        assert (ours - eager).float().norm() < 0.05 * eager.float().norm()
