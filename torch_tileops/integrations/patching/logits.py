"""Logits that a fused loss did not need. They are computed if something reads them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import compat

CHANGED = (
    "The logits can no longer be computed, because the head's weights or its input have changed "
    "since the forward pass. Read them before the optimizer's step, or use "
    "tileops.patch(model, keep_logits=True)."
)


Step = tuple[str, Any]
"""A method of tensors that follows the head, with its one argument or None."""


def finished(logits: Tensor, steps: Sequence[Step]) -> Tensor:
    for name, operand in steps:
        logits = getattr(logits, name)() if operand is None else getattr(logits, name)(operand)
    return logits


def product_dtype(head: nn.Linear) -> torch.dtype:
    device, dtype = head.weight.device.type, head.weight.dtype
    is_cast = torch.is_autocast_enabled(device) and dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else dtype


class Recipe:
    """What the logits are made of, and enough of its values to notice a change."""

    def __init__(
        self, hidden: Tensor, head: nn.Linear, steps: Sequence[Step], copies_weights: bool
    ) -> None:
        weight, bias = head.weight, head.bias
        self.operands = (hidden, weight) if bias is None else (hidden, weight, bias)
        self.steps, self.dtype = steps, product_dtype(head)
        self.values = [x.detach() for x in self.operands]
        # FSDP may free the parameters as the forward pass ends.
        self.has_copies = copies_weights or getattr(head, compat.FSDP_MARK, False)
        if self.has_copies:
            self.values[1:] = [x.clone() for x in self.values[1:]]
        # Fused optimizers and writes to `.data` leave the version counters as they are.
        self.samples = [_sample(x).clone() for x in self.values[1:]]
        self.versions = None if torch.compiler.is_compiling() else self._versions()

    def formula(self, hidden: Tensor, *parameters: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            cast = [x.to(self.dtype) for x in parameters]
            return finished(nn.functional.linear(hidden.to(self.dtype), *cast), self.steps)

    def compute(self) -> Tensor:
        now = self.values if self.has_copies else [x.detach() for x in self.operands]
        if self.versions not in (None, self._versions()) or not all(
            _still_has(x, sample) for x, sample in zip(now[1:], self.samples, strict=True)
        ):
            raise RuntimeError(CHANGED)
        return self.formula(*now)

    def deferred(self) -> Tensor:
        return _Link.apply(self, *self.operands)

    def _versions(self) -> list[int]:
        return [compat.version_of(x) for x in self.values]


def _sample(parameter: Tensor) -> Tensor:
    """One number of each class."""
    return parameter[:, 0] if parameter.dim() == 2 else parameter


def _still_has(parameter: Tensor, sample: Tensor) -> bool:
    if not parameter.untyped_storage().nbytes() or not parameter.numel():
        return False
    now = _sample(parameter)
    is_alike = (now.shape, now.dtype, now.device) == (sample.shape, sample.dtype, sample.device)
    return is_alike and bool(torch.isclose(now, sample, 0, 0, equal_nan=True).all())


class _Link(torch.autograd.Function):
    """Puts the logits into the autograd graph, where DDP and FSDP look for them."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *operands: Tensor) -> Tensor:
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        hidden, weight = operands[:2]
        shape = (*hidden.shape[:-1], len(weight))
        dtypes = [recipe.dtype, *[operand for name, operand in recipe.steps if name == "to"]]
        return DeferredTensor(recipe.compute, shape, dtypes[-1], hidden.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        if grad is None:
            return None, *[None for _ in needed]
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            aliases = [x.view_as(x) for x in ctx.saved_tensors]  # Their hooks must not run twice.
            logits = ctx.recipe.formula(*aliases)
        wanted = [x for x, is_needed in zip(aliases, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(logits, wanted, grad, create_graph=create_graph))
        return None, *[next(found) if is_needed else None for is_needed in needed]


def _on_value(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.value, name)(*args, **kwargs)


class DeferredTensor(Tensor):
    """A tensor whose data is computed on first use. Clones and casts of it wait too."""

    _compute: Callable[[], Tensor]
    _value: Tensor | None = None

    @staticmethod
    def __new__(cls: Any, compute: Any, shape: Any, dtype: Any, device: Any) -> Any:
        self = compat.wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._compute = compute
        return self

    def __init__(self, *args: Any) -> None:
        """`__new__` has taken the arguments."""

    @property
    def value(self) -> Tensor:
        if self._value is None:
            with torch.no_grad():
                self._value = self._compute()
        return self._value

    __torch_function__: Any = compat.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        is_copy = func in (torch.ops.aten.clone.default, compat.to_copy)
        if is_copy and first._value is None and kwargs.keys() <= {"dtype"}:
            compute, dtype = first._compute, kwargs.get("dtype") or first.dtype
            return DeferredTensor(lambda: compute().to(dtype), first.shape, dtype, first.device)
        args, kwargs = compat.tree_map_only(DeferredTensor, lambda x: x.value, (args, kwargs))
        return func(*args, **kwargs)

    # These reach the data without the dispatcher.
    tolist, data_ptr = _on_value("tolist"), _on_value("data_ptr")
    untyped_storage, __dlpack__ = _on_value("untyped_storage"), _on_value("__dlpack__")

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def _plain(self) -> Tensor:
        return self.value.detach().requires_grad_(self.requires_grad)
