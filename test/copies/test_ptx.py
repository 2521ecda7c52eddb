"""Every route compiles at every width, to the accesses that were meant."""

import pytest
import torch
from expecttest import assert_expected_inline

import torch_tileops as tileops
from support import meta
from support.ptx import instructions, ptx_of

WIDTHS = (torch.uint8, torch.bfloat16, torch.float32, torch.int64)
VECTORS = {"@p ld.global.v4.b32", "@p st.global.v4.b32"}


def accesses(op, *args, **options):
    ptx = ptx_of(op, *args, **options)
    return set(instructions(ptx, "ld.global", "st.global", "cp.async.cg").split("\n"))


def scalars(dtype):
    suffix = "v2.b32" if dtype.itemsize == 8 else f"b{8 * dtype.itemsize}"
    return {f"@p ld.global.{suffix}", f"@p st.global.{suffix}"}


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_the_body_moves_as_vectors_at_any_alignment(dtype):
    assert accesses("clone", meta(4096, dtype=dtype)) == VECTORS
    assert accesses("clone", meta(4097, dtype=dtype, offset=1)) == VECTORS | scalars(dtype)
    stepped, dense = meta(4096, dtype=dtype)[::2], meta(2048, dtype=dtype)
    assert accesses("clone", stepped) == {"@p st.global.v4.b32", *scalars(dtype)}
    assert accesses("copy_", stepped, dense) == scalars(dtype)


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_a_transpose_reads_and_writes_vectors_at_any_alignment(dtype):
    vectors = {"@p cp.async.cg.shared.global", "@p st.global.v4.b32"}
    assert accesses("contiguous", meta(512, 512, dtype=dtype).t()) == vectors
    assert accesses("contiguous", meta(511, 513, dtype=dtype).t()) == vectors | scalars(dtype)


@pytest.mark.parametrize("arch", [80, 89, 90, 100, 120])
def test_256_bits_are_used_from_sm_100_on_and_only_where_aligned(arch):
    wide = {name.replace("v4", "v8") for name in VECTORS}
    options = {"arch": f"sm_{arch}"}
    assert accesses("clone", meta(4096), **options) == (wide if arch >= 100 else VECTORS)
    assert accesses("clone", meta(4096, offset=8), **options) == VECTORS
    assert "cp.async" in ptx_of("contiguous", meta(511, 513).t(), **options)


def test_a_mask_predicates_the_stores_and_the_destination_is_not_read():
    ptx = ptx_of("copy_", meta(4096), meta(4096), meta(4096, dtype=torch.bool))
    assert ptx.count("ld.global") == 2
    assert_expected_inline(
        instructions(ptx, "ld.global", "st.global"),
        """\
@p ld.global.v2.b32
@p ld.global.v4.b32
@p st.global.b16
@p st.global.v4.b32""",
    )


def test_floats_are_converted_in_pairs():
    x = meta(4096, dtype=torch.float32)
    dtypes = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
    assert_expected_inline(
        "\n".join(instructions(ptx_of("cast", x, dtype), "cvt.rn") for dtype in dtypes),
        """\
cvt.rn.f16x2.f32
cvt.rn.bf16x2.f32
cvt.rn.satfinite.e4m3x2.f32
cvt.rn.satfinite.e5m2x2.f32""",
    )


def test_an_a100_moves_fp8_but_does_not_convert_it():
    x = meta(4096, dtype=torch.float8_e5m2)
    assert tileops.explain("clone", x, arch="sm_80").route == "aligned"
    assert "sm_89" in tileops.explain("cast", x, torch.float32, arch="sm_80").reason
