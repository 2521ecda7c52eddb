"""The kernel cache: memory, then disk, then the compiler."""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import struct
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from . import counters, store
from .geometry import Gpu
from .plan import KernelSpec


class Binary(NamedTuple):
    """All that is kept of a compilation."""

    symbol: str
    ptx: str
    param_bytes: list[int]
    shared_bytes: int
    cubin: bytes


class Kernel(NamedTuple):
    """A binary that is loaded on one device."""

    handle: int
    params: struct.Struct
    """A field for each parameter, of 32 bits or of 64."""
    shared_bytes: int
    overlaps: bool
    """It waits for the kernel ahead of it by itself, so it may be started early."""


class Unavailable(Exception):
    """A kernel did not compile or did not load."""


_lock = threading.RLock()  # The compiler is not thread-safe.
_loaded: dict[tuple[KernelSpec, int], Kernel | str] = {}
_warned: set[str] = set()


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
    name = f"{spec.name}-{_release_tag(arch)}-{store.fingerprint([repr(spec).encode()])}.kernel"
    entry = store.read(store.folder() / name)
    if entry is not None:
        header, _, cubin = entry.partition(b"\n")
        return Binary._make([*json.loads(header), cubin])
    compiled = compile_spec(spec, arch, op)
    store.write(name, json.dumps(compiled[:-1]).encode() + b"\n" + compiled.cubin)
    return compiled


def cached_for(arch: int) -> list[Path]:
    """The entries on disk that this release can use."""
    return list(store.folder().glob(f"*-{_release_tag(arch)}-*.kernel"))


def _release_tag(arch: int) -> str:
    return f"sm_{arch}-{sources_fingerprint()}"


def compile_spec(spec: KernelSpec, arch: int, op: str) -> Binary:
    with _lock, _collector_paused():
        from . import compiler

        program = importlib.import_module(spec.module).program(spec.config, arch)
        compiled = compiler.compile_program(f"tileops_{spec.name}", program, arch)
        counters.compiles[op] += 1
        return compiled


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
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
    params = struct.Struct("".join("i" if size < 8 else "q" for size in compiled.param_bytes))
    return Kernel(handle, params, compiled.shared_bytes, overlaps)


@functools.cache
def sources_fingerprint() -> str:
    """Covers the whole package, since any module may be imported by a kernel."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return store.fingerprint(path.read_bytes() for path in sources)
