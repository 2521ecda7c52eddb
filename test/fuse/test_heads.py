"""Functions that reduce the rows of a wide product, and so never hold all of it."""

import weakref

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import torch_tileops as tileops
from fuzz.guards import Planning
from support.fused import check_fused
from torch_tileops.layers import heads
from torch_tileops.runtime.geometry import TYPICAL_GPUS

B, T, K, V = 4, 25, 32, 203


def policy_terms(h, w, t, c):
    log_p = (F.linear(h, w).float() / c).log_softmax(-1)
    return log_p.gather(-1, t[..., None])[..., 0] - 0.01 * (log_p.exp() * log_p).sum(-1)


def loss(h, w, b, t):
    return F.cross_entropy(F.linear(h, w, b).float().view(-1, len(w)), t.view(-1))


def z_loss(h, w, t):
    logits = F.linear(h, w).float().flatten(0, 1)
    accuracy = (logits.argmax(-1) == t.flatten()).float().mean()
    losses = F.cross_entropy(logits, t.flatten(), reduction="none")
    return (losses + 1e-2 * logits.logsumexp(-1).square()).mean(), accuracy


def two_sums(h, w, t):
    logits = F.linear(h, w).float().flatten(0, 1)
    return F.cross_entropy(logits, t.flatten()) + 1e-2 * logits.logsumexp(-1).square().mean()


def distillation(h, w, g, u):
    with torch.no_grad():
        log_q = F.linear(g, u).float().log_softmax(-1)
    log_p = F.linear(h, w).float().log_softmax(-1)
    return F.kl_div(log_p, log_q, reduction="batchmean", log_target=True)


def jensen_shannon(h, w, g, u):
    log_p, log_q = (F.linear(*pair).float().log_softmax(-1) for pair in ((h, w), (g, u)))
    log_m = torch.logaddexp(log_p, log_q) - 0.693
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(-1) / 2


def weighted(h, w, t, a, s, b):
    log_p = (F.linear(h, w).float() * s + b).log_softmax(-1)
    return (log_p.gather(-1, t[..., None])[..., 0] * a).sum()


FUNCTIONS = {
    "policy terms": policy_terms,
    "loss": loss,
    "z-loss": z_loss,
    "two sums": two_sums,
    "distillation": distillation,
    "jensen-shannon": jensen_shannon,
    "weighted": weighted,
    "given logits": lambda h, w, y: (F.linear(h, w).float().softmax(-1) * y).sum(-1).mean(),
    "largest": lambda h, w: (
        (z := h @ w.T).float().log_softmax(-1).gather(-1, z.argmax(-1, True)).sum()
    ),
    "norm first": lambda h, w: F.linear(F.rms_norm(h, h.shape[-1:]), w).float().logsumexp(-1),
}


def arguments(function, device, dtype=torch.bfloat16, tokens=T, features=K, classes=V):
    shapes = {"h": (B, tokens, features), "g": (B, tokens, 24), "y": (B, tokens, classes)}
    shapes |= {"w": (classes, features), "u": (classes, 24), "b": (classes,), "a": (B, 1), "s": ()}
    others = {"c": 0.7, "t": torch.randint(classes, (B, tokens), device=device)}

    def draw(name):
        x = torch.randn(shapes[name], device=device) / (4 if name in "wu" else 1)
        return x.to(torch.float32 if name in "as" else dtype).requires_grad_()

    code = function.__code__
    return [others[x] if x in others else draw(x) for x in code.co_varnames[: code.co_argcount]]


@pytest.fixture(params=[32, 4096], ids=["chunks", "one chunk"])
def chunks(request, monkeypatch):
    monkeypatch.setattr(heads, "chunk_size", lambda *_: request.param)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_as_accurate_as_eagers(name, graphs, chunks):
    function = FUNCTIONS[name]
    args = arguments(function, graphs)
    check_fused(function, *args, slack=2**12)
    assert (
        name == "norm first"
        or tileops.explain(tileops.fuse(function), *args, arch="sm_90").route == "chunked"
    )


@pytest.mark.parametrize("name", ["loss", "policy terms"])
def test_a_frozen_weight_and_float32_are_served(name, graphs, chunks):
    function = FUNCTIONS[name]
    h, w, *rest = arguments(function, graphs)
    check_fused(function, h, w.detach(), *rest, slack=2**12)
    check_fused(function, *arguments(function, graphs, torch.float32), slack=16)


def test_a_loss_scale_reaches_the_gradients_of_unlikely_classes_in_float16(graphs, chunks):
    h, w, b, t = arguments(loss, graphs, torch.float16)
    b = torch.where(torch.arange(V, device=graphs) < 100, 0, -13).half()
    found = [
        torch.autograd.grad(65536 * f(h, w, b, t % 100), w)[0][100:]
        for f in (tileops.fuse(loss), loss)
    ]
    assert found[1].any() and (found[0] - found[1]).float().norm() < 0.01 * found[1].float().norm()


