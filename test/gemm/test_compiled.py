"""What the kernels compile to, which needs no GPU."""

import itertools
import re

import pytest
import torch
from expecttest import assert_expected_inline

from support import meta
from support.ptx import instructions, ptx_of, stack_bytes
from torch_tileops.gemm import tiling
from torch_tileops.gemm.params import MAX_STAGES, Config, Epilogue
from torch_tileops.gemm.problem import Problem, matrix_of
from torch_tileops.runtime import geometry
from torch_tileops.runtime.plan import KernelSpec

pytest.importorskip("cutlass")

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
LAYOUTS = list(itertools.product(("row", "col"), repeat=2))


def operands(m, n, k, layouts=("row", "col"), dtype=BF16):
    return [
        meta(*shape, dtype=dtype) if layout == "row" else meta(*shape[::-1], dtype=dtype).T
        for shape, layout in zip(((m, k), (k, n)), layouts, strict=True)
    ]


def spilled(kernel, config, arch):
    return stack_bytes(
        KernelSpec(f"mm_{kernel}", f"torch_tileops.gemm.kernel_{kernel}", config), arch
    )


@pytest.mark.parametrize("layouts", LAYOUTS, ids="-".join)
def test_the_wmma_route_loads_each_layout_as_it_lies(layouts):
    ptx = ptx_of("mm", *operands(512, 512, 64, layouts, F16), route="wmma")
    assert instructions(ptx, "wmma", "wgmma", "mma").split() == [
        f"wmma.load.a.sync.aligned.{layouts[0]}.m16n16k16.shared.f16",
        f"wmma.load.b.sync.aligned.{layouts[1]}.m16n16k16.shared.f16",
        f"wmma.mma.sync.aligned.{'.'.join(layouts)}.m16n16k16.f32.f32",
        "wmma.store.d.sync.aligned.row.m16n16k16.shared.f32",
    ]


def test_odd_operands_are_read_by_vectors_too():
    ptx = ptx_of("mm", *operands(16, 4097, 77), route="wmma")
    assert_expected_inline(
        instructions(ptx, "cp.async.cg", "ld.global"),
        """\
@p cp.async.cg.shared.global
@p ld.global.b16""",
    )


@pytest.mark.parametrize("layouts", LAYOUTS, ids="-".join)
def test_the_wgmma_route_transposes_in_the_instruction(layouts):
    ptx = ptx_of("mm", *operands(4096, 4096, 4096, layouts))
    flags = f"{int(layouts[0] == 'col')}, {int(layouts[1] == 'row')};"
    multiplies = re.findall(r"wgmma\.mma_async\S* .*?;", ptx)
    assert len(multiplies) == 4 and all(x.endswith(flags) for x in multiplies)


def test_an_aligned_product_moves_everything_by_tma():
    ptx = ptx_of("mm", *operands(4096, 4096, 4096))
    wanted = ("wgmma.mma", "cp.async.bulk.tensor", "ld.global", "st.global", "setmaxnreg")
    assert_expected_inline(
        instructions(ptx, *wanted),
        """\
cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group
cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes
setmaxnreg.dec.sync.aligned.u32
setmaxnreg.inc.sync.aligned.u32
wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16""",
    )


def test_each_barrier_has_its_own_initialisation_for_the_sanitizer_to_count():
    assert ptx_of("mm", *operands(4096, 4096, 4096)).count("mbarrier.init") == 2 * MAX_STAGES


def test_odd_rows_leave_in_vectors_but_for_their_ends():
    ptx = ptx_of("mm", *operands(8192, 50257, 768))
    assert_expected_inline(
        instructions(ptx, "st.global", "cp.async.bulk.tensor.3d.global"),
        """\
@p st.global.b16
@p st.global.v4.b32""",
    )


def test_splits_are_merged_without_atomics():
    ptx = ptx_of("mm", *operands(64, 64, 262144))
    assert ptx.count(".entry") == 2 and not instructions(ptx, "atom", "red.")


# The most demanding epilogue of each way to store.
STORES = [
    ("boxes", Epilogue(BF16, BF16, "pairs")),
    ("shifted", Epilogue(BF16, BF16, "bias")),
    ("shifted", Epilogue(BF16, BF16, "scalar")),
    ("pairs", Epilogue(F32, F32, "pairs")),
    ("scalar", Epilogue(F32, F32, "scalar")),
]


@pytest.mark.parametrize("tile", tiling.WGMMA_TILES, ids=str)
def test_no_wgmma_kernel_spills(tile):
    for (variant, epilogue), k_major in zip(STORES, itertools.cycle((True, False))):
        if variant != "boxes" or tile[1] % 64 == 0:
            config = Config(BF16, (k_major, k_major), tile, epilogue, variant)
            assert spilled("wgmma", config, 90) == 0, config


@pytest.mark.parametrize("arch", [80, 89, 90, 100, 120])
def test_no_wmma_or_merge_kernel_spills(arch):
    assert spilled("merge", Epilogue(BF16, BF16), arch) == 0
    kinds = itertools.cycle([(F16, (False, False)), (BF16, (True, True)), (F16, (True, False))])
    for k, variant in ((4096, "aligned"), (4093, "shifted")):
        a = geometry.geometry_of(meta(4096, k))
        matrix = matrix_of(a, (1, 4096, k), (0, k, 1))
        problem = Problem("mm", BF16, 1, 4096, 4096, k, matrix, matrix, None, BF16, (4096, 4096))
        options = tiling.wmma_options(geometry.TYPICAL_GPUS[arch], problem)
        for option, (dtype, k_major) in zip(options, kinds, strict=False):
            epilogue = Epilogue(dtype, dtype)
            config = Config(dtype, k_major, option.tile, epilogue, variant, option.stages)
            assert spilled("wmma", config, arch) == 0, config
