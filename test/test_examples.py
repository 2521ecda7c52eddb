"""The scripts in `examples/` run, and learn."""

import re
import runpy
import sys

import pytest
import torch
import transformers
from integrations.patching.models import tiny_model
from safetensors.torch import load_file

import torch_tileops as tileops
from support import ROOT

SMALL_GPT = "--steps 10 --batch 8 --length 64 --width 64 --layers 1 --vocabulary 1001"


@pytest.fixture
def run(monkeypatch, capsys):
    """`run(script, *arguments)` returns what the script printed."""

    def run_script(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    yield run_script
    tileops.disable()


@pytest.mark.parametrize("way", ["enable", "backend", "patch"])
def test_the_gpt_learns_as_in_eager_with_each_way_in(run, way):
    def losses(way):
        output = run("train_gpt.py", "--way", way, *SMALL_GPT.split())
        return [float(loss) for loss in re.findall(r"loss (\S+),", output)]

    expected, launches = losses("eager"), tileops.stats().launches
    assert expected[-1] < expected[0] - 0.3
    assert losses(way) == pytest.approx(expected, rel=3e-3)
    if torch.cuda.is_available():
        assert tileops.stats().launches > launches


def test_trainer_with_lora_learns_and_saves_the_adapter(run, tmp_path):
    tiny_model(vocab_size=384).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    adapter = tmp_path / "adapter"
    output = run("finetune_lora.py", "--model", tmp_path, "--output", adapter, "--steps", 10)
    before, after = map(float, re.search(r"before (\S+), after (\S+)", output).groups())
    assert "linear_cross_entropy" in output and after < before - 0.1
    assert all(weight.any() for weight in load_file(adapter / "adapter_model.safetensors").values())


@pytest.mark.parametrize("objective", ["grpo", "distill"])
def test_a_fused_head_learns_and_agrees_with_the_plain_function(run, graphs, objective):
    sizes = "--steps 20 --prompts 32 --width 32 --vocabulary 203".split()
    output = run("train_heads.py", "--objective", objective, *sizes)
    first, *_, last = map(float, re.findall(r"(\S+), and the plain function agrees", output))
    assert last < 0.7 * first and "chunked" in output
