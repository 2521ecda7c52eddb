"""The C++ launcher, against a driver that records."""

import struct

import pytest

from support import output_of
from torch_tileops.runtime import wire
from torch_tileops.runtime.kernels import Kernel
from torch_tileops.runtime.plan import KernelSpec, Launch, Plan

COUNT_PLANS = """
        from torch_tileops.runtime import dispatch
        planned, words_for = [], dispatch.words_for
        dispatch.words_for = lambda *args: planned.append(1) or words_for(*args)
"""


def test_a_plan_is_launched_as_it_was_made(recorded):
    code = """
        x = torch.empty(1, 2**20)
        assert torch.ops.tileops.sum(x, [1]).shape == (1,)
        first, merge = driver.launches()
        assert first["name"].startswith("tileops_sum_xcta") and first["first"] == x.data_ptr()
        assert "merge" in merge["name"] and first["early"] == merge["early"] == 1
        assert f"{first['grid']} x {first['block']} threads" in repr(tileops.explain("sum", x, 1))

        tileops.sum(torch.empty(1, 2**16), 1)
        (launch,) = driver.launches()
        assert launch["cluster"] == launch["grid"] == 16
        assert tileops.stats().launches == tileops.stats()["sum"].launches == 3
    """
    output_of(recorded(code))


def test_an_a100_gets_neither_clusters_nor_early_launches(recorded):
    code = """
        tileops.sum(torch.empty(1, 2**16), 1)
        assert [(each["cluster"], each["early"]) for each in driver.launches()] == [(1, 0)] * 2
    """
    output_of(recorded(code, arch=80))


def test_the_key_holds_geometry_alignment_scalars_and_mode(recorded):
    code = """
        x = torch.empty(4096)

        def is_new(call):
            before = len(planned)
            call()
            return len(planned) > before

        def forced():
            with tileops.mode("force"):
                tileops.sum(x[:1024])

        assert is_new(lambda: tileops.sum(x[:1024]))
        assert not is_new(lambda: tileops.sum(x[8:1032]))
        assert driver.launches()[-1]["first"] == x.data_ptr() + 32
        assert is_new(lambda: tileops.sum(x[1:1025]))
        assert is_new(lambda: tileops.sum(x[:2048:2]))
        assert is_new(lambda: tileops.sum(x[:1024], 0, keepdim=True))
        assert is_new(forced) and not is_new(forced)
        assert is_new(lambda: tileops.vector_norm(x, 3.0))
        assert is_new(lambda: tileops.vector_norm(x, 4.0))
    """
    output_of(recorded(COUNT_PLANS + code))


def test_a_full_plan_cache_keeps_the_plans_in_use_and_stops_growing(recorded):
    code = """
        import resource
        x = torch.empty(10**6)
        peaks = []
        for length in range(1, 100_001):
            tileops.sum(x[: 4 * length])
            if length % 1000 == 0:
                tileops.sum(x)
                driver.launches()
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert len(planned) == 100_001
        assert peaks[-1] - peaks[30] < 10_000  # KiB
        tileops.sum(x[:4])
        assert len(planned) == 100_002
    """
    output_of(recorded(COUNT_PLANS + code))


def test_a_decline_is_remembered_and_runs_eager(recorded):
    code = """
        import pytest
        x = torch.ones(3, 5, dtype=torch.float64)
        for _ in range(3):
            assert tileops.sum(x, 1).tolist() == [5] * 3
        assert (len(planned), tileops.stats().declines, driver.launches()) == (1, 3, [])
        with tileops.mode("force"), pytest.raises(tileops.Declined, match="float64"):
            tileops.sum(x, 1)
        with tileops.mode("eager"):
            assert tileops.sum(x.float(), 1).tolist() == [5] * 3
        assert not driver.launches()
    """
    output_of(recorded(COUNT_PLANS + code))


def test_a_plan_for_another_mode_is_not_kept(recorded):
    code = """
        from torch_tileops.runtime import dispatch
        words_for = dispatch.words_for

        def while_another_thread_switches(*args):
            dispatch.words_for = words_for
            with tileops.mode("eager"):
                return words_for(*args)

        dispatch.words_for = while_another_thread_switches
        for launches in (0, 1):
            tileops.sum(torch.ones(4, 64), 1)
            assert len(driver.launches()) == launches
    """
    output_of(recorded(code))


def test_only_calls_with_gradients_reach_python(recorded):
    code = """
        import sys
        x, calls = torch.empty(4, 64, requires_grad=True), []
        assert torch.ops.tileops.sum.default(x, [1]).requires_grad
        with torch.no_grad():
            sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_filename))
            torch.ops.tileops.sum.default(x, [1])
            sys.setprofile(None)
        assert len(driver.launches()) == 2
        assert not [name for name in calls if "torch_tileops" in name]
    """
    output_of(recorded(code))


def test_a_launch_that_the_driver_refuses_warns_once_and_runs_eager(recorded):
    code = """
        import warnings
        warnings.simplefilter("always")
        driver.fail("launch")
        for length in (64, 64, 128):
            assert tileops.sum(torch.ones(4, length), 1).tolist() == [length] * 4
        assert tileops.stats().declines == 3
    """
    assert output_of(recorded(code)).count("CUDA_ERROR_STAND_IN") == 1


def test_clusters_are_no_larger_than_the_driver_allows(recorded):
    code = """
        driver.limit_clusters(4)
        tileops.sum(torch.empty(1, 2**16), 1), tileops.softmax(torch.empty(64, 2**16), 1)
        assert max(launch["cluster"] for launch in driver.launches()) == 4
    """
    output_of(recorded(code))


def test_loading_a_kernel_leaves_a_new_thread_without_a_context(recorded):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        from torch_tileops.runtime import dispatch, registry
        def load():
            dispatch.words_for(registry.OPS["sum"], [torch.empty(1, 2**16), [1], False, None])
            return driver.has_context()
        assert not ThreadPoolExecutor().submit(load).result()
    """
    output_of(recorded(code))


def test_a_subclass_with_a_shape_of_its_own_is_planned_by_its_memory(recorded):
    code = """
        class Liar(torch.Tensor):
            shape = property(lambda self: torch.Size([2, 8]))
        x = torch.empty(4, 64)
        with tileops.enable("sum"):
            assert x.as_subclass(Liar).sum(1).size() == x.sum(1).size() == (4,)
        assert len(driver.launches()) == 2
    """
    output_of(recorded(code))


def test_a_number_out_of_range_is_left_to_eager_by_a_cached_plan(recorded):
    code = """
        import pytest
        x = torch.ones(64, dtype=torch.int32)
        tileops.add(x, x, alpha=2)
        with pytest.raises(RuntimeError, match="without overflow"):
            tileops.add(x, x, alpha=2**31)
        assert len(driver.launches()) == 1
    """
    output_of(recorded(code))


def test_a_number_that_a_kernel_cannot_take_is_not_cut_short():
    kernel = Kernel(1, struct.Struct("iq"), 0, False)

    def encode(*params):
        launch = Launch(KernelSpec("any", "", ()), 1, 32, params)
        return wire.encode(Plan("flat", (), (launch,)), [kernel])

    assert {-(2**31), 2**40} <= set(encode(-(2**31), (2**40,)))
    with pytest.raises(OverflowError, match="32-bit"):
        encode(2**31, 0)
    with pytest.raises(TypeError, match="takes 2 parameters"):
        encode(0)
