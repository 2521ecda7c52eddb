"""Finds out which dimensions of a traced function's tensors are the same axis."""

import math
from collections.abc import Iterable, Sequence

from .fusion import Dims
from .refusal import refuse

Dim = tuple[int, ...]


class Axes:
    """An axis is a number. Once it turns out to be another one, or several, it stands for those."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._stands_for: dict[int, Dim] = {}

    def new(self, size: int) -> Dim:
        if size == 1:
            return ()
        self.sizes.append(size)
        return (len(self.sizes) - 1,)

    def resolved(self, axes: Iterable[int]) -> Dim:
        found: list[int] = []
        for axis in axes:
            found += self.resolved(self._stands_for[axis]) if axis in self._stands_for else [axis]
        return tuple(found)

    def flat(self, dims: Iterable[Dim]) -> Dim:
        return self.resolved(axis for dim in dims for axis in dim)

    def size(self, dim: Dim) -> int:
        return math.prod([self.sizes[axis] for axis in dim])

    def broadcast(self, operands: Sequence[Dims]) -> Dims:
        result: list[Dim] = [()] * max(map(len, operands), default=0)
        for dims in operands:
            for i, dim in enumerate(dims, len(result) - len(dims)):
                if dim and result[i]:
                    self.unify(result[i], dim)
                result[i] = result[i] or dim
        return tuple(result)

    def unify(self, a: Dim, b: Dim) -> None:
        if self.size(a) != self.size(b):
            raise RuntimeError("the shapes do not broadcast")
        while (a := self.resolved(a)) != (b := self.resolved(b)):
            size = min(self.sizes[a[0]], self.sizes[b[0]])
            (first,), a = self.take(a, size)
            (other,), b = self.take(b, size)
            (first,) = self.resolved([first])
            if first != other:
                self._stands_for[other] = (first,)

    def regroup(self, dims: Dims, shape: Sequence[int]) -> Dims:
        """The same axes, as the dimensions of a view."""
        rest, result = self.flat(dims), []
        for size in shape:
            dim, rest = self.take(rest, size)
            result.append(dim)
        return tuple(result)

    def take(self, axes: Dim, size: int) -> tuple[Dim, Dim]:
        """Leading axes of this size in all, and the others. One is split in two if need be."""
        taken: list[int] = []
        axes = self.resolved(axes)
        while size != 1:
            own = self.sizes[axes[0]]
            if own > size > 0 and own % size == 0:
                self._stands_for[axes[0]] = self.new(size) + self.new(own // size)
                axes, own = self.resolved(axes), size
            elif own != size and (not own or size % own):
                refuse("a view that mixes dimensions")
            taken.append(axes[0])
            axes, size = axes[1:], size // own if own else 1
        return tuple(taken), axes
