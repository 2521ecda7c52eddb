"""Who runs a case, and the check that each one's result must pass before it is timed."""

import multiprocessing
import warnings
from collections.abc import Collection, Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_tileops as tileops
from torch_tileops import fusing
from torch_tileops.integrations import switch
from torch_tileops.integrations.overrides import OVERRIDES
from torch_tileops.runtime.explanation import explain_call

from .case import Case, Function

OURS = "tileops"
LIBRARIES = ("quack", "liger")
PEERS = ("eager", "inductor", "inductor-tuned", "cublaslt", *LIBRARIES)
TOLERANCE = 0.05
"""Of the norm of eager's result. It catches a wrong contender; the tests judge accuracy."""


def build(name: str, case: Case) -> Function | None:
    """None if the peer has no such op. Raises ImportError if it is not installed."""
    if name in (OURS, "eager"):
        return case.ours if name == OURS else case.eager
    if name in case.peers:
        return case.peers[name]()
    if name.startswith("inductor") and case.is_compilable:
        options: dict[str, Any] = {}
        if name == "inductor-tuned":
            options["coordinate_descent_tuning"] = True
            options["triton.cooperative_reductions"] = case.few_rows
        return torch.compile(case.eager, dynamic=False, options=options)
    return None


def reason(error: Exception) -> str:
    """Why a peer was skipped, on one line."""
    if isinstance(error, ModuleNotFoundError):
        return "not installed"
    return f"{type(error).__name__}: {error}".splitlines()[0][:120]


def with_backward(function: Function, case: Case, inputs: Sequence[torch.Tensor]) -> Function:
    """If an input requires a gradient, a call runs forward and backward."""
    if not any(x.requires_grad for x in inputs):
        return function
    generator = torch.Generator(inputs[0].device).manual_seed(0)
    with torch.no_grad():
        results = tree_leaves(case.eager(*inputs))
    grads = [torch.empty_like(y, memory_format=case.layout) for y in results]
    grads = [grad.normal_(generator=generator) for grad in grads]

    def forward_and_backward(*args: torch.Tensor) -> Any:
        args = tuple(x.detach().requires_grad_(x.requires_grad) for x in args)
        wanted = [x for x in args if x.requires_grad]
        return torch.autograd.grad(tree_leaves(function(*args)), wanted, grads)

    return forward_and_backward


def check(result: Any, expected: Any) -> None:
    for got, wanted in zip(tree_leaves(result), tree_leaves(expected), strict=True):
        got, wanted = got.float(), wanted.float()
        if torch.equal(got.isnan(), wanted.isnan()):
            got, wanted = got.nan_to_num(0, 0, 0), wanted.nan_to_num(0, 0, 0)
        if not (got - wanted).norm() <= TOLERANCE * wanted.norm() + 1e-4:
            raise AssertionError("its result is not eager's")


def check_capturable(function: Function, inputs: Sequence[torch.Tensor]) -> None:
    """Raises if the function waits for the GPU. In a capture, that would leave CUDA unusable."""
    with warnings.catch_warnings(action="ignore"):  # It calls itself a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        function(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")


_cases: list[Case] = []


def compile_ahead(cases: Collection[Case]) -> None:
    """Fill the kernel cache for an H100 on every core. Call it before CUDA starts."""
    _cases[:] = cases
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(_compile, range(len(cases)), chunksize=1)


def _compile(index: int) -> None:
    case = _cases[index]
    inputs = case.inputs("meta")
    try:
        everywhere = mock.patch.object(fusing, "has_kernels", lambda device: True)
        with tileops.mode("force"), everywhere, _Compiling():
            results = [y for y in tree_leaves(case.ours(*inputs)) if y.requires_grad]
            torch.autograd.backward(results, [torch.empty_like(y) for y in results])
    except Exception as error:  # The other cases are still worth timing.
        print(f"{case.name} did not compile: {error!r}", flush=True)


class _Compiling(TorchDispatchMode):
    """Compiles the kernels of each op that meta tensors pass through."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def call() -> Any:
            return func(*args, **(kwargs or {}))

        if func.namespace == "tileops" or func.name().removeprefix("aten::") in switch.chosen():
            explanation = explain_call(func.name(), call, "sm_90", OVERRIDES)
            if explanation.route:
                explanation.ptx()
        return call()
