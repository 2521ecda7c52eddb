"""From rows to a route and its one launch. The thresholds are estimates."""

import math
from typing import Any

import torch

from ..primitives.hardware import MAX_THREADS, VECTOR_BYTES, WARP
from ..reductions.params import Source
from ..runtime.geometry import Geometry, Target
from ..runtime.plan import (
    Buffer,
    Decline,
    KernelSpec,
    Launch,
    Plan,
    buffer_address,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
)
from .params import (
    MAX_ELEMENTS_PER_LANE,
    RANK_BYTES,
    WARP_ROUTE_THREADS,
    Config,
    SampleParams,
    Settings,
    TopkParams,
)

MAX_WIDTH = WARP * MAX_ELEMENTS_PER_LANE
MAX_WARP_WORK = 2**15
"""Of k times the width. The warp route's time grows with both, and a CTA's hardly with k."""
MIN_CAPACITY = 512
"""A cluster's bound lets about 150 candidates through when k is 50."""
TEAM_THREADS = 512
"""Of a CTA, unless k asks for more."""
LOADS_PER_THREAD = 16
"""With many rows, a thread's share. More threads would spend longer on the fixed steps."""
MIN_LOADS_PER_CTA = 1024
"""With fewer, a cluster's exchanges take longer than the loads that it spreads."""
MAX_BYTES_ALONE, MIN_SHARE_OF_SMS = 2**21, 12
"""A CTA gets through so many bytes in eager's fixed time, and more at a twelfth of eager's rate."""
NO_CLUSTERS = Decline("the route 'xcta' needs a GPU with clusters, of sm_90 or later")


def plan_topk(
    target: Target,
    x: Geometry,
    source: Source,
    outputs: tuple[Buffer, ...],
    out_step: int,
    k: int,
    largest: bool,
) -> Plan | Decline:
    params = TopkParams(source, buffer_address(0), buffer_address(1), out_step, k)
    config, rows = Config(x.dtype, _vector(x, source), largest), source.outer.count
    width = ceil_power_of_two(max(source.length, WARP))
    is_short = width <= MAX_WIDTH and k * width <= MAX_WARP_WORK
    if target.route == "warp" or (is_short and not target.route):
        if width > MAX_WIDTH:
            return Decline(f"the route 'warp' takes rows of up to {MAX_WIDTH} elements")
        strides = [axis.stride for axis in source.outer.minor] + [source.outer.stride]
        is_aligned = math.gcd(x.start, source.length, *strides) % config.vector == 0
        config = config._replace(width=width, vector=config.vector if is_aligned else 1)
        kernel = KernelSpec("topk_warp", f"{__package__}.kernel_warp", config)
        grid = ceil_div(rows * config.lanes, WARP_ROUTE_THREADS)
        return Plan("warp", outputs, (Launch(kernel, grid, WARP_ROUTE_THREADS, params),))

    route, ctas, threads = _team(target, config, source, k)
    if target.route not in (None, route):
        return NO_CLUSTERS
    is_long = source.length * x.dtype.itemsize > ctas * MAX_BYTES_ALONE
    if is_long and rows * ctas * MIN_SHARE_OF_SMS < target.gpu.sms and not target.force:
        return Decline("eager is faster on a few rows this long, since it uses more of this GPU")
    capacity = ceil_power_of_two(min(max(k + k // 2, MIN_CAPACITY), source.length))
    kernel = KernelSpec("topk_rows", f"{__package__}.kernel_topk", config)
    params = params._replace(ctas=ctas, capacity=capacity)
    launch = Launch(kernel, rows * ctas, threads, params, ctas, capacity * RANK_BYTES)
    return Plan(route, outputs, (launch,))


def plan_sample(
    target: Target,
    x: Geometry,
    source: Source,
    output: Buffer,
    settings: Settings,
    dtypes: tuple[torch.dtype | None, ...],
    random: tuple[Any, ...],
) -> Plan | Decline:
    config, rows = Config(x.dtype, _vector(x, source), settings=dtypes), source.outer.count
    route, ctas, threads = _team(target, config, source, 0)
    if target.route not in (None, route):
        return NO_CLUSTERS
    kernel = KernelSpec("sample_rows", f"{__package__}.kernel_sample", config)
    params = SampleParams(source, buffer_address(0), settings, random, ctas)
    launch = Launch(kernel, rows * ctas, threads, params, ctas)
    return Plan(route, (output,), (launch,) if rows else ())


def _vector(x: Geometry, source: Source) -> int:
    return VECTOR_BYTES // x.dtype.itemsize if source.step == 1 else 1


def _team(target: Target, config: Config, source: Source, k: int) -> tuple[str, int, int]:
    """The route, a row's CTAs, and the threads of each."""
    gpu = target.gpu
    rows, loads = max(source.outer.count, 1), ceil_div(source.length, config.vector)
    ctas = floor_power_of_two(min(gpu.sms // rows, loads // MIN_LOADS_PER_CTA))
    if target.route:
        ctas = max(ctas, 2) if target.route == "xcta" else 1
    ctas = min(ctas, gpu.max_cluster)
    to_fill_gpu = gpu.threads // (2 * rows * ctas)
    threads = min(max(loads // (ctas * LOADS_PER_THREAD), to_fill_gpu), TEAM_THREADS)
    # With twice k peaks, the bound lets about 1.4 k candidates through.
    threads = ceil_power_of_two(min(max(threads, 2 * k // ctas), ceil_div(loads, ctas)))
    return "xcta" if ctas > 1 else "row", ctas, min(max(threads, WARP), MAX_THREADS)
