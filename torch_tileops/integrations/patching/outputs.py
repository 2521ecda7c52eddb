"""What a model returns when its loss was fused.

A compiled graph cannot return a `DeferredTensor`. So there the output holds the logits' `Recipe`
in their place, and exchanges it as soon as code outside the graph looks there.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.compiler import is_dynamo_compiling

from .logits import Recipe
from .pending import Pending, computed


def finished(output: Any, with_recipe: Mapping[type, type]) -> Any:
    """With a tensor in the place of all `Pending` logits."""
    if is_dynamo_compiling() and type(output) in with_recipe:
        fields = dict(output.items())
        if _can_wait(fields.get("logits")):
            fields["logits"] = _recipe_of(fields["logits"])
            return with_recipe[type(output)]({name: for_reader(x) for name, x in fields.items()})
    return with_tensors(output, for_reader)


def with_tensors(output: Any, reader: Callable[[Any], Any]) -> Any:
    """`reader` exchanges the `Pending` logits: the output itself, or its items."""
    if isinstance(output, dict):
        for name, value in dict(output.items()).items():
            if isinstance(value, Pending):
                output[name] = reader(value)
    elif isinstance(output, tuple) and any(isinstance(value, Pending) for value in output):
        values, kind = [reader(value) for value in output], type(output)
        return tuple(values) if kind is tuple else kind(*values)
    return reader(output)


def _can_wait(value: Any) -> bool:
    return isinstance(value, Pending) and value.head is not None and value.is_pending()


def _recipe_of(logits: Any, copies_weights: bool = False) -> Recipe:
    return Recipe(logits.rows, logits.head, logits.steps, copies_weights)


def for_reader(value: Any, copies_weights: bool = False) -> Any:
    if _can_wait(value) and not is_dynamo_compiling():
        return _recipe_of(value, copies_weights).deferred()
    return computed(value)


def subclasses_of(candidates: Iterable[Any]) -> dict[type, type]:
    """For each class of Transformers' outputs among these, one that can hold a `Recipe`."""
    kinds = [x for x in candidates if isinstance(x, type) and issubclass(x, OrderedDict)]
    return {kind: _subclass_of(kind) for kind in kinds if hasattr(kind, "logits")}


@functools.cache
def _subclass_of(kind: type) -> type:
    subclass = type(kind.__name__, (_WithRecipe, kind), {"__module__": __name__, "plain": kind})
    return dataclasses.dataclass(subclass)


class _WithRecipe:
    _logits: Any = None
    """Dynamo 2.11 would pass over the property if the graph assigned to its own name."""

    @property
    def logits(self: Any) -> Any:
        self._exchange()
        logits = self._logits
        return logits.formula(*logits.operands) if isinstance(logits, Recipe) else logits

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name != "logits":
            super().__setattr__(name, value)
        elif value is None:
            self._logits = None
        else:
            self[name] = value

    def __setitem__(self: Any, key: str, value: Any) -> None:
        OrderedDict.__setitem__(self, key, value)
        object.__setattr__(self, "_logits" if key == "logits" else key, value)

    def __getitem__(self: Any, key: Any) -> Any:
        return self.logits if key == "logits" else self.plain.__getitem__(self, key)

    def items(self: Any) -> Any:
        return self._exchange().items()

    def values(self: Any) -> Any:
        return self._exchange().values()

    def get(self: Any, *args: Any) -> Any:
        return self._exchange().get(*args)

    def __reduce__(self: Any) -> Any:
        return self.plain, (dict(self.items()),)

    def _exchange(self: Any) -> Any:
        if not is_dynamo_compiling() and isinstance(recipe := self._logits, Recipe):
            self["logits"] = recipe.deferred()
        return super(_WithRecipe, self)  # noqa: UP008 (Dynamo needs them from Python 3.12 on.)
