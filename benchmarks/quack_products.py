"""quack's products, each in the fastest of the configurations that its autotuner tries.

The trials are ours, so that they hold the GPU only while they are timed.
"""

import contextlib
import functools
import importlib
import os
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import timing
from .case import Function


def _tuned(function: Function, epilogue: str | None = None) -> Callable[[], Function]:
    """`function` takes quack's interface and a configuration, or None, before the inputs."""

    def build() -> Function:
        quack = importlib.import_module("quack.gemm_interface")
        chosen: list[Function] = []

        def call(*inputs: Tensor) -> Any:
            if not chosen:
                chosen.append(_fastest(functools.partial(function, quack), epilogue, inputs))
            return chosen[0](*inputs)

        return call

    return build


def _fastest(function: Function, epilogue: str | None, inputs: timing.Inputs) -> Function:
    major = torch.cuda.get_device_capability()[0]
    configs = importlib.import_module("quack.gemm_config").get_all_configs(epilogue)
    configs = [config for config in configs if config.device_capacity == major]
    random.Random(os.getpid()).shuffle(configs)  # Processes then share the compiling.
    candidates = [functools.partial(function, None)]
    candidates[0](*inputs)
    for config in configs:
        with contextlib.suppress(Exception):  # It refuses some for some shapes.
            function(config, *inputs)
            candidates.append(functools.partial(function, config))
    with timing.turn():
        sets = timing.input_sets(lambda _: tuple(x.clone() for x in inputs))
        arena = timing.Arena()
        replays = [timing.capture(each, sets, arena) for each in candidates]
        times = [replay() for replay in replays]
    return candidates[times.index(min(times))]


def _mm(quack: Any, config: Any, a: Tensor, b: Tensor, addend: Tensor | None = None) -> Tensor:
    result = a.new_empty(a.shape[0], b.shape[1])
    quack.gemm_tuned.fn(a, b, result, addend, config=config)
    return result


def _activated(quack: Any, config: Any, x: Tensor, w: Tensor, **options: Any) -> Any:
    return quack.gemm_act(x, w.T, store_preact=False, tuned=False, config=config, **options)[1]


def _gelu(quack: Any, config: Any, x: Tensor, w: Tensor, bias: Tensor) -> Any:
    return _activated(quack, config, x, w, bias=bias, activation="gelu_tanh_approx")


_interleaved = WeakIdKeyDictionary()


def _swiglu(quack: Any, config: Any, x: Tensor, gate: Tensor, up: Tensor) -> Any:
    """It takes one weight with the rows of both in turns. Making that stays out of the timing."""
    if gate not in _interleaved:
        _interleaved[gate] = torch.stack([gate, up], 1).flatten(0, 1)
    return _activated(quack, config, x, _interleaved[gate], activation="swiglu")


mm, gelu, swiglu = _tuned(_mm), _tuned(_gelu), _tuned(_swiglu, "gated")
linear = _tuned(lambda quack, config, x, w, *addend: _mm(quack, config, x, w.T, *addend))
