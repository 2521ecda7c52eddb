"""A patched model under PEFT, `Trainer`, `torch.compile`, DDP and FSDP2."""

import copy
import math
import os

import peft
import pytest
import torch
import transformers
from integrations.patching.models import (
    assert_same,
    batch,
    has_computed_logits,
    ops_of,
    step,
    tiny_model,
    twins,
)
from torch._dynamo.testing import CompileCounterWithBackend

import torch_tileops as tileops
from benchmarks.models import curve
from support import run_python

ADAPTERS = {
    "all-linear": {"target_modules": "all-linear"},
    "lm_head": {"target_modules": ["q_proj", "gate_proj", "lm_head"]},
    "modules_to_save": {
        "target_modules": ["down_proj"],
        "modules_to_save": ["lm_head", "embed_tokens", "input_layernorm", "norm"],
    },
    "saved blocks": {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]},
    "dora": {"target_modules": ["up_proj", "lm_head"], "use_dora": True},
    "parameters": {"target_modules": ["q_proj"], "target_parameters": ["lm_head.weight"]},
}


def with_lora(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_every_adapter_gets_its_gradient(adapter, patch_first):
    model, inputs = tiny_model(), batch()
    patched = copy.deepcopy(model)
    if patch_first:
        tileops.patch(patched)
    model, patched = (with_lora(each, **ADAPTERS[adapter]) for each in (model, patched))
    if not patch_first:
        assert not any("lora_" in name for name in tileops.patch(patched).replaced)
    assert_same(step(patched, inputs), step(model, inputs))
    loss = "cross_entropy" if "lm_head" in str(ADAPTERS[adapter]) else "linear_cross_entropy"
    assert ops_of(patched, **inputs) == {"rms_norm", "rope", "swiglu", loss}
    tileops.unpatch(patched)
    assert not ops_of(patched, **inputs)


def test_lora_trains_under_checkpointing_and_merges():
    models, inputs = twins(tiny_model()), batch()
    for model in models:
        model.gradient_checkpointing_enable()
    model, patched = (with_lora(each, **ADAPTERS["lm_head"]) for each in models)
    assert_same(step(patched, inputs), step(model, inputs))
    merged = patched.merge_and_unload()
    torch.testing.assert_close(merged(**inputs).loss, model(**inputs).loss)
    assert "linear_cross_entropy" in ops_of(merged, **inputs)


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_accumulates_gradients_over_unequal_batches(tmp_path, bf16):
    tokens = batch(8)["input_ids"]
    data = [
        {"input_ids": row, "labels": row.where(torch.arange(12) > i, -100)}
        for i, row in enumerate(tokens)
    ]
    start, updates = tiny_model(), []
    for model, accumulated in zip(twins(copy.deepcopy(start)), (1, 4), strict=True):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=8 // accumulated,
            gradient_accumulation_steps=accumulated,
            max_steps=1,
            optim="sgd",
            learning_rate=1,
            max_grad_norm=0,
            bf16=bf16,
            use_cpu=True,
            save_strategy="no",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        assert trainer.predict(data).predictions.shape[:2] == tokens.shape
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        updates.append(torch.cat([(new - old).flatten() for new, old in pairs]))
    assert (updates[1] - updates[0]).norm() < (0.03 if bf16 else 1e-4) * updates[0].norm()
    assert "rope" in ops_of(model.train(), **batch())
    assert not has_computed_logits(model(**batch()))


@pytest.mark.parametrize(
    ("family", "layers", "backend"),
    [("qwen3", 1, "eager"), ("gpt2", 0, "aot_eager")],
)
def test_a_patched_model_compiles_into_one_graph_for_all_lengths(family, layers, backend):
    """A compiled layer is the original's, and slow to differentiate with symbolic sizes."""
    torch.compiler.reset()
    model, patched = twins(tiny_model(family, num_hidden_layers=layers))
    counter = CompileCounterWithBackend(backend)
    patched.compile(backend=counter, fullgraph=True, dynamic=True)
    for length, stance in ((12, "default"), (200, "fail_on_recompile")):
        inputs = batch(2, length)
        with torch.compiler.set_stance(stance):
            assert_same(step(patched, inputs), step(model, inputs))
    code = counter.graphs[-1].code
    assert "linear_cross_entropy" in code and code.count("is_causal = True") == layers
    torch.testing.assert_close(patched(**inputs).logits, model(**inputs).logits)


def test_a_compiled_model_notices_unpatch():
    torch.compiler.reset()
    (model, patched), inputs = twins(tiny_model(num_hidden_layers=0)), batch()
    compiled = torch.compile(patched, backend="eager")
    assert not has_computed_logits(compiled(**inputs))
    tileops.unpatch(compiled)
    assert has_computed_logits(compiled(**inputs))
    torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits)


def test_every_parameter_gets_its_gradient_under_ddp_and_fsdp2(tmp_path):
    code = f"""
        import gc
        gc.disable()  # It slows the imports, and makes forked processes copy their memory.
        from integrations.patching.ranks import main
        main("{tmp_path}/store")
    """
    run_python(code, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)


@pytest.mark.network
def test_distilgpt2_says_and_learns_what_the_original_does():
    name, dropouts = "distilbert/distilgpt2", {f"{x}_pdrop": 0 for x in ("attn", "embd", "resid")}
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **dropouts)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the model cannot be downloaded: {error}")
    text = "A patched model has to say what the original said, word for word."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model.requires_grad_(False).transformer.h[-1].requires_grad_()
    start = copy.deepcopy(model.transformer.h[-1].state_dict())

    def results():
        model.eval().transformer.h[-1].load_state_dict(start)
        with torch.no_grad():
            evaluated = model(tokens, labels=tokens)[:2]
        said, losses = model.generate(tokens, max_new_tokens=4).tolist(), []
        optimizer = torch.optim.SGD(model.train().parameters(), 0.01)
        for _ in range(2):
            losses.append(step(model, {"input_ids": tokens, "labels": tokens})["loss"])
            optimizer.step()
        return evaluated, said, losses

    expected = results()
    tileops.patch(model)
    evaluated, said, losses = results()
    torch.testing.assert_close(evaluated, expected[0], rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(losses, expected[2])
    assert said == expected[1] and losses[1] < losses[0] - 0.1
    assert ops_of(model, tokens, labels=tokens) == {"layer_norm", "gelu", "linear_cross_entropy"}


@pytest.mark.cuda
def test_the_loss_curve_stays_as_close_to_float32_as_eagers(gpu):
    eager, patched = curve.measure(tiny=False)
    assert patched["result"] < math.log(curve.VOCABULARY) / 2  # Half of what guessing gives.
    assert patched["distance"] <= 1.05 * eager["distance"]  # Either is one draw of the roundings.
