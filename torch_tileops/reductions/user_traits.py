"""Runs the cross-CTA kernel with a trait object, outside of any op."""

import re
from collections.abc import Hashable

import torch

from ..primitives.hardware import VECTOR_BYTES
from ..runtime import counters, geometry, kernels, launcher, wire
from ..runtime.plan import KernelSpec, Plan
from . import planner
from .params import Config
from .problem import ALL_DTYPES
from .traits import Trait, bytes_of

DTYPES = (*ALL_DTYPES, torch.float64)
MIN_VECTORS = 256
"""A vector for each thread of two small CTAs."""

Kernels = dict[Hashable, tuple[kernels.Kernel, ...]]


def run(
    compiled: Kernels, trait: Trait, label: str, x: torch.Tensor, dtypes: tuple[torch.dtype, ...]
) -> tuple[torch.Tensor, ...] | None:
    x = geometry.plain(x)
    _check_arguments(trait, x, dtypes)
    if not _has_long_aligned_rows(x):
        return None
    if x.device.type.upper() != (launcher.backend or "CUDA"):
        raise ValueError(f"x must be on a CUDA device, but is on {x.device}")
    if not launcher.backend:
        raise RuntimeError(f"no kernel can run: {launcher.absence}")

    x, device = x.resolve_neg(), x.device.index or 0
    gpu = geometry.installed_gpu(device)
    config = Config(trait, torch.float32, x.dtype, dtypes)  # The trait has its own `acc`.
    state_bytes = bytes_of(trait.identity())
    name = re.sub(r"\W", "_", label, flags=re.ASCII)
    what = planner.Reduction(name, config, state_bytes, trait.has_index, trait.scalar)
    target = geometry.Target(gpu, force=True, route="xcta")
    plan = planner.plan_reduction(target, what, geometry.geometry_of(x), (1,), keepdim=False)
    assert isinstance(plan, Plan)

    key = label, _identity_of(trait), x.dtype, dtypes, device
    if plan.launches and key not in compiled:
        # Another shape in the same class may need the merge, and must not compile then.
        specs: tuple[KernelSpec, ...] = plan.launches[0].kernel, planner.merge_kernel(what, "xcta")
        binaries = [kernels.compile_spec(spec, gpu.arch, label) for spec in specs]
        compiled[key] = tuple(kernels.load(binary, gpu, device) for binary in binaries)
    if plan.launches and plan.launches[0].cluster > 1:
        if not compiled[key][0].fits(device, plan.launches[0]):
            target = target._replace(gpu=gpu._replace(max_cluster=1))
            plan = planner.plan_reduction(target, what, geometry.geometry_of(x), (1,), False)
            assert isinstance(plan, Plan)
    words = wire.encode(plan, compiled.get(key, ())[: len(plan.launches)])
    counters.launches[label] += len(plan.launches)
    return tuple(torch.ops._tileops.run([x.detach()], words))


def _check_arguments(trait: Trait, x: torch.Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(trait, Trait):
        raise TypeError(f"trait must be an instance of a traits.Trait, but got {trait!r}")
    if x.dim() != 2:
        raise ValueError(f"x must have shape (M, N), but has {tuple(x.shape)}")
    for dtype in (x.dtype, *dtypes):
        if dtype not in DTYPES:
            raise TypeError(f"dtypes must be among {list(DTYPES)}, but got {dtype}")


def _has_long_aligned_rows(x: torch.Tensor) -> bool:
    (rows, length), (row_stride, step) = x.shape, x.stride()
    vector = VECTOR_BYTES // x.itemsize
    return (
        step == 1
        and length >= MIN_VECTORS * vector
        and length % vector == 0
        and (rows <= 1 or row_stride % vector == 0)
        and x.data_ptr() % VECTOR_BYTES == 0
    )


def _identity_of(trait: Trait) -> tuple[object, ...]:
    """Its class and attributes, which are what its code can depend on."""
    fields = tuple((k, type(v), v) for k, v in sorted(vars(trait).items()) if k != "scalar")
    try:
        hash(fields)
    except TypeError as error:
        raise TypeError(f"the attributes of {type(trait).__name__} must be hashable") from error
    return type(trait), fields
