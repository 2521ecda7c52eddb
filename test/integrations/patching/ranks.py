"""Two gloo processes, which check every way to spread a patched model over both."""

import copy
import datetime
import itertools

import torch
import torch.distributed as dist
from integrations.patching.models import (
    assert_same,
    batch,
    gradients,
    has_computed_logits,
    step,
    tiny_model,
)
from torch.distributed.fsdp import fully_shard

import torch_tileops as tileops


def replicated(model, mesh):
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def sharded(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def resharded(model, mesh):
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


def with_sharded_head(model, mesh):
    tied = model.config.tie_word_embeddings
    fully_shard([model.model.embed_tokens, model.lm_head] if tied else model.lm_head, mesh=mesh)
    fully_shard(model.model.norm, mesh=mesh)
    return sharded(model, mesh)


def main(store):
    tileops.patch(tiny_model("qwen2"))  # Both ranks are spared the imports.
    torch.multiprocessing.start_processes(check, (store,), 2, start_method="fork")


def check(rank, store):
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    mesh = dist.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for family in ("llama", "qwen2"):
        original, batches = tiny_model(family, num_hidden_layers=1), [batch(), batch()]
        each = [step(original, inputs) for inputs in batches]
        expected = {name: (each[0][name] + each[1][name]) / 2 for name in gradients(original)}
        compare(original, batches[rank], expected, mesh)
    dist.destroy_process_group()


def compare(original, inputs, expected, mesh):
    ways = replicated, sharded, resharded, with_sharded_head
    for spread, patch_first in itertools.product(ways, (False, True)):
        print(original.config.model_type, spread.__name__, patch_first, flush=True)
        model = copy.deepcopy(original)
        if patch_first:
            tileops.patch(model)
        wrapper = spread(model, mesh)
        if not patch_first:
            tileops.patch(wrapper)
        for _ in range(2):
            model.zero_grad()
            output = wrapper(**inputs)
            output.loss.backward()
        assert has_computed_logits(output) == (spread is with_sharded_head)
        torch.testing.assert_close(output.logits, original(**inputs).logits)
        actual = gradients(model)
        if spread is not replicated:
            actual = {name: gradient.full_tensor() for name, gradient in actual.items()}
        assert_same(actual, expected)
