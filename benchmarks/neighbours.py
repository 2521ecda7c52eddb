"""Two cases near each listed one, drawn at random, so that nothing is tuned to a shape."""

import dataclasses
import random

from .case import Case, Recipe

SEED = 507088438
"""Committed before any neighbour was drawn. Another seed would let us choose our own test."""
MAX_ALIGNMENT = 64
MAX_ODD_STEP = 7


def neighbours_of(case: Case) -> list[Case]:
    """Each case has a generator of its own, so a new case leaves the others' neighbours alone."""
    recipe, draw = case.recipe, random.Random(f"{SEED} {case.name}")
    if recipe is None:
        return []
    # An odd count of rows misaligns nothing, except in a product.
    odd = draw.randrange(len(recipe.shape)) if case.flops else len(recipe.shape) - 1
    dtypes = [dtype for dtype in recipe.dtypes if dtype != recipe.dtype]
    kinds = [
        (_scaled(recipe, draw), recipe.dtype),
        (_with_odd_size(recipe, odd, draw), recipe.dtype),
    ]
    kinds += [(recipe.shape, draw.choice(dtypes))] if dtypes else []
    return [
        dataclasses.replace(recipe.make(*kind), group=case.group, neighbour_of=case)
        for kind in draw.sample(kinds, 2)
    ]


def _scaled(recipe: Recipe, draw: random.Random) -> tuple[int, ...]:
    def scale(size: int) -> int:
        alignment = min(size & -size, MAX_ALIGNMENT)
        return alignment * max(1, round(size * 2 ** draw.uniform(-1, 1) / alignment))

    while (shape := tuple(map(scale, recipe.shape))) == recipe.shape:
        pass
    return shape


def _with_odd_size(recipe: Recipe, index: int, draw: random.Random) -> tuple[int, ...]:
    shape, size = list(recipe.shape), recipe.shape[index]
    near = range(max(1, size - MAX_ODD_STEP), size + MAX_ODD_STEP + 1)
    shape[index] = draw.choice([other for other in near if other % 2 and other != size])
    return tuple(shape)
