"""Logits inside a model's `forward`, for as long as they may still end in a fused loss.

They are no tensor, so that `torch.compile` can follow them. Only code that was shipped with PyTorch
or Transformers gets to see them, or code that `flow` has read.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ... import functions as ops
from ...layers.head_loss import waiting_for_targets
from ...runtime import compat
from .labels import Labels
from .logits import Step, finished, product_dtype


class Pending:
    """`finished(head(rows), steps)`, or without a head, the same of `rows`.

    A bias, scaling, capping, casts and choices of tokens are only noted, and cross-entropy consumes
    them. Any other use computes the tensor, which from then on stands for them.
    """

    def __init__(
        self,
        rows: Tensor,
        head: nn.Linear | None = None,
        labels: Labels | None = None,
        steps: tuple[Step, ...] = (),
        base: "tuple[Pending, Callable[[Tensor], Tensor]] | None" = None,
    ) -> None:
        """With a `base`, these are a view of other logits, and see what is written to those."""
        self.rows, self.head, self.labels, self.steps, self.base = rows, head, labels, steps, base
        self.computed: Tensor | None = None
        self.shape = rows.shape if head is None else rows.shape[:-1] + head.weight.shape[:1]
        casts = [operand for name, operand in steps if name == "to"]
        self.dtype = casts[-1] if casts else rows.dtype if head is None else product_dtype(head)
        self.device, self.ndim = rows.device, rows.ndim

    def is_pending(self) -> bool:
        return self.computed is None and (self.base is None or self.base[0].is_pending())

    def tensor(self) -> Tensor:
        if self.computed is None and self.base is not None:
            self.computed = self.base[1](self.base[0].tensor())
        elif self.computed is None:
            product = self.rows if self.head is None else self.head(self.rows)
            self.computed = finished(product, self.steps)
        return self.computed

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def float(self) -> Any:
        return self.to(torch.float32)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if self.is_pending() and len(given) == 1 and isinstance(given[0], torch.dtype):
            if given[0].is_floating_point:
                return self if given[0] == self.dtype else self._then("to", given[0])
        return self.tensor().to(*args, **kwargs)

    def __mul__(self, factor: Any) -> Any:
        return self._then("mul", factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self._then("div", divisor)

    def __add__(self, other: Any) -> Any:
        is_bias = type(other) is Tensor and other.shape[-1:] == self.shape[-1:] and other.ndim <= 2
        if is_bias and other.numel() == self.shape[-1] and not (self.steps or other.requires_grad):
            if self.is_pending() and self.head is not None and self.ndim > 1:
                dtype = torch.promote_types(self.dtype, other.dtype)
                steps = ("add", other.flatten().clone()), ("to", dtype)
                return Pending(self.rows, self.head, self.labels, steps)
        return self.tensor() + computed(other)

    def tanh(self) -> Any:
        return self._then("tanh", None)

    def _then(self, name: str, operand: Any) -> Any:
        is_known = name in ("to", "tanh") or isinstance(operand, int | float)
        if is_known and self.is_pending():
            return Pending(self.rows, self.head, self.labels, (*self.steps, (name, operand)))
        return finished(self.tensor(), [(name, computed(operand))])

    def contiguous(self) -> Any:
        return self._of_tokens(True, lambda x: x.contiguous(), lambda x: x)

    def reshape(self, *sizes: Any) -> Any:
        shape = sizes[0] if isinstance(sizes[0], tuple | list) else sizes
        if (
            len(shape) > 1
            and shape[-1] == -1
            and math.prod(shape[:-1]) == math.prod(self.shape[:-1])
        ):
            shape = (*shape[:-1], self.shape[-1])
        keeps_classes = len(shape) > 1 and shape[-1] == self.shape[-1]
        return self._of_tokens(
            keeps_classes, lambda x: x.reshape(shape), lambda x: x.reshape(*shape[:-1], x.shape[-1])
        )

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        def flattened(x: Tensor) -> Tensor:
            return x.flatten(start_dim, end_dim)

        return self._of_tokens(end_dim not in (-1, self.ndim - 1), flattened, flattened)

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if items[-1] is not ... and any(item is ... for item in items):
            keeps_classes = isinstance(items[-1], slice) and items[-1] == slice(None)
        else:
            ends = isinstance(items[-1], slice) and items[-1] == slice(None)
            keeps_classes = sum(map(_dimensions_taken, items)) - ends < self.ndim
        keeps_classes = keeps_classes and not any(item is None for item in items)
        return self._of_tokens(keeps_classes, lambda x: x[index], lambda x: x[index])

    def _of_tokens(self, keeps_classes: bool, of_logits: Any, of_rows: Any) -> Any:
        """What only moves or chooses tokens can be done to the head's input."""
        if not (keeps_classes and self.is_pending()):
            return of_logits(self.tensor())
        return Pending(of_rows(self.rows), self.head, self.labels, self.steps, (self, of_logits))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tensor()[index] = computed(value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        if func is F.cross_entropy and isinstance(args[0], Pending):
            loss = _cross_entropy(*args, **(kwargs or {}))
            if loss is not None:
                return loss
        args, kwargs = compat.tree_map(computed, (args, kwargs or {}))
        return func(*args, **kwargs)


def _on_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.tensor(), name)(*map(computed, args))


for _name in "radd sub rsub rtruediv neg pow matmul eq ne lt le gt ge len iter".split():
    setattr(Pending, f"__{_name}__", _on_tensor(f"__{_name}__"))


def computed(x: Any) -> Any:
    return x.tensor() if isinstance(x, Pending) else x


def _dimensions_taken(item: Any) -> int:
    is_mask = isinstance(item, Tensor) and item.dtype == torch.bool
    return item.ndim if is_mask else int(item is not ...)


def _scale_and_cap(steps: tuple[Step, ...]) -> tuple[float, float | None] | None:
    """If the steps come to `scale * x`, or to `cap * tanh(scale * x / cap)`."""
    factors = [1.0]
    for name, operand in steps:
        if name == "tanh":
            factors.append(1.0)
        elif name in ("mul", "div"):
            factors[-1] = factors[-1] * operand if name == "mul" else factors[-1] / operand
    if len(factors) > 2 or factors[-1] <= 0:
        return None
    return (factors[0], None) if len(factors) == 1 else (factors[0] * factors[1], factors[1])


def _cross_entropy(
    logits: Pending,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """None if the logits are needed after all."""
    form, rows, head = _scale_and_cap(logits.steps), logits.rows, logits.head
    is_usual = size_average is None and reduce is None and target.dtype == torch.int64
    if form is None or not (is_usual and logits.is_pending() and logits.ndim == 2):
        return None
    scale, cap = form
    options: dict[str, Any] = {
        "weight": weight,
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
        "softcap": cap,
        "out_dtype": torch.float32 if torch.is_autocast_enabled(rows.device.type) else logits.dtype,
    }

    def scaled(x: Any) -> Any:
        return x if x is None or math.isclose(scale, 1) else x * scale

    if head is None:
        return ops.cross_entropy(scaled(rows), target, **options)
    loss: Callable[..., Tensor] = ops.linear_cross_entropy
    if logits.labels is not None:
        logits.labels.have_loss = True
        if reduction != "none":
            rows, target = logits.labels.without_ignored(rows, target, ignore_index)
            loss = waiting_for_targets if logits.labels.is_compiled else loss
    bias: Any = head.bias
    if logits.steps and logits.steps[0][0] == "add":
        added = logits.steps[0][1].to(head.weight.dtype)
        bias = added if bias is None else bias + added
    return loss(scaled(rows), head.weight, target, linear_bias=scaled(bias), **options)
