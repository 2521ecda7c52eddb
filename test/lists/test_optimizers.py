"""`Adam`, `AdamW` and `clip_grad_norm_` under `enable`."""

import copy
import math
from functools import partial

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adam, AdamW

import torch_tileops as tileops
from support import FLOATS, offset_copy
from support.accuracy import assert_accurate, assert_same
from support.serving import serving

SHAPES = [(300, 257), (4096,), (), (0, 4), (7,), (64, 3, 5, 5)]
BF16 = torch.bfloat16


def parameters(device, dtype, shapes=SHAPES):
    """The same values in any dtype."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator).to(BF16).to(device, dtype) for s in shapes]


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors])


def state_of(optimizer):
    params = optimizer.param_groups[0]["params"]
    names = [name for name in optimizer.state[params[0]] if name != "step"]
    return flat(params), *[flat([optimizer.state[p][name] for p in params]) for name in names]


def train(optimizer, steps, is_served=False, first=0):
    """The second parameter misses every third gradient, so its count of steps falls behind."""
    params = optimizer.param_groups[0]["params"]
    for step in range(first, first + steps):
        generator = torch.Generator(params[0].device).manual_seed(step)
        for p in params:
            p.grad = torch.randn(p.shape, generator=generator, device=p.device).to(BF16).to(p.dtype)
        params[1].grad = None if step % 3 == 2 else params[1].grad
        with serving(type(optimizer).__name__.lower(), is_served):
            optimizer.step()
    return state_of(optimizer)


def check_training(make, device, dtype, steps):
    ours, eager, truth = (make(parameters(device, own)) for own in (dtype, dtype, torch.float64))
    assert_accurate(train(ours, steps, True), train(eager, steps), train(truth, steps))
    for a, b in zip(ours.state, eager.state, strict=True):
        assert (a._version, ours.state[a]["step"]) == (b._version, eager.state[b]["step"])


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("kind", [Adam, AdamW])
def test_a_hundred_steps_track_eagers(kind, dtype, gpu):
    check_training(partial(kind, lr=0.01, weight_decay=0.1, fused=True), gpu, dtype, 100)


@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True, "betas": (0.8, 0.6)},
        {"maximize": True},
        {"betas": (0.0, 0.0), "eps": 0.5},
        {"capturable": True, "weight_decay": 0},
        {"lr": "cpu"},
        {"lr": "cuda"},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [Adam, AdamW])
def test_every_option_keeps_its_meaning(kind, options, gpu):
    options = {"lr": 0.01, "weight_decay": 0.1, "fused": True} | options
    if isinstance(options["lr"], str):
        options["lr"] = torch.tensor(2**-6, device=options["lr"])
    check_training(partial(kind, **options), gpu, torch.float32, 5)


@pytest.mark.cuda
def test_the_scaler_unscales_the_gradients_and_skips_a_step_that_overflowed(gpu):
    def run(is_served):
        params = [p.requires_grad_() for p in parameters(gpu, torch.float32)]
        optimizer, scaler = AdamW(params, 0.1, fused=True), torch.amp.GradScaler(init_scale=1000.0)
        for factor in (1, math.inf, 1):
            optimizer.zero_grad()
            scaler.scale(flat(params).square().sum() * factor).backward()
            before = flat(params)
            with serving("adamw", is_served):
                scaler.step(optimizer)
            assert torch.equal(before, flat(params)) == (factor > 1)
            scaler.update()
        return *state_of(optimizer), flat([p.grad for p in params])

    torch.testing.assert_close(run(True), run(False), rtol=1e-4, atol=1e-5)


def test_a_checkpoint_moves_between_the_two(gpu):
    def resumed(first, second):
        old = AdamW(parameters(gpu, torch.float32), 0.01, fused=True)
        train(old, 3, first)
        new = AdamW(copy.deepcopy(old.param_groups[0]["params"]), fused=True)
        new.load_state_dict(copy.deepcopy(old.state_dict()))
        return train(new, 3, second, first=3)

    for order in ((True, False), (False, True)):
        torch.testing.assert_close(resumed(*order), resumed(False, False))


@pytest.mark.cuda
def test_a_captured_step_reads_the_learning_rate_and_the_count_afresh(gpu):
    def run(is_served):
        lr = torch.tensor(0.1, device=gpu)
        optimizer = AdamW(parameters(gpu, torch.float32), lr, fused=True, capturable=True)
        train(optimizer, 1)
        graph = torch.cuda.CUDAGraph()
        with serving("adamw", is_served), torch.cuda.graph(graph):
            optimizer.step()
        for _ in range(3):
            lr.mul_(0.5)
            graph.replay()
        return state_of(optimizer)

    torch.testing.assert_close(run(True), run(False))


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_pytorchs_own_optimizer_samples_agree(name, gpu):
    from torch.testing._internal.common_optimizers import optim_db

    (info,) = [info for info in optim_db if info.optim_cls.__name__ == name]
    samples = info.optim_inputs_func(device=gpu, dtype=torch.float32)
    assert samples
    for sample in samples:
        make = partial(info.optim_cls, **sample.kwargs | {"fused": True})
        if name == "Adam" and sample.kwargs.get("weight_decay"):
            # Where the decay cancels a gradient, eager's own step is made of rounding errors.
            check_training(make, gpu, torch.float32, 4)
            continue
        ours, eager = (make(parameters(gpu, torch.float32)) for _ in range(2))
        torch.testing.assert_close(train(ours, 4, True), train(eager, 4), msg=sample.desc)


@pytest.mark.parametrize("name", ["_foreach_norm", "_foreach_mul"])
def test_pytorchs_own_foreach_samples_agree(name, gpu):
    from torch.testing._internal import common_methods_invocations as samples

    infos = samples.foreach_reduce_op_db + samples.foreach_binary_op_db
    (info,), counter = [info for info in infos if info.name == name], name.lstrip("_")
    before = tileops.stats()[counter].launches
    for noncontiguous in (False, True):
        for sample in info.sample_inputs(gpu, torch.float32, noncontiguous=noncontiguous):
            options = {key: x for key, x in sample.kwargs.items() if key == "ord"}  # Not float64.

            def outcome(sample=sample, options=options):
                tensors = [
                    torch.empty_strided(x.shape, x.stride(), device=gpu) for x in sample.input
                ]
                torch._foreach_copy_(tensors, sample.input)
                try:
                    function = info.inplace_variant or info.method_variant
                    return function(tensors, *sample.args, **options) or [], tensors
                except (RuntimeError, TypeError) as error:
                    return list(str(error).encode())

            wanted = outcome()
            with tileops.enable("lists"):
                torch.testing.assert_close(outcome(), wanted, equal_nan=True)
    assert tileops.stats()[counter].launches > before


@pytest.mark.parametrize("order", [1, 2, math.inf])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_clipping_gives_eagers_norm_gradients_and_versions(dtype, order, gpu):
    shapes = [shape for shape in SHAPES if 0 not in shape] + [(33,)] * 400

    def clipped(dtype, is_served=False):
        params = parameters(gpu, dtype, shapes)
        for i, p in enumerate(params):
            p.grad = offset_copy(p / 4, i % 5)
        with serving("foreach_norm", is_served), serving("foreach_mul", is_served, "lists"):
            total = clip_grad_norm_(params, 0.5, order)
        return (total, flat([p.grad for p in params])), [p.grad._version for p in params]

    ours, eager, truth = clipped(dtype, True), clipped(dtype), clipped(torch.float64)
    assert_accurate(ours[0], eager[0], truth[0])
    assert ours[1] == eager[1]


def test_a_nan_in_one_tensor_reaches_its_norm_alone(gpu):
    tensors = [torch.ones(size, device=gpu) for size in (9, 40_000, 0, 16)]
    tensors[1][-1] = math.nan
    with serving("foreach_norm"):
        norms = torch._foreach_norm(tensors)
    assert_same(torch.stack(norms).cpu(), torch.tensor([3, math.nan, 0, 4]))


@pytest.mark.cuda
def test_a_tensor_past_two_billion_elements(gpu):
    x = torch.zeros(2**31 + 9, dtype=BF16, device=gpu)[1:]
    x[-2:] = torch.tensor([3, 4])
    with serving("foreach_mul"), serving("foreach_norm", True, "lists"):
        torch._foreach_mul_([x], x.new_tensor(2))
        (norm,) = torch._foreach_norm([x])
    assert (norm.item(), x[-3:].tolist()) == (10, [0, 6, 8])
