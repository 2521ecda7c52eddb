"""PyTorch's private names. Nothing else in the package uses one."""

import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch._library import simple_registry
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing as is_fx_tracing
from torch.nn._reduction import legacy_get_string as legacy_reduction
from torch.nn.modules import module as module_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "FakeTensor",
    "FunctionalTensor",
    "dispatch_modes",
    "is_fx_tracing",
    "legacy_reduction",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

_C: Any = torch._C
_AUTOCAST_KEYS = _C.DispatchKeySet(_C.DispatchKey.AutocastCUDA).add(_C.DispatchKey.AutocastCPU)

below_autograd: Callable[[], AbstractContextManager[None]] = _C._AutoDispatchBelowAutograd
without_subclasses: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
"""Whether the backward pass that is running has `retain_graph`."""
is_jit_tracing: Callable[[], bool] = _C._is_tracing
"""`torch.jit.is_tracing`, in a third of the time."""
parse_schema = _C.parse_schema
is_view: Callable[[Tensor], bool] = Tensor._is_view
wrapper_subclass: Any = Tensor._make_wrapper_subclass
no_torch_function: Any = _C._disabled_torch_function_impl
to_copy = torch.ops.aten._to_copy.default

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MEMBERS = ("_parameters", "_buffers", "_modules")
"""The dictionaries in which a module keeps the attributes that are not in its own."""
REPLICATE = "_replicate_for_data_parallel"
FSDP_MARK = "_is_fsdp_managed_module"
PLUMBING = tuple(
    f"torch.{name}"
    for name in (
        *"_tensor _jit_internal _VF _ops nn._reduction utils._contextlib".split(),
        *("_dynamo.mutation_guard", "_dynamo.utils"),  # Once used, Dynamo notes every new module.
    )
)
"""Python modules through which calls pass on their way to an op."""
NAMESPACES = ("torch._C._nn", "torch._C._linalg", "torch._C._special")
"""Native modules that hold ops and nothing else."""
QUERIES = ("_get_tracing_state", "_is_tracing", "_set_grad_enabled")
"""Harmless native functions that PyTorch's own Python code calls."""


def without_autocast() -> AbstractContextManager[None]:
    return _C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS)


def scaled_mm(*args: Any) -> Tensor:
    result: Tensor = torch.ops.aten._scaled_mm(*args)
    return result


def prefers_cudnn_attention(*args: Any) -> bool:
    """Whether `scaled_dot_product_attention` would choose that kernel."""
    return torch._fused_sdp_choice(*args) == int(_C._SDPBackend.CUDNN_ATTENTION)


def autocast_covers(name: str) -> bool:
    """Which ops CUDA autocast has a rule for depends on the release."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA"))


def is_batched(x: Tensor) -> bool:
    """Whether `vmap`, or `is_grads_batched`, has put several gradients into this one."""
    functorch = _C._functorch
    return functorch.is_legacy_batchedtensor(x) or functorch.is_functorch_wrapped_tensor(x)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, which turns forward mode off."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def version_of(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def schema_of(overload: Any) -> Any:
    return overload._schema


def namespace_of(function: Any) -> str | None:
    """That of an op of `torch.ops`, and None for any other function."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return str(function._qualified_op_name).partition("::")[0]
    return function.namespace if isinstance(function, torch._ops.OpOverload) else None


def has_kernel(overload_name: str, key: str) -> bool:
    return bool(_C._dispatch_has_computed_kernel_for_dispatch_key(overload_name, key))


def registrations_of(overload_name: str) -> str:
    """A line for each of an op's kernels, with the place where it was registered."""
    return str(_C._dispatch_dump(overload_name))


def register_fake(name: str, function: Callable[..., Any], library: torch.library.Library) -> None:
    """`torch.library.register_fake`, without its slow search for the caller's source."""
    simple_registry.singleton.find(name).fake_impl.register(function, __name__, lib=library)


def is_being_compiled() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def keep_calls_apart(overload: Any) -> None:
    """AOTAutograd merges equal calls of a random op unless it is on a list, whatever its tags."""
    listed = importlib.import_module("torch._functorch.compile_utils").rand_ops
    if overload.overloadpacket not in listed:
        listed.append(overload.overloadpacket)


def hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Where `torch.compile` leaves a frame to eager, it traces the Python that an op calls next.

    That would be our planners and the compiler. `torch.compiler.disable` would import Dynamo.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping Dynamo would import it, which takes seconds.


def inductor(module: str) -> Any:
    """One of Inductor's modules, which are slow to import."""
    return importlib.import_module(f"torch._inductor.{module}")


def inductor_compiler(mode: str | None, options: dict[str, Any] | None) -> Any:
    """Its cached code is also told apart by the saved tensors that it may overwrite.

    Inductor's own keys leave them out. Without a cached trace to raise an error, a retained graph
    would get code that destroys what its next backward reads.
    """
    module, settings = inductor("compile_fx"), torch.compiler.config

    def inner(*args: Any, **kwargs: Any) -> Any:
        donated = inductor("utils").get_donated_idxs() if kwargs.get("is_backward") else None
        tag = f"{settings.cache_key_tag} donated {donated}" if donated else settings.cache_key_tag
        with settings.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            return module.compile_fx_inner(*args, **kwargs)

    patches = torch._TorchCompileInductorWrapper(mode, options, None).config
    return functools.partial(module.compile_fx, inner_compile=inner, config_patches=patches)


def without_cached_traces() -> AbstractContextManager[None]:
    """AOTAutograd traces every graph. Inductor still finds the code for it in its own cache."""
    config: Any = importlib.import_module("torch._functorch.config")
    patch: AbstractContextManager[None] = config.patch(
        enable_autograd_cache=False, enable_remote_autograd_cache=False
    )
    return patch


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_hooks._global_forward_hooks
        or module_hooks._global_forward_pre_hooks
        or module_hooks._global_backward_hooks
        or module_hooks._global_backward_pre_hooks
    )
