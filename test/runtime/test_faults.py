"""Each fault ends in the right answer, with at most one warning that names the cause."""

import os
import shutil
import signal
import time

import pytest

from support import meta, output_of, run_python
from support.ptx import ptx_of
from torch_tileops.runtime import build, store

SERVED = """
        import warnings
        warnings.simplefilter("always")
        tileops.sum(torch.ones(4, 64), 1), tileops.amax(torch.ones(4, 64), 1)
        assert len(driver.launches()) == 2
        print("compiles:", tileops.stats().compiles)
"""
LEFT_TO_EAGER = """
        import warnings
        warnings.simplefilter("always")
        for length in (64, 128, 2**20):
            x = torch.ones(2, length)
            assert tileops.sum(x, 1).tolist() == [length] * 2 and tileops.amax(x) == 1
        assert not driver.launches()
"""
WITHOUT_DSL = """
        import sys
        sys.modules["cutlass"] = None
"""


@pytest.fixture
def cache(tmp_path):
    """A cache folder that holds only the launcher."""
    (tmp_path / "cache").mkdir()
    shutil.copy(build.launcher_library(), tmp_path / "cache")
    return tmp_path / "cache"


def assert_one_warning(output, cause):
    assert output.count("Warning: tileops") == 1 and cause in output, output


def test_eight_processes_race_on_a_cold_cache(recorded, cache):
    processes = [recorded(SERVED, TILEOPS_CACHE_DIR=cache) for _ in range(8)]
    assert not any("Warning" in output_of(process) for process in processes)
    assert sorted(path.suffix for path in cache.iterdir()) == [".kernel", ".kernel", ".so"]


def test_a_moved_cache_needs_neither_the_dsl_nor_a_compiler(recorded, cache):
    assert "compiles: 2" in output_of(recorded(SERVED, TILEOPS_CACHE_DIR=cache))
    moved = cache.rename(cache.with_name("moved"))
    output = output_of(recorded(WITHOUT_DSL + SERVED, TILEOPS_CACHE_DIR=moved, CXX="/nowhere"))
    assert output == "compiles: 0\n"


def test_cut_short_and_altered_entries_are_rebuilt(recorded, cache):
    output_of(recorded(SERVED, TILEOPS_CACHE_DIR=cache))
    first, second = cache.glob("*.kernel")
    first.write_bytes(first.read_bytes()[:1000])
    second.write_bytes(second.read_bytes().replace(b"ELF", b"FLE"))
    (launcher,) = cache.glob("*.so")
    launcher.write_bytes(launcher.read_bytes()[:5000])
    output = output_of(recorded(SERVED, TILEOPS_CACHE_DIR=cache))
    assert "compiles: 2" in output and "building the launcher" in output and "Warn" not in output
    assert all(store.read(path) for path in cache.iterdir())


def test_an_intact_launcher_that_does_not_load_is_rebuilt(recorded, cache, monkeypatch):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(cache))
    store.write(next(cache.glob("*.so")).name, b"for another C library")
    output = output_of(recorded(SERVED, TILEOPS_CACHE_DIR=cache))
    assert "building the launcher" in output and "Warn" not in output


def test_kernels_for_a_newer_cuda_than_the_drivers_are_not_used(recorded, cache):
    output_of(recorded(SERVED, TILEOPS_CACHE_DIR=cache))
    older = "        tileops.runtime.launcher.cuda_major = 12"
    output = output_of(recorded(older + WITHOUT_DSL + LEFT_TO_EAGER, TILEOPS_CACHE_DIR=cache))
    assert_one_warning(output, "cutlass")


def test_compiling_leaves_the_programs_options_and_hooks_alone(recorded, cache):
    code = """
        import sys
        sys.argv[1:], hook = ["-d", "data/"], sys.excepthook
    """
    after = '        assert sys.excepthook is hook and sys.argv[1:] == ["-d", "data/"]'
    output = output_of(recorded(code.rstrip(" ") + SERVED + after, TILEOPS_CACHE_DIR=cache))
    assert output == "compiles: 2\n"


@pytest.mark.parametrize("arch", ["sm_87", "sm_103", "sm_110", "sm_121"])
def test_kernels_compile_for_the_rarer_architectures(arch):
    assert f".target {arch}" in ptx_of("softmax", meta(4, 4096), 1, arch=arch)


def test_a_process_that_is_killed_while_it_writes_blocks_nobody(recorded, cache):
    stall = """
        import pathlib, time
        pathlib.Path.replace = lambda *_: time.sleep(600)
    """
    process = recorded(stall.rstrip(" ") + SERVED, TILEOPS_CACHE_DIR=cache)
    while not list(cache.glob("*.partial")) and process.poll() is None:
        time.sleep(0.05)
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert output_of(recorded(SERVED, TILEOPS_CACHE_DIR=cache)) == "compiles: 2\n"


@pytest.mark.parametrize("code", ["EROFS", "ENOSPC"])
def test_kernels_run_from_a_read_only_or_full_folder(recorded, cache, code):
    # Permissions do not stop root, so the error comes from a stand-in.
    refuse = f"""
        import errno, os, pathlib
        write_bytes = pathlib.Path.write_bytes
        def refuse(path, data):
            if path.parent == pathlib.Path("{cache}"):
                raise OSError(errno.{code}, os.strerror(errno.{code}))
            return write_bytes(path, data)
        pathlib.Path.write_bytes = refuse
"""
    output = output_of(recorded(refuse + SERVED, TILEOPS_CACHE_DIR=cache))
    assert_one_warning(output, "Read-only" if code == "EROFS" else "No space")
    assert len(list(cache.iterdir())) == 1


def test_kernels_run_if_the_folder_cannot_be_made(recorded, tmp_path):
    (tmp_path / "file").touch()
    output = output_of(recorded(SERVED, TILEOPS_CACHE_DIR=tmp_path / "file" / "cache"))
    assert_one_warning(output, "Not a directory")


def test_without_the_dsl_eager_runs(recorded, cache):
    output = output_of(recorded(WITHOUT_DSL + LEFT_TO_EAGER, TILEOPS_CACHE_DIR=cache))
    assert_one_warning(output, "cutlass")


def test_a_kernel_that_does_not_compile_is_left_to_eager(recorded, cache):
    broken = """
        from torch_tileops.reductions import folding
        folding.setup_for = lambda *_: 1 / 0
"""
    output = output_of(recorded(broken + LEFT_TO_EAGER, TILEOPS_CACHE_DIR=cache))
    assert_one_warning(output, "ZeroDivisionError")


def test_a_kernel_that_does_not_load_is_left_to_eager(recorded):
    output = output_of(recorded('        driver.fail("load")' + LEFT_TO_EAGER))
    assert_one_warning(output, "CUDA_ERROR_STAND_IN")


def test_an_old_gpu_runs_eager_and_says_why(recorded):
    code = LEFT_TO_EAGER + '        print(tileops.explain("sum", x).reason)'
    assert (
        output_of(recorded(code, arch=75)) == "the GPU is sm_75, and kernels need sm_80 or later\n"
    )


def test_without_a_compiler_eager_runs(tmp_path):
    output = run_python(
        """
        import ctypes, torch
        torch.version.cuda, load = "13.0", ctypes.CDLL
        ctypes.CDLL = lambda name, *rest: None if name == "libcuda.so.1" else load(name, *rest)
        import torch_tileops as tileops
        assert tileops.sum(torch.ones(3)) == 3
        """,
        TILEOPS_CACHE_DIR=tmp_path,
        CXX="/nowhere/c++",
    )
    assert_one_warning(output, "/nowhere/c++")
    assert not os.listdir(tmp_path)
