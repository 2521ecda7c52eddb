"""Goes through a model, and decides for each module whether to replace its `forward`."""

import sys
import warnings
from typing import Any

from torch import nn

from . import binding, layers
from .binding import KEEP_LOGITS, Replacement, Unfit
from .report import Report

TRANSFORMERS_MAJOR = "5"
"""The replacements do what this release's classes do."""


def patch(model: nn.Module, keep_logits: bool) -> Report:
    _check(model)
    if not isinstance(keep_logits, bool):
        raise TypeError(f"keep_logits must be a bool, but got {type(keep_logits).__name__}")
    report, adapters = Report(), _parts_of_adapters(model)
    for name, module in model.named_modules():
        try:
            if replacement := _replacement_for(module):
                if module in adapters:
                    raise Unfit("it is part of an adapter, and too thin to gain")
                report.replaced[name] = _replace(module, replacement, keep_logits)
        except Unfit as reason:
            binding.remove(module)
            vars(module).pop(KEEP_LOGITS, None)
            report.left[name] = str(reason)
    if not report.replaced:
        message = f"tileops.patch replaced nothing in this {type(model).__name__}.\n{report}"
        warnings.warn(message, stacklevel=3)
    return report


def unpatch(model: nn.Module) -> None:
    _check(model)
    for module in model.modules():
        binding.remove(module)


def _check(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


def _replace(module: nn.Module, replacement: Replacement, keep_logits: bool) -> str:
    if hasattr(type(module), "loss_function"):
        vars(module)[KEEP_LOGITS] = keep_logits
    op = replacement.op(module)
    binding.install(module, replacement)
    return op


def _parts_of_adapters(model: nn.Module) -> set[nn.Module]:
    """The thin layers that PEFT puts beside a `base_layer`."""
    return {
        part
        for module in model.modules()
        if isinstance(getattr(module, "base_layer", None), nn.Module)
        for name, child in module.named_children()
        if name != "base_layer"
        for part in child.modules()
    }


def _replacement_for(module: nn.Module) -> Replacement | None:
    """None for a module of no interest, such as a container or an embedding."""
    classes = type(module).__mro__
    for depth, cls in enumerate(classes):
        if replacement := _known(cls):
            # Gemma's norms do their work in `_norm`.
            if any(vars(sub).keys() & {"forward", "_norm"} for sub in classes[:depth]):
                raise Unfit(f"{classes[0].__name__} overrides how {cls.__name__} computes")
            return replacement
    name = classes[0].__name__
    if "Norm" in name or "lm_head" in dict(module.named_children()):
        raise Unfit(f"{name} is not a class that patch knows")
    return None


def _known(cls: type) -> Replacement | None:
    if not cls.__module__.startswith("transformers.models."):
        return layers.REPLACEMENTS.get(cls)
    version = sys.modules["transformers"].__version__
    if version.partition(".")[0] != TRANSFORMERS_MAJOR:
        raise Unfit(f"transformers is {version}, and patch knows {TRANSFORMERS_MAJOR}.x")
    from . import families

    return families.replacement_for(cls)
