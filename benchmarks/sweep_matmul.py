"""Products of seeded random shapes and layouts: auto mode's time, and each route's accuracy.

It checks the planner's thresholds: auto mode must nowhere be slower than eager.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import random
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

import torch_tileops as tileops
from torch_tileops.gemm import ROUTES

from . import contenders, timing
from .case import SHORT_NAMES, Case

MAX_SIDE, MAX_ELEMENTS, MAX_MULTIPLIES = 2**16, 2**27, 2**36
HOT_MULTIPLIES, PAUSE = 2**32, 0.1
"""Larger products reach the power limit, unless they pause for so many seconds between turns."""


class Product(NamedTuple):
    op: str
    batch: int
    m: int
    n: int
    k: int
    layouts: str
    """Of A and of B: "r" for row-major, "c" for column-major."""
    dtype: torch.dtype

    @property
    def multiplies(self) -> int:
        return self.batch * self.m * self.n * self.k

    def inputs(self, device: str) -> tuple[Tensor, ...]:
        draw = functools.partial(torch.randn, dtype=self.dtype, device=device)
        batch = (self.batch,) if self.op == "bmm" else ()
        shapes = (self.m, self.k), (self.k, self.n)
        operands = [
            draw(*batch, rows, columns) if layout == "r" else draw(*batch, columns, rows).mT
            for (rows, columns), layout in zip(shapes, self.layouts, strict=True)
        ]
        return (draw(self.n), *operands) if self.op == "addmm" else tuple(operands)

    def case(self) -> Case:
        op, batch, m, n, k, layouts, dtype = self
        name = f"{op} b{batch} m{m} n{n} k{k} {layouts} {SHORT_NAMES[dtype]}"
        return Case("matmul", name, self.inputs, getattr(tileops, op), getattr(torch, op))


def draw_products(seed: int, count: int) -> list[Product]:
    draw = random.Random(seed)
    products: list[Product] = []
    while len(products) < count:
        # Half of the products are aligned throughout. In the others, each side may be anything.
        multiples = draw.choice(((8, 64), (1, 1, 2, 8, 64)))
        sides = [(round(MAX_SIDE ** draw.random()), draw.choice(multiples)) for _ in "mnk"]
        m, n, k = (-(-side // multiple) * multiple for side, multiple in sides)
        op = draw.choice(("mm", "mm", "addmm", "bmm"))
        batch = round(64 ** draw.random()) if op == "bmm" else 1
        layouts = draw.choice("rc") + draw.choice("rc")
        product = Product(op, batch, m, n, k, layouts, draw.choice((torch.float16, torch.bfloat16)))
        elements = batch * max(m * n, m * k, n * k)
        if elements <= MAX_ELEMENTS and product.multiplies <= MAX_MULTIPLIES:
            products.append(product)
    return products


def inaccurate_routes(case: Case, inputs: tuple[Tensor, ...]) -> list[str]:
    """Those whose error against float64 is above twice eager's plus one rounding."""
    exact = case.eager(*(x.double() for x in inputs))
    rounding = torch.finfo(inputs[0].dtype).eps * exact.abs()
    eager_error, failed = (case.eager(*inputs) - exact).abs(), []
    for route in ROUTES:
        with tileops.mode("force", route=route):
            if tileops.explain(case.ours.__name__, *inputs).route is None:
                continue
            error = (case.ours(*inputs) - exact).abs()
        measures = torch.Tensor.norm, torch.Tensor.max
        if not all(size(error) <= 2 * size(eager_error) + size(rounding) for size in measures):
            failed.append(route)
    return failed


def _compile(product: Product, route: str | None) -> None:
    with tileops.mode("force", route=route) if route else contextlib.nullcontext():
        explanation = tileops.explain(product.op, *product.inputs("meta"), arch="sm_90")
    if explanation.route:
        explanation.ptx()


def times(product: Product) -> tuple[float, float]:
    """Ours and eager's."""
    case, sets = product.case(), timing.input_sets(product.inputs)
    contenders.check(case.ours(*sets[0]), case.eager(*sets[0]))
    replays = {"ours": timing.capture(case.ours, sets), "eager": timing.capture(case.eager, sets)}
    ours, eager = timing.race(replays, PAUSE * (product.multiplies > HOT_MULTIPLIES)).values()
    return ours, eager


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep_matmul", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--times-only", action="store_true", help="spares most of the compiling")
    parser.add_argument("--force", action="store_true", help="time what auto mode declines too")
    options = parser.parse_args()
    with tileops.mode("force" if options.force else "auto"):
        sweep(options)


def sweep(options: argparse.Namespace) -> None:
    products = draw_products(options.seed, options.shapes)
    routes = (None,) if options.times_only else (None, *ROUTES)
    with multiprocessing.get_context("fork").Pool() as pool:  # Before CUDA starts.
        pool.starmap(_compile, itertools.product(products, routes))
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need an NVIDIA GPU.")

    ratios, slower, inaccurate = [], 0, 0
    for product in products:
        case, inputs = product.case(), product.inputs("cuda")
        report = "declined"  # Such a call runs eager's own kernel, so there is nothing to compare.
        if route := tileops.explain(product.op, *inputs).route:
            ours, eager = times(product)
            is_slower = ours > 1.03 * eager + 0.3
            ratios.append(ours / eager)
            slower += is_slower
            report = f"{route:<8}{ours:>9.1f}{eager:>9.1f}{' SLOWER' * is_slower}"
        failed = [] if options.times_only else inaccurate_routes(case, inputs)
        inaccurate += bool(failed)
        print(f"{case.name:<44}{report}", *(f"INACCURATE {name}" for name in failed), flush=True)
        if torch.cuda.memory_reserved() > 2**34:
            torch.cuda.empty_cache()
    print(f"{len(ratios)} of {len(products)} served; {slower} above eager by more than 3% + 0.3 us")
    print(f"they take {statistics.geometric_mean(ratios or [1]):.3f} of eager's time, in the mean")
    if not options.times_only:
        print(f"{inaccurate} with a route that is less accurate than eager")


if __name__ == "__main__":
    main()
