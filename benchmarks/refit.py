"""Times the WGMMA kernel's tilings on random products, and fits `gemm.costs.RATES` to that."""

import json
import math
import multiprocessing
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from torch_tileops.gemm import arguments, costs, tiling
from torch_tileops.gemm.params import Tiling
from torch_tileops.gemm.problem import Problem
from torch_tileops.runtime import kernels, wire
from torch_tileops.runtime.geometry import TYPICAL_GPUS, Target, geometry_of
from torch_tileops.runtime.plan import Plan

from . import contenders, timing
from .random_shapes import Product

GPU = TYPICAL_GPUS[90]
SLOWEST = 1.35
"""Tilings that the model finds so many times slower than the best are not timed."""
MAX_SETS = 48
LEAST_MULTIPLIES, MOST_MULTIPLIES = 2**26, 2**35
LEAST_LARGE, MOST_LARGE = 2**34, 2**38
ROUNDS = 60
SEED, PRODUCTS, LARGE_PRODUCTS = 0, 100, 26
DOUBT = 0.015
"""Estimates that differ by this share might as well have come in the other order."""


def draw_products(seed: int, count: int) -> list[Product]:
    draw, products = random.Random(seed), list[Product]()
    while len(products) < count:
        multiple = draw.choice((8, 64, 256))
        m, n, k = (multiple * math.ceil(2 ** draw.uniform(5, 15) / multiple) for _ in "mnk")
        if LEAST_MULTIPLIES <= m * n * k <= MOST_MULTIPLIES and max(m, n) * k <= 2**27:
            layouts = draw.choice(("rc", "rc", "rr", "cr"))
            products.append(Product("mm", 1, m, n, k, layouts, torch.bfloat16))
    return products


def draw_large_products(seed: int, count: int) -> list[Product]:
    """Those of a linear layer. Every other one has an odd N."""
    draw, products = random.Random(seed), list[Product]()
    while len(products) < count:
        m, n, k = (64 * math.ceil(2 ** draw.uniform(9, 14.5) / 64) for _ in "mnk")
        if LEAST_LARGE <= m * n * k <= MOST_LARGE:
            n += len(products) % 2 * draw.choice((1, 3, 5))
            products.append(Product("mm", 1, m, n, k, "rc", torch.bfloat16))
    return products


def plans(planner: Callable[..., Any], *tensors: Any) -> Iterator[tuple[Problem, Tiling, Plan]]:
    """One for each tiling that the planner has to choose from."""
    args = Target(GPU, force=True), *[geometry_of(x, slot) for slot, x in enumerate(tensors)]
    with mock.patch.object(tiling, "wgmma_options", wraps=tiling.wgmma_options) as asked:
        planner(*args)
    for option in sorted(tiling.wgmma_options(*asked.call_args.args, **asked.call_args.kwargs)):
        with mock.patch.object(tiling, "wgmma_options", return_value=[option]):
            plan = planner(*args)
        yield asked.call_args.args[1], option, plan


def promising(product: Product) -> list[tuple[Problem, Tiling, Plan]]:
    found = list(plans(arguments.mm, *product.inputs("meta")))
    return [each for each in found if each[1].microseconds <= SLOWEST * found[0][1].microseconds]


def runner(plan: Plan) -> Callable[..., Any]:
    words = wire.encode(plan, [kernels.kernel(x.kernel, GPU, 0, "mm") for x in plan.launches])
    return lambda *tensors: torch.ops._tileops.run(tensors, words)


def measure(product: Product) -> dict[str, float]:
    """By tiling, and for "cublas"."""
    count = -(-timing.ROTATED_BYTES // timing.size_of(product.inputs("meta")))
    sets, arena = [product.inputs("cuda") for _ in range(min(count, MAX_SETS))], timing.Arena()
    functions = {repr(option[1:]): runner(plan) for _, option, plan in promising(product)}
    expected = torch.mm(*sets[0])
    for function in functions.values():
        contenders.check(function(*sets[0]), expected)
    functions["cublas"] = torch.mm
    replays = {name: timing.capture(f, sets, arena) for name, f in functions.items()}
    return timing.race(replays, product.multiplies > MOST_MULTIPLIES, 2)


Samples = Sequence[tuple[Problem, list[tuple[Tiling, float]], float]]


def errors(samples: Samples, rates: costs.Rates) -> list[list[float]]:
    """For each product, the logarithms of its estimates over their measurements."""
    models = [(costs.wgmma_model(GPU, p, rates), timed) for p, timed, _ in samples]
    return [[math.log(model(option) / us) for option, us in timed] for model, timed in models]


def misfit(samples: Samples, rates: costs.Rates) -> float:
    """The time that the choices lose counts most, and an error that all tilings share least."""
    total = 0.0
    for row, (_, timed, _) in zip(errors(samples, rates), samples, strict=True):
        mean, best = statistics.fmean(row), min(us for _, us in timed)
        losses = [math.log(us / best) for _, us in timed]
        chances = [math.exp(-(x - mean + y) / DOUBT) for x, y in zip(row, losses, strict=True)]
        total += 2 * statistics.fmean(losses, chances) + 0.2 * abs(mean)
        total += statistics.fmean([abs(x - mean) for x in row])
    return total


def fit(samples: Samples) -> costs.Rates:
    """Changes one constant at a time, by less and less."""
    rates, least = costs.RATES, misfit(samples, costs.RATES)
    for step in (1 + 0.5 * 0.93**i for i in range(ROUNDS)):
        for name, value in rates._asdict().items():
            for tried in (rates._replace(**{name: value * f}) for f in (step, 1 / step)):
                if (found := misfit(samples, tried)) < least:
                    rates, least = tried, found
    return costs.Rates._make([float(f"{value:.3g}") for value in rates])


def report(samples: Samples, rates: costs.Rates) -> None:
    over_best, over_cublas = [], []
    for p, timed, cublas in samples:
        model = costs.wgmma_model(GPU, p, rates)
        chosen = min((model(option), us) for option, us in timed)[1]
        over_best.append(chosen / min(us for _, us in timed))
        over_cublas.append(chosen / cublas)
    error = statistics.median([abs(x) for row in errors(samples, rates) for x in row])
    best, cublas = map(statistics.geometric_mean, (over_best, over_cublas))
    print(f"{rates}\n  median error {error:.1%}; its choices take {best:.3f} of the best tiling's")
    print(f"  time and {cublas:.3f} of cuBLAS's")


def _compile(spec: Any) -> None:
    kernels.binary(spec, GPU.arch, "mm")


def run(path: Path) -> None:
    """The file keeps the times. What it lacks is measured and added."""
    times = json.loads(path.read_text()) if path.exists() else {}
    drawn = draw_products(SEED, PRODUCTS) + draw_large_products(SEED, LARGE_PRODUCTS)
    products = {x.case().name: x for x in drawn}
    missing = {name: x for name, x in products.items() if name not in times}
    specs = {y.kernel for x in missing.values() for *_, plan in promising(x) for y in plan.launches}
    with multiprocessing.get_context("fork").Pool() as pool:  # Before CUDA starts.
        pool.map(_compile, specs, chunksize=1)
    for name, product in missing.items():
        times[name] = measure(product)
        torch.cuda.empty_cache()
        path.write_text(json.dumps(times))

    samples = []
    for name, product in products.items():
        found, own = list(plans(arguments.mm, *product.inputs("meta"))), times[name]
        timed = [(option, own[key]) for _, option, _ in found if (key := repr(option[1:])) in own]
        samples.append((found[0][0], timed, own["cublas"]))
    report(samples, costs.RATES)
    report(samples, fit(samples))
