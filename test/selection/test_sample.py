"""`sample` draws from the filtered distribution, and follows PyTorch's generators."""

import math

import pytest
import torch

import torch_tileops as tileops
from support import FLOATS, offset_copy, output_of, start_python

DRAWS = 20_000
SETTINGS = [
    {},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_p": 0.7},
    {"top_p": 0.2, "temperature": 2.0},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.5},
]


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Of one row, in float64, one filter after the other."""
    scores = logits.double().cpu() / temperature
    if 0 < top_k < len(scores):
        scores[scores < scores.topk(top_k).values[-1]] = -math.inf
    ordered, order = scores.softmax(0).sort(descending=True, stable=True)
    if top_p < 1:
        scores[order[ordered.cumsum(0) - ordered >= top_p]] = -math.inf
    scores[(scores - scores.max()).exp() < min_p] = -math.inf
    return scores.softmax(0)


def fits(tokens, probabilities):
    """No token is impossible, and chi-squared is within five deviations. Rare tokens are pooled."""
    counts = tokens.cpu().flatten().bincount(minlength=len(probabilities)).double()
    expected = probabilities * tokens.numel()
    if counts[expected == 0].any():
        return False
    is_rare = expected < 10
    counts, expected = (
        torch.cat([x[~is_rare], x[is_rare].sum()[None]]) for x in (counts, expected)
    )
    statistic = ((counts - expected).square() / expected.clamp(min=5)).sum()
    return statistic < len(counts) + 5 * math.sqrt(2 * len(counts)) + 10


def scattered(length, dtype, device, spread=1.5):
    """Forty likely tokens, of which two are at the ends, and a tail that is not negligible."""
    logits = torch.randn(length) - math.log(length)
    logits[torch.randperm(length)[:40]] = spread * torch.randn(40)
    logits[0] = logits[-1] = 1
    return offset_copy(logits.to(device, dtype), 1)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_tokens_follow_the_filtered_distribution(settings, device):
    logits = scattered(50, torch.float32, device)
    tokens = tileops.sample(logits.expand(DRAWS, -1), **settings)
    assert tokens.dtype == torch.int64 and fits(tokens, distribution(logits, **settings))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("route", "length"), [("row", 999), ("row", 50257), ("xcta", 50257)])
def test_so_do_those_of_long_rows(route, length, dtype, gpu):
    logits = scattered(length, dtype, gpu)
    for settings in SETTINGS:
        with tileops.mode("force", route=route):
            tokens = tileops.sample(logits.expand(DRAWS, -1), **settings)
        assert fits(tokens, distribution(logits, **settings)), settings


@pytest.mark.cuda
@pytest.mark.parametrize("settings", SETTINGS[3::3], ids=str)
def test_so_do_those_of_calls_on_a_few_rows(settings, gpu):
    logits = scattered(151936, torch.float32, gpu)
    tokens = [tileops.sample(logits.expand(4, -1), **settings) for _ in range(DRAWS // 4)]
    assert fits(torch.cat(tokens), distribution(logits, **settings))


def test_a_threshold_that_is_one_token_off_fails_that_test(device):
    logits = torch.linspace(0, -3, 30, device=device)
    shares = logits.softmax(0).cumsum(0).tolist()
    for name, values in {
        "top_k": (9, 10, 11),
        "top_p": [share - 1e-3 for share in shares[8:11]],
        "min_p": (logits[8:11].exp() - 1e-3).tolist(),
        "temperature": (0.9, 1.0, 1.1),
    }.items():
        tokens = tileops.sample(logits.expand(DRAWS, -1), **{name: values[1]})
        verdicts = [bool(fits(tokens, distribution(logits, **{name: v}))) for v in values]
        assert verdicts == [False, True, False], name


def test_the_distribution_is_that_of_transformers():
    warpers = pytest.importorskip("transformers.generation.logits_process")
    scores = logits = 2 * torch.randn(1, 500, dtype=torch.float64)
    for name, value in {"Temperature": 1.5, "TopK": 60, "TopP": 0.9, "MinP": 0.1}.items():
        scores = getattr(warpers, f"{name}LogitsWarper")(value)(None, scores)
    torch.testing.assert_close(distribution(logits[0], 1.5, 60, 0.9, 0.1), scores[0].softmax(0))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("route", ["row", "xcta"])
def test_top_k_keeps_exactly_the_largest_and_their_ties(route, dtype, gpu):
    for logits, k in [
        (torch.randn(9001), 3000),
        (torch.randn(9001) - 9, 700),
        (1 + torch.randperm(1001) * 2.0**-23, 30),
        (torch.randint(-40, 1, (1001,)) * 1.0, 30),
        (torch.randn(1001).masked_fill(torch.arange(1001) % 100 > 0, -math.inf), 30),
    ]:
        logits = logits.to(gpu, dtype)
        kept = ((logits >= logits.topk(k).values[-1]) & logits.isfinite()).nonzero()[:, 0]
        with tileops.mode("force", route=route):
            tokens = tileops.sample(logits.expand(25 * len(kept), -1), temperature=1e6, top_k=k)
        assert torch.equal(tokens.unique(), kept)


def test_top_p_cuts_through_a_tie_by_index(device):
    tokens = tileops.sample(torch.zeros(2000, 64, device=device), top_p=0.25)
    assert tokens.unique().tolist() == list(range(16))


def test_neutral_settings_drop_nothing(device):
    logits = torch.tensor([0.0, -7.0, -math.inf], device=device).expand(DRAWS, -1)
    for top_k in (0, 3, 2**40):
        assert tileops.sample(logits, top_k=top_k, top_p=1, min_p=0).unique().tolist() == [0, 1]


def test_extreme_temperatures_and_logits(device):
    logits = torch.tensor([-3e38, 3e38, -math.inf, 3e38, 0], device=device).expand(500, -1)
    assert tileops.sample(logits, temperature=0).unique().tolist() == [1]
    for temperature in (1e-40, 1e-3, 1e30):
        assert tileops.sample(logits, temperature=temperature).unique().tolist() == [1, 3]


@pytest.mark.parametrize(
    ("floats", "integers"), [(FLOATS[2], torch.int64), (FLOATS[1], torch.int32)]
)
def test_each_row_has_settings_of_its_own(floats, integers, device):
    logits = scattered(50, torch.float32, device)
    rows = [(1, 0, 1, 0), (0.5, 4, 1, 0), (2, 0, 0.5, 0), (2, 9, 0.75, 0.25), (0, 7, 0.5, 0)]
    table = torch.tensor(rows, dtype=floats, device=device).repeat(DRAWS // 5, 1, 1)
    temperature, top_k, top_p, min_p = table.unbind(-1)
    settings = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    tokens = tileops.sample(logits.expand(*top_k.shape, -1), top_k=top_k.to(integers), **settings)
    assert all(fits(tokens[:, i], distribution(logits, *row)) for i, row in enumerate(rows[:-1]))
    assert (tokens[:, -1] == logits.argmax()).all()


def test_a_tensor_with_no_dimensions_serves_every_row(device):
    logits = torch.randn(9, 50, device=device)
    for one in (torch.tensor(1), torch.tensor(1, device=device)):
        assert torch.equal(tileops.sample(logits, top_k=one), logits.argmax(1))


def test_it_follows_the_seed_and_the_generator(device):
    logits = torch.zeros(64, 1000, device=device)

    def twice(**options):
        return torch.stack([tileops.sample(logits, **options) for _ in range(2)])

    torch.manual_seed(5)
    first, after = twice(), torch.rand(4, device=device)
    assert (first[0] != first[1]).sum() > 50
    torch.manual_seed(5)
    generator = torch.Generator(device).manual_seed(5)
    assert torch.equal(twice(generator=generator), first)
    assert not torch.equal(twice(generator=generator), first)
    assert torch.equal(twice(), first) and torch.equal(torch.rand(4, device=device), after)
    torch.manual_seed(6)
    assert not torch.equal(twice(), first)


@pytest.mark.cuda
def test_each_replay_of_a_graph_draws_what_a_call_would(gpu):
    logits, graph = torch.zeros(8, 50257, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = torch.stack([tileops.sample(logits, top_p=0.9) for _ in range(2)])
    torch.manual_seed(3)
    replayed = torch.cat([graph.replay() or tokens.clone() for _ in range(3)])
    torch.manual_seed(3)
    assert torch.equal(replayed, torch.stack([tileops.sample(logits, top_p=0.9) for _ in range(6)]))
    assert len(replayed.unique()) > 40


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("mode", ["force", "eager"])
def test_it_never_waits_for_the_gpu(mode, gpu):
    logits, top_p = torch.randn(4, 50257, device=gpu), torch.rand(4, device=gpu)
    before = tileops.stats().launches
    torch.cuda.set_sync_debug_mode("error")
    try:
        with tileops.mode(mode):
            tileops.sample(logits, top_k=50, top_p=top_p)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tileops.stats().launches - before == (mode == "force")


def test_a_compiled_training_step_keeps_equal_calls_apart(device):
    def step(logits):
        return logits.sum(), (tileops.sample(logits) != tileops.sample(logits)).sum()

    logits = torch.zeros(64, 1000, device=device, requires_grad=True)
    compiled = torch.compile(step, backend="aot_eager_decomp_partition", fullgraph=True)
    assert compiled(logits)[1] > 50


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, math.inf, math.nan)],
        *[(name, value) for name in ("top_p", "min_p") for value in (-0.1, 1.1, math.nan)],
        ("top_k", -1),
    ],
)
def test_a_setting_out_of_range_raises(name, value, device):
    with pytest.raises(ValueError, match=f"{name} must be"):
        tileops.sample(torch.zeros(2, 5, device=device), **{name: value})
    with pytest.raises(ValueError, match=f"{name} must be"):
        tileops.sample(torch.zeros(2, 5), **{name: torch.tensor([1, value])})


def test_tensors_of_the_wrong_shape_or_dtype_raise(device):
    logits = torch.zeros(2, 5, device=device)
    for error, words, x, settings in [
        (ValueError, "value for each row", logits, {"top_p": logits[0]}),
        (TypeError, "integer dtype", logits, {"top_k": logits[:, 0]}),
        (TypeError, "floating-point", logits.long(), {}),
        (ValueError, "last dimension", logits[:, :0], {}),
        (ValueError, "last dimension", logits[0, 0], {}),
    ]:
        with pytest.raises(error, match=words):
            tileops.sample(x, **settings)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_row_with_no_distribution_raises_on_the_cpu(value):
    with pytest.raises(RuntimeError, match="probability tensor"):
        tileops.sample(torch.tensor([[0, 1], [-math.inf, value]]))


@pytest.mark.cuda
def test_on_a_gpu_it_stops_with_an_assertion(gpu):
    spoilers = {
        "x[1, -1] = torch.nan": "a row of logits",
        "x[1] = -torch.inf": "a row of logits",
        "top_p[1] = 2": "out of range",
    }
    code = """
        import torch, torch_tileops as tileops
        x, top_p = torch.zeros(2, 50257, device="cuda"), torch.ones(2, device="cuda")
        {}
        tileops.sample(x, top_p=top_p).tolist()
    """
    processes = [start_python(code.format(spoiler)) for spoiler in spoilers]
    for process, words in zip(processes, spoilers.values(), strict=True):
        output, _ = process.communicate(timeout=300)
        assert "device-side assert" in output and words in output


def test_the_launcher_hands_a_kernel_the_generators_state(recorded):
    code = """
        from torch_tileops.runtime import dispatch, kernels, wire
        from torch_tileops.runtime.plan import Plan, flatten, random_state

        logits, forced = torch.zeros(2, 64), tileops.mode("force")
        forced.__enter__()
        for generator in (None, torch.Generator(), torch.Generator()):
            tileops.sample(logits, top_p=0.5, generator=generator)
        assert len(driver.launches()) == 3

        op = tileops.runtime.registry.OPS["sample"]
        plan = dispatch.plan_call(op, op.complete([logits], {"generator": generator}))
        (launch,) = plan.launches
        assert launch.params.random == random_state(5)
        zeros = [0] * (len(flatten(launch.params)) - 1)
        launch = launch._replace(params=(random_state(None)[0], *zeros))
        kernel = kernels.kernel(launch.kernel, dispatch.geometry.installed_gpu(0), 0, "sample")
        torch.manual_seed(77)
        torch.ops._tileops.run([logits], wire.encode(Plan("row", (), (launch,)), [kernel]))
        assert driver.launches()[0]["first"] == 77
    """
    output_of(recorded(code))
