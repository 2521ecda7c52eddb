"""Report versions, GPU, compiler, launcher and cache, and what would leave ops on eager."""

import importlib
import platform
import shutil
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .. import __version__, functions
from ..runtime import build, geometry, kernels, launcher, modes, store
from ..runtime.dispatch import OLDEST_ARCH
from . import cache


class Finding(NamedTuple):
    subject: str
    state: str
    remedy: str | None = None
    """Given if this would leave ops on eager."""


def run(check: bool, arch: str | None) -> int:
    findings = list(_examine(arch))
    for subject, state, remedy in findings:
        print(f"{subject:<10}{state}" + (f"\n{'':<10}PROBLEM: {remedy}" if remedy else ""))
    is_healthy = not any(finding.remedy for finding in findings)
    print("Ops run kernels." if is_healthy else "Until that is mended, ops run in eager.")
    return 1 if check and not is_healthy else 0


def _examine(arch: str | None) -> Iterator[Finding]:
    yield Finding("tileops", f"{__version__} on Python {platform.python_version()}")
    cuda_build = None if torch.version.cuda else "install a CUDA build of PyTorch"
    yield Finding("PyTorch", torch.__version__, cuda_build)
    if arch:
        gpus = [geometry.typical_gpu(arch)]
        yield Finding("GPU", f"not looked for; checking for {arch}")
    else:
        gpus = geometry.installed_gpus()
        yield from _gpus(gpus)
    yield _dsl(gpus)
    compiler = build.compiler_command()[0]
    yield Finding("compiler", shutil.which(compiler) or f"{compiler} is not installed")
    yield _launcher()
    yield _cache()
    is_off = modes.current.name == "eager"
    yield Finding("mode", modes.current.name, "unset TILEOPS_MODE" if is_off else None)


def _gpus(gpus: list[geometry.Gpu]) -> Iterator[Finding]:
    if not gpus:
        remedy = "install the NVIDIA driver and make a GPU visible (in Docker: --gpus all)"
        yield Finding("GPU", "none is visible", remedy)
    for index, gpu in enumerate(gpus):
        yield Finding("GPU", f"{torch.cuda.get_device_name(index)}, sm_{gpu.arch}", _try(index))


def _try(index: int) -> str | None:
    """Why a small kernel does not run there, if it does not: the GPU's age, or the driver's."""
    try:
        with modes.mode("force"):
            functions.sum(torch.ones(4, 64, dtype=torch.bfloat16, device=index), 1).cpu()
    except RuntimeError as error:
        return f"{error}. It takes sm_{OLDEST_ARCH} or later, and a driver for CUDA 13"
    return None


def _dsl(gpus: list[geometry.Gpu]) -> Finding:
    try:
        return Finding("CuTeDSL", importlib.import_module("cutlass").__version__)
    except ImportError as error:
        counts = [len(kernels.cached_for(gpu.arch)) for gpu in gpus]
        if counts and all(counts):
            return Finding("CuTeDSL", f"absent, so only the {min(counts)} cached kernels run")
        remedy = "reinstall torch-tileops with its dependencies, or supply a `precompile` cache"
        return Finding("CuTeDSL", str(error), remedy)


def _launcher() -> Finding:
    try:
        path = build.launcher_library()
    except (OSError, RuntimeError) as error:
        remedy = (
            "install a C++20 compiler or name one in CXX, or supply a `precompile` cache. "
            "If the compiler ran and failed, this PyTorch may be too new: upgrade tileops"
        )
        return Finding("launcher", f"cannot be built: {error}", remedy)
    is_stuck = torch.cuda.is_available() and not launcher.backend
    return Finding("launcher", str(path), launcher.absence if is_stuck else None)


def _cache() -> Finding:
    try:
        store.check_writable()
    except OSError as error:
        advice = "each process compiles what it lacks; set TILEOPS_CACHE_DIR to keep that"
        return Finding("cache", f"{cache.summary()}; not writable ({error.strerror}), so {advice}")
    return Finding("cache", cache.summary())
