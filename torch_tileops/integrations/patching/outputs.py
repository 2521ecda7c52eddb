"""What a model returns when its loss was fused.

A compiled graph cannot return a `Deferred` tensor. So there the output holds the logits' `Recipe`
in their place, and exchanges it as soon as code outside the graph looks there.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from torch.compiler import is_dynamo_compiling
from transformers.utils import ModelOutput

from .logits import Recipe
from .pending import Pending


def finished(output: Any, with_recipe: Mapping[type, type]) -> Any:
    """With a tensor in the place of all `Pending` logits."""
    if type(output) is tuple:
        return tuple([_for_reader(value) for value in output])
    if not isinstance(output, ModelOutput):
        return _for_reader(output)
    fields, kind = dict(output.items()), type(output)
    if is_dynamo_compiling() and kind in with_recipe and _can_wait(fields.get("logits")):
        fields["logits"], kind = _recipe_of(fields["logits"]), with_recipe[kind]
        return kind({name: _for_reader(value) for name, value in fields.items()})
    for name, value in fields.items():
        if isinstance(value, Pending):
            output[name] = _for_reader(value)
    return output


def _can_wait(value: Any) -> bool:
    return isinstance(value, Pending) and value.head is not None and value.is_pending()


def _recipe_of(logits: Any) -> Recipe:
    return Recipe(logits.rows, logits.head, logits.steps)


def _for_reader(value: Any) -> Any:
    if _can_wait(value) and not is_dynamo_compiling():
        return _recipe_of(value).deferred()
    return value.tensor() if isinstance(value, Pending) else value


def subclasses_of(candidates: Iterable[Any]) -> dict[type, type]:
    """For each class of outputs among these, one that can hold a `Recipe`."""
    kinds = [x for x in candidates if isinstance(x, type) and issubclass(x, ModelOutput)]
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
        return self.logits if key == "logits" else ModelOutput.__getitem__(self, key)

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
        return super()
