"""Attention whose RoPE is one of ours. Its form is found by trying it on a few numbers."""

import ast
import dis
import functools
import inspect
import itertools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import functions as ops
from ...fuse import fuse
from ...layers.rope import mismatch
from ...runtime.operands import widened
from . import grouped_keys
from .binding import Forward, Replacement, Unfit, as_shipped, is_watched
from .code import calls_in, exchanged, innermost, names_in, source_of, tree_of

NAMES = re.compile(r"apply_\w*(rotary|rope)\w*")
HALVES, NEIGHBOURS, GATHERED = "halves", "neighbours", "neighbours, stored as halves"
EACH_COLUMN, EACH_PAIR, FIRST_HALF = "column", "pair", "pair, in the first half"


class Form(NamedTuple):
    pairs: str
    """Which two columns of a head turn together."""
    angles: str
    """For what the tables have a value."""
    is_partial: bool = False
    """Whether the tables may be narrower than a head."""
    keeps_dtype: bool = False
    """Otherwise wider tables widen the results, and with them the cache and the attention."""

    def rotary_width(self, table: Tensor) -> int:
        return table.shape[-1] * (2 if self.angles == EACH_PAIR else 1)

    def by_column(self, table: Tensor) -> Tensor:
        if self.angles == EACH_COLUMN:
            return table
        table = table[..., : self.rotary_width(table) // 2]
        return torch.stack((table, table), -1 if self.pairs == NEIGHBOURS else -2).flatten(-2)

    def ordered(self, x: Tensor) -> Tensor:
        return torch.cat((x[..., ::2], x[..., 1::2]), -1) if self.pairs == GATHERED else x


def attention(original: Forward) -> Replacement | None:
    names = tuple(sorted(name for name in names_in(original) if NAMES.fullmatch(name)))
    if not names or not all(name in vars(source_of(original)) for name in names):
        return None
    source = source_of(original)
    bypassed = [each for name in names for each in _with_helpers(source, name)]
    return _attention(original, names, as_shipped((source, name) for name in bypassed))


@functools.cache
def _attention(original: Forward, names: tuple[str, ...], bypassed: Any) -> Replacement:
    source = source_of(original)
    forms = {name: _form_of(source, name) for name in names}
    for name, call in calls_in(tree_of(original)):
        if name in names and not _keeps_defaults(call, getattr(source, name)):
            raise Unfit(f"it gives {name} further arguments")
    ropes = {name: _in_place_of(source, name, form) for name, form in forms.items()}
    with_ours = exchanged(original, ropes | grouped_keys.globals_for(original))

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Here the `kernels` package keeps a RoPE that the user has chosen for this one module.
        chosen = self.__dict__.get("_kernel_funcs", {}).values()
        is_plain = not any("forward" in function.__dict__ for function in chosen)
        for name in names:
            if isinstance(function := getattr(source, name), nn.Module):
                is_plain = is_plain and not is_watched(function)
        return (with_ours if is_plain else original)(self, *args, **kwargs)

    op = "fuse" if all(form.pairs == NEIGHBOURS for form in forms.values()) else "rope"
    bypasses = tuple((source, name) for _, name, _ in bypassed)
    return Replacement("rope", forward, lambda _: op, bypasses=bypasses)


def _with_helpers(source: Any, name: str) -> list[str]:
    mentioned = sorted(names_in(getattr(source, name)))
    return [name, *[each for each in mentioned if inspect.isfunction(vars(source).get(each))]]


def _keeps_defaults(call: ast.Call, function: Any) -> bool:
    parameters = inspect.signature(innermost(function)).parameters
    defaults = {(name, repr(each.default)) for name, each in parameters.items()}
    return (
        len(call.args) <= 4 and {(k.arg, ast.unparse(k.value)) for k in call.keywords} <= defaults
    )


def _in_place_of(source: Any, name: str, form: Form) -> Forward:
    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
        if not more and cos.ndim == 3 and (q.dtype == k.dtype or not form.keeps_dtype):
            tables = form.by_column(cos), form.by_column(sin)
            is_whole = form.rotary_width(cos) == q.shape[-1]
            if (form.is_partial or is_whole) and not mismatch(q, k, *tables):
                return _rotated(form, q, k, *tables)
        return getattr(source, name)(q, k, cos, sin, *more, **named)

    return rope


def _rotated(form: Form, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    rotate = _interleaved if form.pairs == NEIGHBOURS else ops.rope
    q, k = form.ordered(q), form.ordered(k)
    if q.dtype == k.dtype and (form.keeps_dtype or q.dtype == cos.dtype):
        return rotate(q, k, cos, sin)
    common = torch.promote_types(q.dtype, k.dtype)
    results = rotate(q.to(common), k.to(common), cos, sin)
    dtypes = [torch.promote_types(x.dtype, cos.dtype) for x in (q, k)]
    return tuple(y.to(dtype) for y, dtype in zip(results, dtypes, strict=True))


def _interleaved(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """`rope` for pairs of neighbours: a copy that swaps them, and one elementwise kernel."""
    width, cos = cos.shape[-1], cos.unsqueeze(1)
    signed_sin = torch.stack((-sin[..., ::2], sin[..., 1::2]), -1).flatten(-2).unsqueeze(1)

    def rotate(x: Tensor) -> Tensor:
        if width < x.shape[-1]:
            part, rest = x.split([width, x.shape[-1] - width], -1)
            return torch.cat((rotate(part), rest), -1)
        return interleaved_rope(x, x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2), cos, signed_sin)

    return rotate(q), rotate(k)


@fuse
def interleaved_rope(x: Tensor, swapped: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    wide = widened(x.dtype)
    return (x.to(wide) * cos + swapped.to(wide) * signed_sin).to(x.dtype)


def _form_of(source: Any, name: str) -> Form:
    function = innermost(getattr(source, name))
    helpers = [innermost(getattr(source, each)) for each in _with_helpers(source, name)]
    # With a branch, one trial would not speak for every call.
    if not any("JUMP" in step.opname for each in helpers for step in dis.get_instructions(each)):
        ways = (HALVES, NEIGHBOURS, GATHERED), (EACH_COLUMN, FIRST_HALF, EACH_PAIR), (False, True)
        for pairs, angles, keeps_dtype in itertools.product(*ways):
            form = Form(pairs, angles, False, keeps_dtype)
            if _agrees(function, form, 8):
                return form._replace(is_partial=pairs != GATHERED and _agrees(function, form, 4))
    raise Unfit(f"{name} is not a half or interleaved RoPE of q and k, with their heads first")


def _agrees(function: Forward, form: Form, rotary_width: int) -> bool:
    """On heads of 8 columns, in whole numbers so small that 16 bits hold every result exactly."""
    generator = torch.Generator().manual_seed(0)

    def numbers(*shape: int) -> Tensor:
        return torch.randint(-9, 10, shape, generator=generator, device="cpu").bfloat16()

    q, k = numbers(2, 4, 5, 8), numbers(2, 3, 5, 8)
    cos, sin = numbers(2, 2, 5, rotary_width // (2 if form.angles == EACH_PAIR else 1))
    axis, split = (-1, (-1, 2)) if form.pairs == NEIGHBOURS else (-2, (2, -1))

    def expected(x: Tensor) -> Tensor:
        part = form.ordered(x)[..., :rotary_width]
        a, b = part.unflatten(-1, split).unbind(axis)
        turned = torch.stack((-b, a), axis).flatten(-2)
        y = part * form.by_column(cos)[:, None] + turned * form.by_column(sin)[:, None]
        return torch.cat((y, x[..., rotary_width:]), -1)

    with torch.autocast("cpu", enabled=False):
        for dtype in (q.dtype, torch.float32):
            try:
                results = function(q, k, cos.to(dtype), sin.to(dtype))
                wanted = [expected(x).to(x.dtype if form.keeps_dtype else dtype) for x in (q, k)]
                pairs = zip(results, wanted, strict=True)
                if not all(x.dtype == y.dtype and x.equal(y) for x, y in pairs):
                    return False
            except Exception:  # It takes other arguments.
                return False
    return True
