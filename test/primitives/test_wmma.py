"""The WMMA primitives, on one tile: each instruction in each layout, space and element type."""

import itertools
from typing import NamedTuple

import pytest
import torch

from support.accuracy import assert_same
from support.ptx import instructions
from torch_tileops.runtime import geometry, kernels, wire
from torch_tileops.runtime.plan import KernelSpec, Launch, Plan

cutlass = pytest.importorskip("cutlass")

from cutlass import Constexpr, Float32, Int32, const_expr, cute  # noqa: E402

from torch_tileops.primitives import wmma  # noqa: E402
from torch_tileops.primitives.convert import ELEMENT_TYPES  # noqa: E402
from torch_tileops.runtime import compiler  # noqa: E402

STRIDE = 48
LAYOUTS = list(itertools.product(("row", "col"), repeat=3))


class Options(NamedTuple):
    layouts: tuple = ("row", "row", "row")
    """Of A, of B, and of C and D."""
    dtype: torch.dtype = torch.float16
    space: str = "global"
    stores_nothing: bool = False


@cute.jit
def copy_tile(source, target):
    for i in range(cute.arch.lane_idx(), wmma.SIDE * STRIDE, 32):
        target[i] = source[i]
    cute.arch.sync_warp()


@cute.kernel
def tile_kernel(p: tuple, options: Constexpr):
    (a, b, c), stride = p[:3], p[3]
    if const_expr(options.space == "shared"):
        smem = cutlass.memory.SmemAllocator()
        a, b, c = [smem.allocate_array(x.dtype, 16 * STRIDE, byte_alignment=32) for x in p[:3]]
        copy_tile(p[0], a)
        copy_tile(p[1], b)
        copy_tile(p[2], c)
    of_a, of_b, of_c = options.layouts
    fragments = wmma.load_a(a, stride, of_a), wmma.load_b(b, stride, of_b)
    d = wmma.mma(*fragments, wmma.load_c(c, stride, of_c), of_a, of_b, a.dtype)
    wmma.store_d(c, [] if const_expr(options.stores_nothing) else d, stride, of_c)
    if const_expr(options.space == "shared"):
        cute.arch.sync_warp()
        copy_tile(c, p[2])


def compiled(options, arch=80):
    half = ELEMENT_TYPES[options.dtype]
    params = (*map(compiler.pointer_to, (half, half, Float32)), Int32(0))
    return compiler.compile_program(
        "tile", compiler.Program(tile_kernel, params, options, 32), arch
    )


def each_option(test):
    # The element type and the space are independent of the layouts, so they vary together.
    kinds = [(torch.float16, "global"), (torch.bfloat16, "shared")]
    cases = [Options(layouts, *kind) for layouts in LAYOUTS for kind in kinds]
    cases += [Options(dtype=torch.float16, space="shared"), Options(dtype=torch.bfloat16)]
    return pytest.mark.parametrize("options", cases, ids=str)(test)


@each_option
def test_each_call_is_its_wmma_instruction(options):
    (a, b, c), space = options.layouts, options.space
    name = "f16" if options.dtype == torch.float16 else "bf16"
    types = "f32.f32" if name == "f16" else "f32.bf16.bf16.f32"
    assert instructions(compiled(options).ptx, "wmma").split() == [
        f"wmma.load.a.sync.aligned.{a}.m16n16k16.{space}.{name}",
        f"wmma.load.b.sync.aligned.{b}.m16n16k16.{space}.{name}",
        f"wmma.load.c.sync.aligned.{c}.m16n16k16.{space}.f32",
        f"wmma.mma.sync.aligned.{a}.{b}.m16n16k16.{types}",
        f"wmma.store.d.sync.aligned.{c}.m16n16k16.{space}.f32",
    ]


@each_option
def test_a_tile_is_multiplied_and_added(options, gpu):
    dtypes = (options.dtype, options.dtype, torch.float32)
    stored = [torch.randint(-9, 10, (16, STRIDE), device=gpu).to(dtype) for dtype in dtypes]
    pairs = zip(stored, options.layouts, strict=True)
    a, b, c = (x[:, :16] if layout == "row" else x[:, :16].T for x, layout in pairs)
    expected, beside = (a.double() @ b.double() + c).float(), stored[2][:, 16:].clone()

    card = geometry.installed_gpu(0)
    addresses = [geometry.geometry_of(x, slot).address for slot, x in enumerate(stored)]
    launch = Launch(KernelSpec("tile", __name__, options), 1, 32, (*addresses, STRIDE))
    kernel = kernels.load(compiled(options, card.arch), card, 0)
    torch.ops._tileops.run(stored, wire.encode(Plan("tile", (), (launch,)), [kernel]))
    assert_same((c, stored[2][:, 16:]), (expected, beside))


def test_storing_an_empty_fragment_emits_nothing():
    ptx = compiled(Options(stores_nothing=True)).ptx
    assert "wmma.mma" in ptx and not instructions(ptx, "wmma.store", "st.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (Options(layouts=("row", "column", "row")), "layout must be 'row' or 'col'"),
        (Options(dtype=torch.float32), "A and B hold Float16 or BFloat16"),
    ],
)
def test_a_bad_layout_or_type_is_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(options)
