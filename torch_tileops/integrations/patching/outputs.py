"""What a compiled model returns when its loss was fused.

A compiled graph cannot return a `Deferred` tensor. So the output holds the logits' `Recipe` in
their place, and exchanges it as soon as code outside the graph looks there.
"""

from dataclasses import dataclass
from typing import Any

from torch.compiler import is_dynamo_compiling
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, CausalLMOutputWithPast
from transformers.utils import ModelOutput

from .logits import Recipe


class _WithRecipe:
    @property
    def logits(self: Any) -> Any:
        self._exchange()
        logits = self.__dict__.get("logits")
        return logits.formula(*logits.operands) if isinstance(logits, Recipe) else logits

    @logits.setter
    def logits(self, value: Any) -> None:
        self.__dict__["logits"] = value

    def __getitem__(self: Any, key: Any) -> Any:
        return self.logits if key == "logits" else ModelOutput.__getitem__(self, key)

    def items(self: Any) -> Any:
        return self._exchange().items()

    def values(self: Any) -> Any:
        return self._exchange().values()

    def get(self: Any, *args: Any) -> Any:
        return self._exchange().get(*args)

    def _exchange(self: Any) -> Any:
        if not is_dynamo_compiling() and isinstance(recipe := self.__dict__.get("logits"), Recipe):
            self["logits"] = recipe.deferred()
        return super()


@dataclass
class OutputWithPast(_WithRecipe, CausalLMOutputWithPast):
    pass


@dataclass
class OutputWithCrossAttentions(_WithRecipe, CausalLMOutputWithCrossAttentions):
    pass


WITH_RECIPE: dict[type, type] = {
    CausalLMOutputWithPast: OutputWithPast,
    CausalLMOutputWithCrossAttentions: OutputWithCrossAttentions,
}
