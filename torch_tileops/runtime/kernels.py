"""The kernel cache: memory, then disk, then the compiler."""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import multiprocessing
import struct
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ..primitives.hardware import TABLE_WORDS
from . import counters, launcher, sources, store
from .geometry import Gpu
from .plan import Binary, KernelSpec, Launch

CUDA_MAJORS = (13, 12)
"""CuTeDSL compiles for the newest of these that is installed and that the driver runs."""
QUIET_SECONDS = 3
FIELDS = dict.fromkeys((1, 2, 4), "i") | {8 * TABLE_WORDS: "q" * TABLE_WORDS}
"""Of `Kernel.params`, by a parameter's bytes. Any other has one field of 64 bits."""


class Kernel(NamedTuple):
    """A binary that is loaded on one device."""

    handle: int
    params: struct.Struct
    """A field for each parameter, of 32 bits or of 64."""
    shared_bytes: int
    overlaps: bool
    """It waits for the kernel ahead of it by itself, so it may be started early."""

    def fits(self, device: int, launch: Launch) -> bool:
        """Whether the driver finds room for one of the launch's clusters."""
        shared_bytes = self.shared_bytes + launch.shared_bytes
        return _fits(self.handle, device, launch.block, launch.cluster, shared_bytes)


@functools.cache
def _fits(*question: int) -> bool:
    return bool(torch.ops._tileops.fits(*question))


class Unavailable(Exception):
    """A kernel did not compile or did not load."""


_lock = threading.RLock()  # The compiler is not thread-safe.
_loaded: dict[tuple[KernelSpec, int], Kernel | str] = {}
_warned: set[str] = set()
_seconds: list[float] = []
"""Of each compile."""


def kernel(spec: KernelSpec, gpu: Gpu, device: int, op: str) -> Kernel:
    """Raises `Unavailable`, with one warning per cause and no second attempt."""
    key = spec, device
    if key not in _loaded:
        with _lock:
            if key not in _loaded:
                _loaded[key] = _try_loading(spec, gpu, device, op)
    found = _loaded[key]
    if isinstance(found, str):
        raise Unavailable(f"the kernel {spec.name} is unavailable ({found})")
    return found


def _try_loading(spec: KernelSpec, gpu: Gpu, device: int, op: str) -> Kernel | str:
    try:
        return load(binary(spec, gpu.arch, op), gpu, device)
    except Exception as error:  # The compiler raises many kinds, and eager answers them all.
        cause = f"{type(error).__name__}: {error}"
        if cause not in _warned:
            _warned.add(cause)
            warnings.warn(f"tileops leaves {spec.name} to eager: {cause}", stacklevel=2)
        return cause


def binary(spec: KernelSpec, arch: int, op: str) -> Binary:
    """From disk if it is there, so that a warm cache needs no CuTeDSL."""
    start = f"{spec.name}-{_tag(spec.module, arch)}"
    made_from = repr(spec), sources.of_modules(*sorted(sources.modules_in(spec.config)))
    end = f"{store.fingerprint(map(str.encode, made_from))}.kernel"
    for major in CUDA_MAJORS:
        runs = launcher.cuda_major is None or major <= launcher.cuda_major
        if runs and (entry := store.read(store.folder() / f"{start}-cu{major}-{end}")):
            header, _, cubin = entry.partition(b"\n")
            return Binary._make([*json.loads(header), cubin])
    with _announced():
        compiled = compile_spec(spec, arch, op)
    major = importlib.import_module("cutlass").CUDA_VERSION.major
    entry = json.dumps(compiled[:-1]).encode() + b"\n" + compiled.cubin
    store.write(f"{start}-cu{major}-{end}", entry)
    return compiled


@contextlib.contextmanager
def _announced() -> Iterator[None]:
    """Says once why a program has been waiting, unless it is a worker that compiles ahead."""
    start, before = time.monotonic(), sum(_seconds)
    yield
    _seconds.append(time.monotonic() - start)
    if before < QUIET_SECONDS <= sum(_seconds) and not multiprocessing.parent_process():
        print(f"tileops: compiling kernels, once, into {store.folder()}", file=sys.stderr)


def cached_for(arch: int) -> list[Path]:
    """The entries on disk that this release can use."""
    tags = {_tag(module, arch) for module in sources.kernel_modules()}
    return [path for tag in tags for path in store.folder().glob(f"*-{tag}-*.kernel")]


def _tag(module: str, arch: int) -> str:
    return f"sm_{arch}-{sources.of_modules(module)}"


def compile_spec(spec: KernelSpec, arch: int, op: str) -> Binary:
    with _lock, collector_paused(), _exception_hook_kept():
        from . import compiler

        program = importlib.import_module(spec.module).program(spec.config, arch)
        compiled = compiler.compile_program(f"tileops_{spec.name}", program, arch)
        counters.compiles[op] += 1
        return compiled


@contextlib.contextmanager
def _exception_hook_kept() -> Iterator[None]:
    """CuTeDSL installs its own, which ends the process on some errors."""
    hook = sys.excepthook
    try:
        yield
    finally:
        sys.excepthook = hook


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Importing CuTeDSL sets off full collections, which are a quarter of a first call."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load(compiled: Binary, gpu: Gpu, device: int) -> Kernel:
    image = ctypes.create_string_buffer(compiled.cubin)
    handle = torch.ops._tileops.load(
        ctypes.addressof(image), compiled.symbol, device, gpu.shared_bytes, gpu.max_cluster > 8
    )
    overlaps = "griddepcontrol.wait" in compiled.ptx
    fields = [FIELDS.get(size, "q") for size in compiled.param_bytes]
    params = struct.Struct("".join(fields))
    return Kernel(handle, params, compiled.shared_bytes, overlaps)
