"""Build the launcher and the kernels into the cache. This needs no GPU."""

import importlib
import math
import multiprocessing
import os
import sys
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from ..integrations.overrides import OVERRIDES
from ..runtime import build, dispatch, geometry, kernels, modes, store
from ..runtime.explanation import every_op, first_op
from ..runtime.op import Op
from ..runtime.plan import KernelSpec, Plan
from . import cache, script

FAMILIES = ("copies", "elementwise", "gemm", "lists", "reductions", "rowwise", "selection")
SECONDS_PER_KERNEL = 0.8
"""About what one core takes to compile one."""
SHORT_NAMES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}


def run(
    archs: list[str] | None,
    families: list[str] | None,
    dtypes: list[str] | None,
    jobs: int | None,
    command: list[str] | None,
) -> int:
    workers = len(os.sched_getaffinity(0)) if jobs is None else jobs
    if workers < 1:
        raise ValueError(f"--jobs must be greater than 0, but got {jobs}")
    if not archs and not torch.cuda.device_count():
        raise ValueError("there is no GPU here, so name one with --arch")
    if command is not None and (families or dtypes):
        raise ValueError("--script chooses the kernels, so it takes neither --family nor --dtype")
    store.check_writable()

    gpus = [geometry.typical_gpu(arch) for arch in archs or ()]
    if command is not None:
        return _build_all(script.kernels_for(command, gpus), workers)
    chosen = [_dtype_named(name) for name in dtypes or ()]
    wanted = [
        (spec, gpu.arch)
        for gpu in dict.fromkeys(gpus or geometry.installed_gpus())
        for family in dict.fromkeys(families or FAMILIES)
        for spec in kernels_of(family, gpu, chosen)
    ]
    if not wanted:
        raise ValueError("these families have no samples in these dtypes; they compile on use")
    return _build_all(list(dict.fromkeys(wanted)), workers)


def _build_all(wanted: list[tuple[KernelSpec, int]], workers: int) -> int:
    minutes = math.ceil(len(wanted) * SECONDS_PER_KERNEL / workers / 60)
    print(f"{len(wanted)} kernels: up to about {minutes} min in {workers} processes")
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        tasks = {pool.submit(_build, None, 0): "the launcher"}
        tasks |= {pool.submit(_build, *each): each[0].name for each in wanted}
        try:
            results = [task.result() for task in tqdm(as_completed(tasks), total=len(tasks))]
        finally:
            pool.shutdown(cancel_futures=True)
    for cause in dict.fromkeys(filter(None, results)):
        names = [name for task, name in tasks.items() if task.result() == cause]
        print(f"{len(names)} failed, such as {names[0]}: {cause}", file=sys.stderr)
    print(cache.summary())
    return 1 if any(results) else 0


def kernels_of(
    family: str, gpu: geometry.Gpu, dtypes: Collection[torch.dtype] = ()
) -> list[KernelSpec]:
    """Those that the family's sample calls reach, in `dtypes` or else in all."""
    plans = [plan for _, _, plan in sample_plans(family, gpu, dtypes)]
    return list(dict.fromkeys(launch.kernel for plan in plans for launch in plan.launches))


def sample_plans(
    family: str, gpu: geometry.Gpu, dtypes: Collection[torch.dtype] = ()
) -> Iterator[tuple[Op, tuple[Any, ...], Plan]]:
    """Each sample call on each of its op's routes. The tensors are on the meta device."""
    samples = importlib.import_module(f"..{family}.samples", __package__)
    for dtype in samples.DTYPES:
        if dtypes and dtype not in dtypes:
            continue
        for call in samples.calls(partial(_meta_tensor, dtype=dtype), dtype):
            first = first_op(call, OVERRIDES)
            for op, args in (
                every_op(call, True) if first and first[0].steps else filter(None, [first])
            ):
                for route in (None, *op.routes):
                    plan = dispatch.plan_call(op, args, gpu, modes.Mode("force", route))
                    if isinstance(plan, Plan):
                        yield op, args, plan


def _meta_tensor(
    *shape: int, dtype: torch.dtype, offset: int = 0, requires_grad: bool = False
) -> torch.Tensor:
    flat = torch.empty(offset + torch.Size(shape).numel(), dtype=dtype, device="meta")
    return flat[offset:].view(shape).requires_grad_(requires_grad)


def _build(spec: KernelSpec | None, arch: int) -> str | None:
    """A kernel, or without one the launcher. Returns the cause if that fails."""
    try:
        if spec is None:
            library = build.launcher_library()  # It may be the one inside the package.
            store.write(library.name, store.read(library) or b"")
        else:
            kernels.binary(spec, arch, spec.name)
        store.check_writable()
    except Exception as error:  # The compiler raises many kinds, and not all can be pickled.
        return f"{type(error).__name__}: {error}"
    return None


def _dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, SHORT_NAMES.get(name, name.removeprefix("torch.")), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"--dtype takes the names of PyTorch's dtypes, but got {name!r}")
    return dtype
