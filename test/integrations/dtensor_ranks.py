"""What each of two gloo processes checks for test_dtensor.py."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import torch_tileops as tileops
from support import as_tuple

ROWS, COLUMNS, WHOLE = Shard(0), Shard(1), Replicate()
X, W = (5, 6), (6,)  # Five rows make uneven shards.
TARGET = torch.tensor([1, -100, -100, 5, 0])
SIX_TARGETS = torch.tensor([1, -100, -100, 5, 0, 2])
CLASS_WEIGHTS = torch.arange(1.0, 7.0)

ON_SHARDS = [
    (lambda x, w: tileops.rms_norm(x, [6], w), [(X, ROWS), (W, WHOLE)], ROWS),
    (lambda x, w, b: tileops.layer_norm(x, [6], w, b), [(X, ROWS), (W, WHOLE), (W, WHOLE)], ROWS),
    (tileops.add_rms_norm, [(X, ROWS), (X, ROWS), (W, WHOLE)], ROWS),
    (lambda x: tileops.softmax(x, -1), [(X, ROWS)], ROWS),
    (tileops.swiglu, [(X, COLUMNS), (X, COLUMNS)], COLUMNS),
    (tileops.gelu, [(X, WHOLE)], WHOLE),
    (tileops.mul, [(X, ROWS), (W, WHOLE)], ROWS),
    (tileops.mul, [(X, COLUMNS), (W, ROWS)], COLUMNS),
    (lambda x: tileops.var_mean(x, 0), [(X, COLUMNS)], ROWS),
    (lambda x: tileops.max(x, 1, True), [(X, ROWS)], ROWS),
    (lambda x: tileops.topk(x, 2), [(X, ROWS)], ROWS),
    (lambda x: tileops.cumsum(x, 0), [(X, COLUMNS)], COLUMNS),
    (lambda x: tileops.sum(x, 1), [(X, COLUMNS)], Partial()),
    (tileops.cross_entropy, [(X, ROWS), (TARGET, ROWS)], WHOLE),
    (tileops.cross_entropy, [(X, ROWS), (TARGET, ROWS), (CLASS_WEIGHTS, WHOLE)], WHOLE),
    (lambda *a: tileops.cross_entropy(*a, reduction="sum"), [(X, ROWS), (TARGET, ROWS)], Partial()),
    (lambda *a: tileops.cross_entropy(*a, reduction="none"), [(X, ROWS), (TARGET, ROWS)], ROWS),
    (tileops.linear_cross_entropy, [(X, ROWS), ((6, 6), WHOLE), (TARGET, ROWS)], WHOLE),
    # As many classes as tokens, and even shards that count different numbers of targets.
    (tileops.linear_cross_entropy, [((6, 4), ROWS), ((6, 4), WHOLE), (SIX_TARGETS, ROWS)], WHOLE),
]
THROUGH_EAGER = [
    (lambda x, w: tileops.rms_norm(x, [6], w), [(X, COLUMNS), (W, WHOLE)]),
    (lambda x: tileops.softmax(x, -1), [(X, COLUMNS)]),
    # PyTorch 2.11's own `cumsum` of a DTensor has no backward.
    (lambda x: (tileops.cumsum(x.detach(), 1), x * 2), [(X, COLUMNS)]),
    (lambda x: tileops.amax(x, 1), [(X, COLUMNS)]),
    (lambda x: tileops.var_mean(x, 1), [(X, COLUMNS)]),
    (lambda x: tileops.mean(x, 1), [(X, COLUMNS)]),
    (tileops.swiglu, [(X, ROWS), (X, COLUMNS)]),
    (tileops.cross_entropy, [(X, COLUMNS), (TARGET, WHOLE)]),
    (tileops.linear, [(X, WHOLE), ((4, 6), ROWS)]),
    (tileops.linear, [(X, ROWS), ((4, 6), WHOLE)]),
    (tileops.mm, [(X, COLUMNS), ((6, 4), ROWS)]),
    (tileops.rope, [((2, 2, 3, 4), ROWS)] * 2 + [((2, 3, 4), ROWS)] * 2),
    (tileops.linear_cross_entropy, [(X, WHOLE), ((6, 6), ROWS), (TARGET, WHOLE)]),
    (lambda x: tileops.cast(x, torch.float64), [(X, ROWS)]),
    (lambda x: tileops.contiguous(x.t()), [(X, ROWS)]),
]


def check(mesh, function, operands, placement=None):
    whole = [x if torch.is_tensor(x) else torch.randn(x).requires_grad_() for x, _ in operands]
    sharded = [distribute_tensor(x, mesh, [p]) for x, (_, p) in zip(whole, operands, strict=True)]
    wanted = as_tuple(function(*whole))

    declines = tileops.stats().declines
    results = as_tuple(function(*sharded))
    if placement:  # On the CPU, an op that is handed a local shard counts a decline.
        assert tileops.stats().declines > declines
        assert [y.placements for y in results] == [(placement,)] * len(results)
    gathered = tuple(y.full_tensor() for y in results)
    torch.testing.assert_close(gathered, wanted)

    for ys in (wanted, gathered):
        sum(y.square().sum() for y in ys if y.requires_grad).backward()
    for x, shards in zip(whole, sharded, strict=True):
        if x.requires_grad:
            torch.testing.assert_close(shards.grad.full_tensor(), x.grad)
    if placement:
        with torch.inference_mode():
            again = tuple(y.full_tensor() for y in as_tuple(function(*sharded)))
        torch.testing.assert_close(again, wanted)


def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for number, case in enumerate((*ON_SHARDS, *THROUGH_EAGER)):
        print("case", number)
        check(mesh, *case)
    dist.destroy_process_group()
    print("agreed")
