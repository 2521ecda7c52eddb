"""What a model returns when its logits were skipped.

Its fields and keys leave the logits out, so that code which walks over all of them, as DDP, FSDP
and Accelerate do, finds nothing unusual. Only asking for the logits is an error.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, CausalLMOutputWithPast


class SkippedLogitsError(RuntimeError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` can ask."""


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise SkippedLogitsError(
        "The logits were skipped to save memory, as they are in training mode with labels. To get "
        "them, use tileops.patch(model, keep_logits=True), call model.eval(), or pass no labels."
    )


class SkippedLogits:
    """Holds the logits' place in a tuple."""

    __getattr__ = __getitem__ = __iter__ = __len__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __lt__ = __gt__ = _refuse
    __torch_function__: Any = classmethod(_refuse)

    def __repr__(self) -> str:
        return "<logits skipped; see keep_logits of tileops.patch>"


_PLACEHOLDER = SkippedLogits()


class _WithoutLogits:
    def __getitem__(self: Any, key: Any) -> Any:
        item = _PLACEHOLDER if key == "logits" else super().__getitem__(key)  # type: ignore[misc]
        return _refuse() if item is _PLACEHOLDER else item

    def to_tuple(self: Any) -> tuple[Any, ...]:
        loss, *rest = self.values()
        return loss, _PLACEHOLDER, *rest


@dataclass
class OutputWithPast(_WithoutLogits, CausalLMOutputWithPast):
    logits: ClassVar[Any] = property(_refuse)  # type: ignore[misc]


@dataclass
class OutputWithCrossAttentions(_WithoutLogits, CausalLMOutputWithCrossAttentions):
    logits: ClassVar[Any] = property(_refuse)  # type: ignore[misc]


WITHOUT_LOGITS: dict[type, type] = {
    CausalLMOutputWithPast: OutputWithPast,
    CausalLMOutputWithCrossAttentions: OutputWithCrossAttentions,
}
