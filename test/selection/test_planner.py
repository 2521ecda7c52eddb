"""What the selection kernels rely on holds for every plan."""

import random

import pytest

import torch_tileops as tileops
from support import FLOATS, meta
from support.ptx import instructions, ptx_of
from torch_tileops.runtime import dispatch, modes
from torch_tileops.runtime.explanation import first_op
from torch_tileops.runtime.geometry import TYPICAL_GPUS
from torch_tileops.selection.params import RANK_BYTES


def random_launches(arch, call):
    draw, gpu = random.Random(arch), TYPICAL_GPUS[arch]
    for _ in range(300):
        rows, length = (int(2 ** draw.uniform(0, most)) for most in (17, 20))
        x = meta(rows, length, dtype=draw.choice(FLOATS), offset=draw.choice((0, 0, 1)))
        k = min(int(2 ** draw.uniform(0, 11.1)), 2048, length)
        reached = first_op(lambda x=x, k=k: call(x, k))
        (launch,) = dispatch.plan_call(*reached, gpu, modes.Mode("force")).launches
        assert launch.block % 32 == 0 and launch.block <= 1024 and launch.cluster <= gpu.max_cluster
        yield x, k, launch


@pytest.mark.parametrize("arch", [80, 90, 120])
def test_topk_has_threads_for_every_row_and_room_for_k(arch):
    for x, k, launch in random_launches(arch, tileops.topk):
        config, p = launch.kernel.config, launch.params
        if config.width:
            assert launch.grid * launch.block >= len(x) * config.lanes and x.size(1) <= config.width
            assert x.size(1) % config.vector == x.storage_offset() % config.vector == 0
        else:
            assert launch.grid == len(x) * p.ctas and p.ctas == launch.cluster
            assert k <= p.capacity == launch.shared_bytes // RANK_BYTES <= 4096


def test_sampling_is_one_launch_of_one_kernel_for_each_dtype():
    launches = list(random_launches(90, lambda x, k: tileops.sample(x, top_k=k)))
    assert all(launch.grid == len(x) * launch.cluster for x, _, launch in launches)
    assert len({launch.kernel for _, _, launch in launches}) == len(FLOATS)


@pytest.mark.parametrize(
    ("shape", "k", "route"),
    [((4096, 60), 4, "warp"), ((4096, 1000), 100, "row"), ((8, 151936), 50, "xcta")],
)
def test_the_route_follows_the_shape(shape, k, route):
    with tileops.mode("force"):
        assert tileops.explain("topk", meta(*shape), k, arch="sm_90").route == route


def test_auto_mode_uses_the_kernels():
    for op, *args in (("topk", 5), ("sample",), ("cumsum", 1)):
        assert tileops.explain(op, meta(4, 9000), *args, arch="sm_90").route


def test_rows_at_any_alignment_are_read_as_vectors():
    for op, args in (("topk", (50,)), ("sample", ())):
        ptx = ptx_of(op, meta(4, 50257, offset=1), *args)
        assert "ld.global.v4.b32" in instructions(ptx, "ld.global")
        assert ".f32" not in instructions(ptx, "atom", "red.")
