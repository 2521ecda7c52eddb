"""Streams, graphs, threads and memory, on a reduction in one launch and on one in two."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_tileops as tileops
from support import run_python

pytestmark = pytest.mark.cuda


@pytest.fixture(params=[65537, 2**22], ids=["cluster", "merge"])
def x(request, gpu):
    return torch.randn(2, request.param, device=gpu)


def test_every_run_gives_the_same_bits(x):
    first = tileops.sum(x, 1)
    assert all(torch.equal(tileops.sum(x, 1), first) for _ in range(100))


def test_a_launch_waits_for_its_producer_on_a_side_stream(x):
    wanted = tileops.sum(x, 1)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert torch.equal(tileops.sum(late.copy_(x), 1), wanted)


def test_a_chain_of_early_launches_sees_each_result(gpu):
    x = torch.randint(-2, 3, (64, 64, 64, 64), device=gpu).float()

    def chain():
        return tileops.sum(tileops.sum(tileops.sum(x.add_(1) % 3, 3), 0), None)

    for _ in range(50):
        assert chain() == (x % 3).sum()


def test_two_streams_share_nothing(x):
    inputs = [x, x * 2]
    wanted = [tileops.sum(each, 1) for each in inputs]
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for turn in range(400):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(tileops.sum(inputs[turn % 2], 1))
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(results), torch.stack(wanted * 200))


def test_two_graphs_replay_at_once_a_thousand_times(x):
    jobs = []
    for each in (x, x * 2):
        wanted, wrong = tileops.sum(each, 1), torch.zeros(2, device=x.device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            wrong += tileops.sum(each, 1) != wanted
        jobs.append((graph, torch.cuda.Stream(), wrong, wanted, each))
    torch.cuda.synchronize()
    for _ in range(1000):
        for graph, stream, *_ in jobs:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert [job[2].tolist() for job in jobs] == [[0, 0], [0, 0]]


def test_new_threads_can_launch(x):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rows: tileops.amax(x[:, rows:], 1), range(8)))
    assert all(torch.equal(got, x[:, i:].amax(1)) for i, got in enumerate(results))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_device_is_served_there(x):
    assert torch.equal(tileops.amax(x.to("cuda:1"), 1), x.amax(1).to("cuda:1"))


def test_plans_keep_no_memory(x):
    gc.collect()  # What earlier tests left behind must not be freed halfway through.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for start in range(200):
        tileops.var_mean(x[:, start:], 1)
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before <= 2**20


def test_the_profiler_names_the_op_and_the_route(x):
    with torch.profiler.profile() as profile:
        tileops.sum(x, 1)
        torch.cuda.synchronize()
    assert any(event.name.startswith("tileops_sum_xcta") for event in profile.events())


def test_the_first_call_may_happen_during_capture(tmp_path):
    run_python(
        f"""
        import os, torch, torch_tileops as tileops
        os.environ["TILEOPS_CACHE_DIR"] = "{tmp_path}"
        x = torch.ones(2, 2**22, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with tileops.mode("force"), torch.cuda.graph(graph):
            y = tileops.sum(x, 1)
        x.fill_(2)
        graph.replay()
        assert y.tolist() == [2**23] * 2 and tileops.stats().compiles == 2
        """
    )
