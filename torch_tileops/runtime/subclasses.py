"""Meets tensor subclasses and dispatch modes, which know ATen's ops but not ours."""

from collections.abc import Callable
from typing import Any

import torch

from .compat import FakeTensor, FunctionalTensor, dispatch_modes, hidden_from_dynamo
from .geometry import tensors_in
from .op import Op

KEY = "PythonTLSSnapshot"
"""Every such tensor has this key. It comes before autograd, and holds in inference mode too."""
KNOWN_DISPATCH = tuple(
    kind.__torch_dispatch__ for kind in (torch.Tensor, FakeTensor, FunctionalTensor)
)

rules: dict[str, Callable[..., Any]] = {}
"""`rule(op, *args)`, by the name of a subclass. Any other subclass gets the op's reference."""


def intercept(op: Op, library: torch.library.Library) -> None:
    onward: Any = torch.library.get_kernel(f"tileops::{op.overload_name}", KEY)

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        complete = op.complete(args, kwargs)
        for kind in [type(x) for x in tensors_in(complete)]:
            if kind.__torch_dispatch__ not in KNOWN_DISPATCH:
                return rules.get(kind.__name__, Op.eager)(op, *complete)
        if op.flops:
            _tell_flop_counters(op)
        return onward.call_boxed(keys, *args, **kwargs)

    library.impl(op.overload_name, hidden_from_dynamo(kernel), KEY, with_keyset=True)


def _tell_flop_counters(op: Op) -> None:
    """`register_flop_formula` would import Triton with our package."""
    for mode in dispatch_modes():
        formulas = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if formulas is not None and op.flops:
            formulas.setdefault(op.overload.overloadpacket, _as_formula(op, op.flops))


def _as_formula(op: Op, flops: Callable[..., int]) -> Callable[..., int]:
    return lambda *args, out_val, **kwargs: flops(*op.complete(args, kwargs))
