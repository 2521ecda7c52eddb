"""Builds every model type of Transformers at a tiny size, and compares it patched and not."""

import argparse
import collections
import copy
import inspect
import multiprocessing
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import transformers
from integrations.patching.models import fusing_every_mlp, ops_of
from transformers.models.auto import modeling_auto as auto

import torch_tileops as tileops
from support.fused import evaluating
from torch_tileops.integrations.patching.traced import is_named_norm

TASKS = {
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "image-text": auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "image": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
VOCABULARY, MOST_PARAMETERS = 264, 40e6
SIZES = {
    r"(text_|decoder_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_(size|dim)|word_embed_proj_dim"
    r"|lru_width|out_hidden_size": 64,
    r".*(intermediate|ffn_hidden)_size.*|.*ffn_dim|d_ff|dff|d_inner|n_inner|dim_ff": 128,
    r"(num_|n_)?(decoder_|encoder_|key_value_|attention_|kv_)?(attention_)?heads?": 4,
    r"head_dim|v_head_dim|d_kv|d_head|kv_channels|q_lora_rank|kv_lora_rank|qk_head_dim": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|mamba_n_groups|n_groups|first_k_dense_replace": 1,
    r"mamba_n(um)?_heads|linear_num_(key|value)_heads": 8,
    r"mamba_d_head|mamba_head_dim|linear_(key|value)_head_dim|mamba_d_state|(ssm_)?state_size": 16,
    r"mamba_d_ssm": 128,
    r"n_shared_experts|zero_expert_num": 1,
    r"(mamba_)?chunk_size": 8,
    r"pad_token_id": 0,
    r"(bos|eos|decoder_start)_token_id": 1,
}
LAYERS = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(decoder|encoder)_layers|depth"

NEEDED = (
    "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts "
    "pad_token_id decoder_start_token_id"
).split()
"""Some default configurations leave these out."""


class Outcome(NamedTuple):
    is_built: bool
    has_fused_loss: bool = False
    has_every_norm: bool = False
    note: str = ""
    is_wrong: bool = False


def arguments_of(config):
    accepted = inspect.signature(type(config).__init__).parameters
    return {name: value for name, value in vars(config).items() if name in accepted}


def shrunk(config, layers, resizes):
    """The arguments for a smaller one."""
    changes = {}
    for name, value in arguments_of(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = type(value)(**arguments_of(value) | shrunk(value, layers, resizes))
        elif name == "use_cache":
            changes[name] = False
        elif isinstance(value, float) and "drop" in name:
            changes[name] = 0.0
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", 0):
            changes[name] = value[:layers]
        elif type(value) is int and re.fullmatch(LAYERS, name):
            changes[name] = min(value, layers)
        elif (type(value) is int or (value is None and name in NEEDED)) and (
            resizes or "vocab" in name or "token_id" in name
        ):
            sizes = [size for names, size in SIZES.items() if re.fullmatch(names, name)]
            changes[name] = sizes[-1] if sizes else value
    return changes


def build(task, model_type, layers, resizes):
    name = TASKS[task][model_type]
    cls = getattr(transformers, name if isinstance(name, str) else name[0])
    config = cls.config_class(**shrunk(cls.config_class(), layers, resizes))
    with torch.device("meta"):
        if cls(config).num_parameters() > MOST_PARAMETERS:
            raise MemoryError("it is too large")
    model = cls(config).float().train()
    for module in model.modules():  # Three kinds of position share the frequencies of a head.
        if hasattr(module, "inv_freq") and re.search("VL|4v|Omni|Ocr", type(module).__name__):
            sections = [len(part) for part in module.inv_freq.tensor_split(3)]
            module.mrope_section = sections
            getattr(config.get_text_config(), "rope_parameters", {})["mrope_section"] = sections
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    if task == "image":
        side = getattr(getattr(config, "vision_config", config), "image_size", 64)
        pixels = torch.randn(2, 3, *([side] * 2 if isinstance(side, int) else side))
        return model, {"pixel_values": pixels, "labels": torch.tensor([0, 1])}
    tokens = torch.randint(3, 200, (2, 80))
    return model, {"input_ids": tokens, "labels": tokens.where(torch.arange(80) > 30, -100)}


def outcome_of(model, inputs):
    """The loss, the logits and every gradient, with a term that reads the logits."""
    torch.manual_seed(1)
    output = model(**copy.deepcopy(inputs))
    (output.loss + output.logits.clamp(-9, 9).sin().mean()).backward()
    found = {"loss": output.loss, "logits": output.logits.clamp(-1e4, 1e4)}
    return found | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def differences(actual, expected):
    if actual.keys() != expected.keys():
        return sorted(actual.keys() ^ expected.keys())
    # A gradient that is zero in exact arithmetic is noise on the scale of the others.
    noise = 1e-5 * max(x.norm() for name, x in expected.items() if name != "logits")
    return [
        name
        for name, x in expected.items()
        if actual[name].dtype != x.dtype or not (actual[name] - x).norm() <= 1e-3 * x.norm() + noise
    ]


def check(task, model_type):
    torch.manual_seed(0)
    reason = ""
    with warnings.catch_warnings(action="ignore"):
        for layers, resizes in ((2, True), (6, True), (2, False)):
            try:
                model, inputs = build(task, model_type, layers, resizes)
                patched = copy.deepcopy(model)
                expected = outcome_of(model, inputs)
                assert all(x.isfinite().all() for x in expected.values()), "it is not finite"
                break
            except Exception as error:
                reason = reason or repr(error)[:100]
        else:
            return Outcome(is_built=False, note=reason)
        try:
            report = tileops.patch(patched)
            with evaluating(), fusing_every_mlp():
                wrong = differences(outcome_of(patched, inputs), expected)
            is_fused = "linear_cross_entropy" in ops_of(patched, **inputs)
        except Exception as error:
            return Outcome(is_built=True, note=repr(error)[:200], is_wrong=True)
    claims = [name for name, op in report.replaced.items() if op == "linear_cross_entropy"]
    if ("" in claims and not is_fused) or (is_fused and not claims):
        wrong.append("the report is not true of the loss")
    norms = [n for n, m in patched.named_modules() if is_named_norm(m) and not list(m.children())]
    left = [report.left.get(name, name) for name in norms if name not in report.replaced]
    about_loss = report.left.get("") or f"its logits are computed; {report.replaced.get('')}"
    notes = wrong[:3] or left[:1] + [about_loss] * (not is_fused and task != "image")
    return Outcome(True, is_fused, not left, "; ".join(notes), bool(wrong))


def _check_pair(pair):
    return check(*pair)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for 'TASK TYPE'")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    pairs = [(t, m) for t in TASKS for m in TASKS[t] if re.search(options.pattern, f"{t} {m}")]
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    outcomes = collections.defaultdict(list)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for (task, model_type), found in zip(pairs, pool.map(_check_pair, pairs), strict=True):
            verdict = "WRONG" if found.is_wrong else "agrees" if found.is_built else "not built"
            print(f"{task} {model_type}: {verdict}. {found.note}", flush=True)
            outcomes[task].append(found)
    for task, found in outcomes.items():
        built, fused, norms = (sum(each[i] for each in found) for i in range(3))
        print(f"{task}: {len(found)} listed, {built} built, {fused} fused, {norms} with every norm")
    sys.exit(any(each.is_wrong for found in outcomes.values() for each in found))


if __name__ == "__main__":
    main()
