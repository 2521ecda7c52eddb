"""What the kernels compile to, which needs no GPU."""

import itertools
import re

import pytest
import torch
from expecttest import assert_expected_inline

from support import meta
from support.ptx import instructions, ptx_of, stack_bytes
from torch_tileops.gemm import formulas, tiling
from torch_tileops.gemm.params import MAX_STAGES, Epilogue, Tile, WgmmaConfig, WmmaConfig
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
    ptx = ptx_of("mm", *operands(16, 4097, 61), route="wmma")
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
    assert len(multiplies) >= 4 and all(x.endswith(flags) for x in multiplies)


def test_an_aligned_product_loads_by_tma_and_stores_vectors():
    ptx = ptx_of("mm", *operands(4096, 4096, 4096))
    assert_expected_inline(
        instructions(ptx, "cp.async.bulk.tensor", "ld.global", "st.global", "setmaxnreg"),
        """\
@p st.global.v4.b32
cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes
cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes.multicast::cluster
setmaxnreg.dec.sync.aligned.u32
setmaxnreg.inc.sync.aligned.u32""",
    )


def test_each_barrier_has_its_own_initialisation_for_the_sanitizer_to_count():
    assert ptx_of("mm", *operands(4096, 4096, 4096)).count("mbarrier.init") == 2 * MAX_STAGES


def test_odd_rows_leave_in_vectors_but_for_their_ends():
    ptx = ptx_of("mm", *operands(8192, 50257, 768))
    assert_expected_inline(
        instructions(ptx, "st.global"),
        """\
@p st.global.b16
@p st.global.v4.b32""",
    )


def test_splits_are_merged_without_atomics():
    ptx = ptx_of("mm", *operands(64, 64, 262144))
    assert ptx.count(".entry") == 2 and not instructions(ptx, "atom", "red.")


def adding(out, read, write):
    return Epilogue(formulas.added(out, out, True, False), (read, "number", "number"), (write,))


@pytest.mark.parametrize("shape", tiling.SHAPES, ids=str)
def test_no_wgmma_kernel_spills(shape):
    """With the most demanding of `addmm`'s epilogues that the shape is chosen for."""
    epilogues = [adding(BF16, "vectors", "vectors")]
    if shape in tiling.SHAPES[: tiling.GENERAL]:
        epilogues += [adding(BF16, "singly", "shifted"), adding(F32, "pairs", "pairs")]
    tile = Tile(shape.rows, shape.columns, 64 * shape.lines)
    for epilogue, k_major in zip(epilogues, itertools.cycle((True, False))):
        config = WgmmaConfig((BF16, BF16), (k_major, k_major), tile, epilogue, *shape[3:5])
        assert spilled("wgmma", config, 90) == 0, epilogue[1:]


@pytest.mark.parametrize("arch", [80, 89, 90, 100, 120])
def test_no_wmma_or_merge_kernel_spills(arch):
    assert spilled("merge", adding(BF16, "singly", "singly"), arch) == 0
    kinds = itertools.cycle([(F16, (False, False)), (BF16, (True, True)), (F16, (True, False))])
    for k in (4096, 4093):
        matrix = matrix_of(geometry.geometry_of(meta(4096, k)), (1, 4096, k), (0, k, 1))
        problem = Problem(
            "mm", 1, 4096, 4096, k, matrix, (matrix,), (4096, 4096), formulas.rounded(BF16)
        )
        options = tiling.wmma_options(geometry.TYPICAL_GPUS[arch], problem)
        for option, (dtype, k_major) in zip(options, kinds, strict=False):
            epilogue = adding(dtype, "singly", "singly")
            config = WmmaConfig(dtype, k_major, option.tile, epilogue, k % 8 > 0, option.stages)
            assert spilled("wmma", config, arch) == 0, config[:3]
