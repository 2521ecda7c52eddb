"""Shapes and strides: broadcasting, and the layout that eager gives a result."""

import operator
from collections.abc import Sequence
from typing import Any

from .dims import Sizes

Layout = tuple[Sizes, Sizes]
"""A shape and its strides."""
CHANNELS_LAST = (1, 3, 2, 0)
"""The order of an image's dimensions, innermost first."""


def broadcast_shape(shapes: Sequence[Sizes]) -> Sizes | None:
    """None if the shapes do not broadcast."""
    result = shapes[0]
    for shape in shapes:
        if len(shape) > len(result):
            shape, result = result, shape
        if shape != result[len(result) - len(shape) :]:
            sizes = list(result)
            for i, size in enumerate(shape, len(result) - len(shape)):
                if sizes[i] == 1:
                    sizes[i] = size
                elif size != 1 and size != sizes[i]:
                    return None
            result = tuple(sizes)
    return result


def expanded_strides(own: Sizes, strides: Sizes, shape: Sizes) -> Sizes:
    """The strides of a tensor of shape `own`, once it is expanded to `shape`."""
    if own == shape:
        return strides
    missing = len(shape) - len(own)
    if own == shape[missing:]:
        return (0,) * missing + strides
    kept = [s if n == size else 0 for n, s, size in zip(own, strides, shape[missing:], strict=True)]
    return (0,) * missing + tuple(kept)


def result_layout(operands: Sequence[Layout]) -> Layout | None:
    """Eager's: dense, with dimensions ordered as in the first operand that has an opinion."""
    shape = broadcast_shape([own for own, _ in operands])
    if shape is None:
        return None
    if all(map(is_row_major, operands)) or 0 in shape:
        return shape, contiguous_strides(shape)
    if all(own == shape for own, _ in operands):
        # These shortcuts of eager's decide the strides of dimensions of size 1.
        for usual in [tuple(range(len(shape)))[::-1]] + [CHANNELS_LAST] * (len(shape) == 4):
            if all(_is_dense(layout, usual) for layout in operands):
                return shape, dense_strides(shape, usual)
        first = operands[0]
        if len(set(operands)) == 1:
            if _is_dense(first, sorted(range(len(shape)), key=first[1].__getitem__)):
                return first
    opinions = [expanded_strides(own, strides, shape) for own, strides in operands]
    order = list(reversed(range(len(shape))))  # Innermost first.
    for i in range(1, len(order)):
        for j in reversed(range(i)):
            verdict = _belongs_outside(order[j], order[i], shape, opinions)
            if verdict:
                order[j], order[i], i = order[i], order[j], j
            elif verdict is not None:
                break
    return shape, dense_strides(shape, order)


def is_row_major(layout: Layout) -> bool:
    """Whether a result is contiguous if all its operands are such."""
    shape, strides = layout
    is_ordered = all(map(operator.gt, strides, strides[1:])) and 1 not in shape
    return is_ordered or strides == contiguous_strides(shape)


def _is_dense(layout: Layout, order: Sequence[int]) -> bool:
    shape, strides = layout
    wanted = dense_strides(shape, order)
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, wanted, strict=True))


def _belongs_outside(dim: int, other: int, shape: Sizes, opinions: Sequence[Sizes]) -> bool | None:
    for strides in opinions:
        if strides[dim] and strides[other]:
            if strides[dim] != strides[other]:
                return strides[dim] > strides[other]
            if shape[dim] > shape[other]:
                return True
    return None


def contiguous_strides(shape: Sequence[int]) -> Sizes:
    return dense_strides(shape, range(len(shape))[::-1])


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Sizes:
    """`order` lists the dimensions, innermost first."""
    strides: list[Any] = [0] * len(shape)
    stride = 1
    for dim in order:
        strides[dim] = stride
        stride *= shape[dim] or 1
    return tuple(strides)
