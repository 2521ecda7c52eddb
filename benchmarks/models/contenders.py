"""The ways to run a model. Each changes a model in place, and returns the context to run it in."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch_tileops as tileops

Context = Callable[[], contextlib.AbstractContextManager[Any]]


def _eager(model: Any) -> Context:
    return contextlib.nullcontext


def _liger(model: Any) -> Context:
    """Liger also rebinds names in the model's source module, which the others must not see."""
    from liger_kernel import transformers as liger

    model = model.get_base_model() if hasattr(model, "peft_config") else model
    source = sys.modules[type(model).__module__]
    before = dict(vars(source))
    with mock.patch.object(type(model), "forward", type(model).forward):
        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
    changes = {name: value for name, value in vars(source).items() if value is not before.get(name)}
    vars(source).update(before)
    return functools.partial(mock.patch.multiple, source, **changes)


def _patch(model: Any) -> Context:
    tileops.patch(model)
    return contextlib.nullcontext


def _enable(model: Any) -> Context:
    return tileops.enable


def _patch_and_enable(model: Any) -> Context:
    tileops.patch(model)
    return tileops.enable


def _compile(model: Any, backend: Any = "inductor") -> Context:
    model.compile(backend=backend)
    return contextlib.nullcontext


def _patch_and_compile(model: Any) -> Context:
    tileops.patch(model)
    return _compile(model)


def _backend(model: Any) -> Context:
    return _compile(model, tileops.backend)


CONTENDERS: dict[str, Callable[[Any], Context]] = {
    "eager": _eager,
    "liger": _liger,
    "patch": _patch,
    "enable": _enable,
    "patch+enable": _patch_and_enable,
    "compile": _compile,
    "backend": _backend,
    "patch+compile": _patch_and_compile,
}
COMPILED = "compile", "patch+compile", "backend"
ALONE = "enable", "patch+enable", *COMPILED
"""These leave traces in a process, so each gets its own. The others share one, and take turns."""
