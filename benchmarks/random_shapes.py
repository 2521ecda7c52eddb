"""Reductions and products of seeded random shapes. `auto` must nowhere be slower than eager."""

import dataclasses
import functools
import random
from typing import NamedTuple

import torch
from torch import Tensor

import torch_tileops as tileops

from .case import SHORT_NAMES, Case
from .cases.reductions import reduction

SEED, REDUCTIONS, PRODUCTS = 0, 300, 200
OPS = ("sum", "mean", "amax", "aminmax", "max", "argmax", "var_mean", "vector_norm", "logsumexp")
MAX_LENGTH, MAX_REDUCED = 2**24, 2**28
MAX_SIDE, MAX_ELEMENTS, MAX_MULTIPLIES = 2**16, 2**27, 2**36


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
        functions = getattr(tileops, op), getattr(torch, op)
        return Case("random products", name, self.inputs, *functions, flops=2 * self.multiplies)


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


def draw_reductions(seed: int, count: int) -> list[Case]:
    draw, powers = random.Random(seed), MAX_LENGTH.bit_length() - 1
    found: list[Case] = []
    while len(found) < count:
        rows, columns = (2 ** draw.randint(0, powers) + draw.choice((-1, 0, 0, 1)) for _ in "mn")
        dim, op, dtype = draw.randint(0, 1), draw.choice(OPS), draw.choice(list(SHORT_NAMES))
        if 0 < rows * columns <= MAX_REDUCED and max(rows, columns) <= MAX_LENGTH:
            case = reduction(op, (rows, columns), dim, dtype)
            found.append(dataclasses.replace(case, group="random reductions"))
    return found


def cases() -> list[Case]:
    return [x.case() for x in draw_products(SEED, PRODUCTS)] + draw_reductions(SEED, REDUCTIONS)
