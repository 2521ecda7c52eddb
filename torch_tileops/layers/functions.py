"""`tileops.NAME` for each layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..runtime.dispatch import run_declined
from . import ops as ops
from .experts import gates
from .experts import ops as experts

__all__ = ["linear_cross_entropy", "moe", "rope"]

DType = torch.dtype | None

_ops = torch.ops.tileops


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    softcap: float | None = None,
    out_dtype: DType = None,
) -> Tensor:
    """`cross_entropy` of `F.linear(input, linear_weight, linear_bias)`, in chunks of tokens.

    PyTorch's `options` say how to chunk. They are accepted, and have no effect.
    """
    loss = weight, reduction, ignore_index, label_smoothing, softcap, out_dtype
    return _ops.linear_cross_entropy.default(input, linear_weight, target, linear_bias, *loss)


def moe(
    input: Tensor,
    gate_up: Tensor,
    down: Tensor,
    index: Tensor,
    weights: Tensor,
    *,
    gate: Callable[[Tensor, Tensor], Tensor] | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    transposed: bool = False,
    interleaved: bool = False,
) -> Tensor:
    """For each token, the sum over its experts `index` of `weights * down(gate(*gate_up(input)))`.

    `input` is (tokens, hidden), `gate_up` (experts, 2 * inner, hidden), `down` (experts, hidden,
    inner), and `index` and `weights` (tokens, k). If `transposed`, the last two dimensions of both
    weights are the other way round. The gate's columns come first, or if `interleaved` are the even
    ones. `gate(g, u)` is an elementwise function, by default `silu(g) * u`.
    """
    args = [input, gate_up, down, index, weights, gate_up_bias, down_bias, transposed, interleaved]
    if gate is None:
        return _ops.moe.default(*args)
    if input.is_cuda and torch.is_autocast_enabled("cuda"):
        args = experts.under_autocast(*args)
    if torch.compiler.is_compiling():  # Inductor fuses the gate, between our products.
        return experts.formula(gate, *args, "")[0]
    if text := gates.text_of(gate, args[0].dtype):  # type: ignore[union-attr]
        return _ops.moe.default(*args, text)
    reason = (
        "the gate is not an elementwise function of its two arguments alone, in float32 at most"
    )
    result: Tensor = run_declined("moe", reason, lambda: experts.formula(gate, *args, "")[0])
    return result


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for `q` and `k` of shape (batch, heads, tokens, width).

    The tables are (batch or 1, tokens, rotary width) or (tokens, rotary width). Columns past the
    rotary width are copied. The results have the dtypes of `q` and `k`.
    """
    return _ops.rope.default(q, k, cos, sin)
