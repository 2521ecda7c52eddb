"""Makes `generate` draw its tokens with `sample`. Its loop stays that of Transformers.

The loop asks a list of processors for scores, and passes those to `softmax` and `multinomial`. Ours
puts off the filters at the end of that list, and gives them to `sample` as its settings.
"""

import inspect
import math
import sys
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F
from transformers import GenerationMixin, LogitsProcessorList

from ... import functions as ops
from ...runtime import compat
from .binding import Forward, Unfit, is_as_shipped
from .handles import PROCESSORS, Handle

FILTERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
"""In the order in which `sample` applies them."""


def method_for(model: Any) -> Forward:
    """What stands in for its `PROCESSORS` method."""
    for name in ("generate", "_sample"):
        if getattr(type(model), name, None) is not getattr(GenerationMixin, name):
            raise Unfit("it has a generate of its own")
    if not is_as_shipped(GenerationMixin._sample):
        raise Unfit("other code has replaced the loop of generate")
    return _processors


def _processors(self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    model = self.module() if type(self) is Handle else self
    processors = getattr(type(model), PROCESSORS)(model, generation_config, *args, **kwargs)
    returns_scores = generation_config.output_scores and generation_config.return_dict_in_generate
    is_usual = type(processors) is LogitsProcessorList and is_as_shipped(torch.multinomial)
    if generation_config.do_sample and not returns_scores and is_usual and is_as_shipped(F.softmax):
        return _Processors(processors)
    return processors


class _Processors(LogitsProcessorList):
    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        # Beam search, assisted decoding and a user's own loop need the scores themselves.
        if sys._getframe(1).f_code is not inspect.unwrap(GenerationMixin._sample).__code__:
            return super().__call__(input_ids, scores, **kwargs)
        others, filters = LogitsProcessorList(self), LogitsProcessorList()
        for kind in reversed(FILTERS):
            if others and type(others[-1]) is kind and _is_usual(others[-1]):
                filters.insert(0, others.pop())
        return _Unfiltered(input_ids, others(input_ids, scores, **kwargs), filters)


def _is_usual(each: Any) -> bool:
    return (
        is_as_shipped(type(each).__call__)
        and getattr(each, "filter_value", -math.inf) == -math.inf
        and getattr(each, "min_tokens_to_keep", 1) == 1
    )


class _Unfiltered:
    """`filters(input_ids, scores)`, or its softmax. Any other use than a draw computes it."""

    def __init__(self, input_ids: Any, scores: Any, filters: Any, is_softmax: bool = False) -> None:
        self.input_ids, self.scores, self.filters = input_ids, scores, filters
        self.is_softmax = is_softmax

    def tensor(self) -> Tensor:
        scores = self.filters(self.input_ids, self.scores)
        return scores.softmax(-1) if self.is_softmax else scores

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self, kwargs = args[0], kwargs or {}
        if isinstance(self, cls) and len(args) == 1 and type(self.scores) is Tensor:
            if self.is_softmax and func is torch.multinomial and kwargs == {"num_samples": 1}:
                settings = {FILTERS[type(f)]: getattr(f, FILTERS[type(f)]) for f in self.filters}
                return ops.sample(self.scores, **settings).unsqueeze(-1)
            if not self.is_softmax and func is F.softmax and kwargs["dim"] == -1:
                return cls(self.input_ids, self.scores, self.filters, is_softmax=True)
        args, kwargs = compat.tree_map_only(cls, cls.tensor, (args, kwargs))
        return func(*args, **kwargs)
