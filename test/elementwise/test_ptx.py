"""The instructions that the ops compile to."""

import pytest
import torch
from expecttest import assert_expected_inline

import torch_tileops as tileops
from support import meta
from support.ptx import instructions, ptx_of
from torch_tileops.expr.operations import FAST
from torch_tileops.runtime.explanation import explain_call

SPECIAL = ("ex2", "lg2", "sin", "cos", "div", "tanh", "sqrt", "rcp")


def one_line(ptx, *prefixes):
    return instructions(ptx, *prefixes).replace("\n", ", ")


def test_fast_ops_are_approximate_instructions_and_nothing_else():
    listings = {name: ptx_of(name, meta(4096)) for name in FAST}
    assert not any("fma" in ptx or "bra" in ptx for ptx in listings.values())
    assert_expected_inline(
        "\n".join(f"{name}: {one_line(ptx, *SPECIAL)}" for name, ptx in listings.items()),
        """\
fast_exp: ex2.approx.f32
fast_exp10: ex2.approx.f32
fast_log: lg2.approx.f32
fast_log2: lg2.approx.f32
fast_log10: lg2.approx.f32
fast_sin: sin.approx.f32
fast_cos: cos.approx.f32
fast_tan: cos.approx.f32, div.approx.f32, sin.approx.f32""",
    )


def test_fast_math_stays_with_its_own_operation():
    fused = tileops.pointwise(
        lambda x: tileops.fast_exp(x) + x.log() + x.sqrt() + x.sin() + x.cos() + x.tanh()
    )
    ptx = explain_call("fused", lambda: fused(meta(4096)), "sm_90").ptx()
    assert "ex2.approx.f32" in ptx and "sqrt.rn.f32" in ptx
    assert not instructions(ptx, "lg2", "sin", "cos", "tanh", "sqrt.approx")
    assert not instructions(ptx_of("fast_sin", meta(4096, dtype=torch.float64)), "sin")


def test_bool_tensors_move_as_vectors():
    mask, x = meta(4096, dtype=torch.bool), meta(4096)
    calls = {
        "lt": (x, x),
        "gt": (x.float(), 1),
        "logical_and": (mask, mask),
        "where": (mask, x, 0.0),
    }
    assert_expected_inline(
        "\n".join(
            f"{name}: {one_line(ptx_of(name, *args), 'ld.global', 'st.global')}"
            for name, args in calls.items()
        ),
        """\
lt: @p ld.global.v4.b32, @p st.global.v2.b32
gt: @p ld.global.v4.b32, @p st.global.v2.b32
logical_and: @p ld.global.v4.b32, @p st.global.v4.b32
where: @p ld.global.v2.b32, @p ld.global.v4.b32, @p st.global.v4.b32""",
    )


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_every_route_compiles_for(arch):
    x = meta(256, 256)
    for other, route in ((x, "aligned"), (meta(256, offset=1), "peeled"), (x.t(), "transpose")):
        assert f"tileops_swiglu_{route}" in ptx_of("swiglu", x, other, arch=arch)
    assert "tileops_swiglu_gathered" in ptx_of("swiglu", x[:, ::2], x[:, :1], arch=arch)
