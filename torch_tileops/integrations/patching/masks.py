"""Decoders that leave a plainly causal mask to `is_causal` without looking at a tensor's values.

Transformers does the same, but finds out from the positions that no sequences are packed. That
waits for the GPU. Under `torch.compile` it builds the mask, which makes attention three times
slower and larger. Here the decoder's code and its arguments tell.
"""

import ast
import functools
from typing import Any

from transformers import masking_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from .binding import Forward, Replacement, Unfit, is_as_shipped
from .code import calls_in, exchanged, names_in, source_of, tree_of, values_of

FULL = "create_causal_mask"
MAKERS = FULL, "create_sliding_window_causal_mask"
CACHES = ("past_key_values", "cache")
INPUTS = ("attention_mask", "position_ids", *CACHES)
"""Without padding, packed sequences and earlier tokens, a mask is plainly causal."""
USUAL_ARGUMENTS = frozenset({"config", "inputs_embeds", *INPUTS})
SDPA_MASK = masking_utils.sdpa_mask if is_as_shipped(masking_utils.sdpa_mask) else None


@functools.cache
def decoder(original: Forward) -> Replacement | None:
    names = [name for name in MAKERS if name in names_in(original)]
    if not names:
        return None
    _check_arguments(tree_of(original))
    unmasked = exchanged(original, {name: _in_place_of(name) for name in names})

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 or any(kwargs.get(name) is not None for name in INPUTS):
            return original(self, *args, **kwargs)
        return unmasked(self, *args, **kwargs)

    def op_of(module: Any) -> str:
        if not _is_causal_sdpa(getattr(module, "config", None)):
            raise Unfit("its attention is not causal, or not sdpa")
        return "is_causal"

    bypasses = tuple((owner, n) for n in names for owner in (source_of(original), masking_utils))
    return Replacement("mask", forward, op_of, True, bypasses)


def _in_place_of(name: str) -> Forward:
    def mask(*args: Any, **kwargs: Any) -> Any:
        if not args and _is_plain(kwargs):
            window = getattr(kwargs["config"], "sliding_window", None) or 0
            if name == FULL or kwargs["inputs_embeds"].shape[1] < window:
                return None
        return getattr(masking_utils, name)(*args, **kwargs)

    return mask


def _is_plain(arguments: dict[str, Any]) -> bool:
    caches = [arguments[name] for name in CACHES if arguments.get(name) is not None]
    return (
        all(name in USUAL_ARGUMENTS for name in arguments)
        and arguments.get("attention_mask") is None
        and _is_causal_sdpa(arguments["config"])
        and not any(cache.is_compileable or cache.get_seq_length() for cache in caches)
    )


def _is_causal_sdpa(config: Any) -> bool:
    return (
        getattr(config, "_attn_implementation", None) == "sdpa"
        and ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is SDPA_MASK
        and getattr(config, "is_causal", True)
    )


def _check_arguments(tree: ast.AST) -> None:
    """That a call without padding and positions asks for a plain mask."""
    groups: list[dict[Any, ast.AST]] = [
        {each.arg: each.value for each in call.keywords} for _, call in calls_in(tree)
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            keys = [getattr(key, "value", None) for key in node.keys]
            groups.append(dict(zip(keys, node.values, strict=True)))
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            groups.append({getattr(node.slice, "value", None): node})
    if not any({"config", "inputs_embeds"} <= group.keys() <= USUAL_ARGUMENTS for group in groups):
        raise Unfit("it asks for a mask that is more than causal")
    if any("ones" in ast.unparse(value) for value in values_of(tree, "attention_mask")):
        raise Unfit("it makes up an attention_mask")
    if not all(_counts(group["position_ids"], tree) for group in groups if "position_ids" in group):
        raise Unfit("it makes up positions that may stand for packed sequences")


def _counts(node: ast.AST, tree: ast.AST, followed: tuple[str, ...] = ()) -> bool:
    """Whether this is None, or numbers that rise by one."""
    match node:
        case ast.Constant(None):
            return True
        case ast.Name("position_ids" as name, ast.Load()):
            values = [] if name in followed else values_of(tree, name)
            return all(_counts(value, tree, (*followed, name)) for value in values)
        case ast.Call(ast.Attribute(ast.Name("torch"), "arange"), args, keywords):
            return len(args) < 3 and all(each.arg != "step" for each in keywords)
        case ast.Call(ast.Attribute(value, "unsqueeze" | "expand" | "view")):
            return _counts(value, tree, followed)
        case ast.BinOp(left, ast.Add(), ast.Name(offset)):
            lengths = [ast.unparse(value) for value in values_of(tree, offset)]
            is_number = all(each == "0" or ".get_seq_length(" in each for each in lengths)
            return bool(lengths) and is_number and _counts(left, tree, followed)
    return False
