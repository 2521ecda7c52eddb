"""Each access is the one instruction that was asked for, and moves the right bytes."""

from typing import NamedTuple

import pytest
import torch
from expecttest import assert_expected_inline

from support.ptx import instructions
from torch_tileops.runtime import geometry, kernels, wire
from torch_tileops.runtime.plan import KernelSpec, Launch, Plan

cutlass = pytest.importorskip("cutlass")

from cutlass import Constexpr, Uint8, const_expr, cute  # noqa: E402

from torch_tileops.primitives import memory  # noqa: E402
from torch_tileops.runtime import compiler  # noqa: E402

THREADS, GUARD = 32, 64
WIDTHS = (8, 16, 32, 64, 128)


class Options(NamedTuple):
    bits: int
    predicated: bool = False
    shared: bool = False


@cute.kernel
def move_kernel(p: tuple, options: Constexpr):
    """If predicated, every second thread loads and two in three store. Shared memory reverses."""
    thread, bits, size = cute.arch.thread_idx()[0], options.bits, options.bits // 8
    loads = thread % 2 == 0 if const_expr(options.predicated) else None
    stores = thread % 3 != 0 if const_expr(options.predicated) else None
    words = memory.load_global(p[0].raw_ptr() + thread * size, bits, loads)
    if const_expr(options.shared):
        smem = cutlass.memory.SmemAllocator()
        shared = smem.allocate_array(Uint8, THREADS * size, byte_alignment=16).raw_ptr()
        memory.store_shared(shared + thread * size, words, bits)
        cute.arch.sync_threads()
        words = memory.load_shared(shared + (THREADS - 1 - thread) * size, bits)
    memory.store_global(p[1].raw_ptr() + thread * size, words, bits, stores)


def compiled(options, arch):
    params = compiler.pointer_to(Uint8), compiler.pointer_to(Uint8)
    return compiler.compile_program(
        "move", compiler.Program(move_kernel, params, options, THREADS), arch
    )


def listing(arch, widths, space, **options):
    lines = []
    for bits in widths:
        ptx = compiled(Options(bits, **options), arch).ptx
        found = instructions(ptx, f"ld.{space}", f"st.{space}").split("\n")
        assert ptx.count(f"ld.{space}") == ptx.count(f"st.{space}") == 1 and "bra" not in ptx
        lines.append(f"{bits}: {', '.join(found)}")
    return "\n".join(lines)


@pytest.mark.parametrize("arch", [90, 100])
def test_each_width_is_one_instruction(arch):
    assert_expected_inline(
        listing(arch, WIDTHS, "global"),
        """\
8: ld.global.b8, st.global.b8
16: ld.global.b16, st.global.b16
32: ld.global.b32, st.global.b32
64: ld.global.v2.b32, st.global.v2.b32
128: ld.global.v4.b32, st.global.v4.b32""",
    )
    assert_expected_inline(
        listing(arch, WIDTHS, "global", predicated=True),
        """\
8: @p ld.global.b8, @p st.global.b8
16: @p ld.global.b16, @p st.global.b16
32: @p ld.global.b32, @p st.global.b32
64: @p ld.global.v2.b32, @p st.global.v2.b32
128: @p ld.global.v4.b32, @p st.global.v4.b32""",
    )
    assert_expected_inline(
        listing(arch, WIDTHS, "shared", shared=True),
        """\
8: ld.shared.b8, st.shared.b8
16: ld.shared.b16, st.shared.b16
32: ld.shared.b32, st.shared.b32
64: ld.shared.v2.b32, st.shared.v2.b32
128: ld.shared.v4.b32, st.shared.v4.b32""",
    )


@pytest.mark.parametrize("arch", [100, 120])
def test_256_bits_are_one_instruction_from_sm_100_on(arch):
    assert_expected_inline(
        listing(arch, [256], "global"), """256: ld.global.v8.b32, st.global.v8.b32"""
    )
    assert_expected_inline(
        listing(arch, [256], "global", predicated=True),
        """256: @p ld.global.v8.b32, @p st.global.v8.b32""",
    )


@pytest.mark.parametrize(
    ("options", "arch", "message"),
    [
        (Options(256), 90, "a 256-bit access needs sm_100 or later, but the target is sm_90"),
        (Options(256, shared=True), 100, "a shared access has one of .* bits, but got 256"),
        (Options(24), 90, "a global access has one of .* bits, but got 24"),
    ],
)
def test_a_width_that_the_target_lacks_is_named(options, arch, message):
    with pytest.raises(ValueError, match=message):
        compiled(options, arch)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("predicated", [False, True])
@pytest.mark.parametrize("bits", WIDTHS)
def test_the_right_bytes_move_and_the_guards_stay(bits, predicated, shared, gpu):
    options, size = Options(bits, predicated, shared), bits // 8
    source = torch.randint(1, 200, (THREADS, size), dtype=torch.uint8, device=gpu)
    buffer = torch.full((2 * GUARD + THREADS * size,), 255, dtype=torch.uint8, device=gpu)

    moved, expected = source.clone(), buffer.clone()
    if predicated:
        moved[1::2] = 0
    moved = moved.flip(0) if shared else moved
    if predicated:
        moved[::3] = 255
    expected[GUARD:-GUARD] = moved.flatten()

    tensors, card = [source, buffer[GUARD:]], geometry.installed_gpu(0)
    addresses = tuple(geometry.geometry_of(x, slot).address for slot, x in enumerate(tensors))
    launch = Launch(KernelSpec("move", __name__, options), 1, THREADS, addresses)
    kernel = kernels.load(compiled(options, card.arch), card, 0)
    torch.ops._tileops.run(tensors, wire.encode(Plan("move", (), (launch,)), [kernel]))
    assert torch.equal(buffer, expected)