def test_a_mean_over_no_tokens_has_gradients_of_zero(graphs, chunks):
    h, w, b, t = arguments(loss, graphs)
    result = tileops.fuse(loss)(h, w, b, torch.full_like(t, -100))
    assert result.isnan() and not any(x.any() for x in torch.autograd.grad(result, [h, w, b]))


@pytest.mark.parametrize("name", ["loss", "policy terms"])
def test_a_retained_graph_gives_the_same_gradients_again_and_second_derivatives(
    name, graphs, chunks
):
    function = FUNCTIONS[name]
    h, w, *rest = arguments(function, graphs, torch.float32)
    result = tileops.fuse(function)(h, w, *rest).sum()
    first, second = (torch.autograd.grad(result, [h, w], retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    found = []
    for y in (result, function(h, w, *rest).sum()):
        (dh,) = torch.autograd.grad(y, h, create_graph=True)
        found.append(torch.autograd.grad(dh.square().sum(), w))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("name", "products"), [("loss", 3), ("z-loss", 3), ("policy terms", 4)])
def test_only_gradients_for_each_token_make_the_logits_twice(name, products, graphs, chunks):
    args = arguments(FUNCTIONS[name], graphs)
    with FlopCounterMode(display=False) as counter:
        tree_leaves(tileops.fuse(FUNCTIONS[name])(*args))[0].sum().backward()
    assert counter.get_total_flops() == products * 2 * B * T * K * V


class Peak(TorchDispatchMode):
    """The most bytes that the results of ops held at once."""

    def __init__(self):
        super().__init__()
        self.storages, self.most = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        given = {x.untyped_storage()._cdata for x in tree_leaves(args) if torch.is_tensor(x)}
        self.storages = {key: own for key, own in self.storages.items() if own[0]() is not None}
        for storage in (x.untyped_storage() for x in tree_leaves(results) if torch.is_tensor(x)):
            if storage._cdata not in given:
                self.storages[storage._cdata] = weakref.ref(storage), storage.nbytes()
        self.most = max(self.most, sum(size for _, size in self.storages.values()))
        return results


def spare_bytes(function, args):
    """The peak of a step on meta tensors, beside its arguments and their gradients."""
    inputs = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    for _ in range(2):  # The first call's trace makes meta tensors too.
        with tileops.mode("force"), Peak() as peak, Planning(TYPICAL_GPUS[90]):
            grads = torch.autograd.grad(function(*args).sum(), inputs, allow_unused=True)
    return peak.most - sum(x.nbytes for x in grads if x is not None)


def built_in(h, w, t):
    return tileops.linear_cross_entropy(h, w, t)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("function", [built_in, loss, policy_terms, distillation])
def test_memory_is_bounded_by_the_weight_and_a_chunk(function, dtype):
    ours = function if function is built_in else tileops.fuse(function)
    for tokens, features, classes in (
        (32, 1024, 32000),
        (2048, 1024, 151936),
        (8192, 8192, 128256),
    ):
        args = arguments(function, "meta", dtype, tokens, features, classes)
        spare, weight = spare_bytes(ours, args), args[1].nbytes
        assert 0 < spare <= (weight + 1.25 * 2**30 if tokens > 32 else weight / 3)


@pytest.mark.parametrize("classes", [128256, 151936])
def test_a_few_chunks_need_no_second_matrix(classes):
    args = arguments(built_in, "meta", torch.bfloat16, 8192 // B, 4096, classes)
    assert spare_bytes(built_in, args) < 1.25 * 2**30


TEACHERS = {
    "detached": lambda z: z.float().log_softmax(-1).detach().exp(),
    "detached logits": lambda z: z.detach().float().softmax(-1),
    "compared": lambda z: (z == z.amax(-1, keepdim=True)).float(),
}


@pytest.mark.parametrize("teacher", TEACHERS)
def test_what_no_gradient_reaches_gets_none_and_not_zeros(teacher, graphs):
    h, w, g, u = arguments(distillation, graphs)

    def function(h, w, g, u):
        taught = TEACHERS[teacher](F.linear(g, u))
        return (taught * F.linear(h, w).float().log_softmax(-1)).sum(-1).mean()

    tileops.fuse(function)(h, w, tileops.silu(g), u).backward()
    assert h.grad.any() and w.grad.any() and g.grad is u.grad is None


def test_an_unused_result_sends_no_gradient(graphs):
    h, w, g, u = arguments(distillation, graphs)

    def function(h, w, g, u):
        return F.linear(h, w).float().logsumexp(-1), F.linear(g, u).float().logsumexp(-1)

    tileops.fuse(function)(h, w, g, u)[0].sum().backward()
    assert w.grad.any() and g.grad is u.grad is None
