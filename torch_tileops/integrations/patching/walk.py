"""Goes through a model, and decides for each module whether to replace its `forward`."""

import inspect
import sys
import warnings
from collections.abc import Collection
from typing import Any

from torch import nn

from . import binding, layers, mlps, own_loss, traced
from .binding import KEEP_LOGITS, Replacement, Unfit
from .handles import PROCESSORS
from .report import Report

TRANSFORMERS_MAJOR = "5"
"""The replacements do what this release's classes do."""


def patch(model: nn.Module, keep_logits: bool, kinds: Collection[str]) -> Report:
    _check(model)
    if not isinstance(keep_logits, bool):
        raise TypeError(f"keep_logits must be a bool, but got {type(keep_logits).__name__}")
    report, adapters = Report(), _parts_of_adapters(model)
    tried: dict[Any, Any] = {}
    absorbed: set[nn.Module] = set()
    for name, module in model.named_modules():
        try:
            replacement = None if module in absorbed else _replacement_for(module, tried)
            if replacement is None or replacement.kind not in kinds:
                binding.remove(module)
                continue
            if module in adapters:
                raise Unfit("it is part of an adapter, and too thin to gain")
            report.replaced[name] = _replace(module, replacement, keep_logits)
            report.kinds[name] = replacement.kind
            if replacement.absorbs:
                absorbed.add(getattr(module, replacement.absorbs))
        except Unfit as reason:
            binding.remove(module)
            vars(module).pop(KEEP_LOGITS, None)
            report.left[name] = str(reason)
    for name, module in model.named_modules():
        binding.remove_sampling(module)
        if "sample" in kinds and (note := _replace_sampling(module)):
            report.sampling[name] = note
    if not report.replaced and "sample" not in report.sampling.values():
        message = f"tileops.patch replaced nothing in this {type(model).__name__}.\n{report}"
        warnings.warn(message, stacklevel=3)
    return report


def unpatch(model: nn.Module) -> None:
    _check(model)
    for module in model.modules():
        binding.remove(module)
        binding.remove_sampling(module)


def _check(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


def _replace(module: nn.Module, replacement: Replacement, keep_logits: bool) -> str:
    if replacement.kind == "loss":
        vars(module)[KEEP_LOGITS] = keep_logits
    op = replacement.op(module)
    binding.install(module, replacement)
    return op


def _replace_sampling(module: nn.Module) -> str | None:
    """The op, or why `generate` is left alone. None for a module without it."""
    if not hasattr(type(module), PROCESSORS) or _transformers_major() != TRANSFORMERS_MAJOR:
        return None
    from . import sampling

    try:
        binding.install_sampling(module, sampling.method_for(module))
    except Unfit as reason:
        return str(reason)
    return "sample"


def _transformers_major() -> str | None:
    """None unless a model of Transformers has been loaded."""
    if "transformers.modeling_utils" not in sys.modules:
        return None
    return str(sys.modules["transformers"].__version__).partition(".")[0]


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


def _replacement_for(module: nn.Module, tried: dict[Any, Any]) -> Replacement | None:
    """None for a module of no interest, such as a container or an embedding."""
    cls = type(module)
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    found = layers.REPLACEMENTS.get(owner)
    package = owner.__module__.partition(".")[0]
    is_custom = inspect.isfunction(vars(owner)["forward"]) and package != "torch"
    if is_custom and (major := _transformers_major()):
        if major == TRANSFORMERS_MAJOR:
            from . import library

            found = library.replacement_for(module)
        elif hasattr(cls, "loss_function"):
            version = sys.modules["transformers"].__version__
            raise Unfit(f"transformers is {version}, and patch knows {TRANSFORMERS_MAJOR}.x")
    if is_custom and not found and package != "transformers":
        found = own_loss.replacement_for(module)
    if is_custom and not found:
        found = traced.replacement_for(module, tried)
    if (is_custom or owner is nn.Sequential) and (not found or found.kind == "mlp"):
        found = mlps.replacement_for(module, found, tried)
    if not found and traced.is_named_norm(module) and next(module.children(), None) is None:
        raise Unfit(f"{cls.__name__} is not a norm over the last dimensions")
    return found
