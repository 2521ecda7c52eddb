"""The instructions that the row kernels' speed and precision rest on."""

import pytest
import torch
from expecttest import assert_expected_inline

import torch_tileops as tileops
from support import meta
from support.ptx import instructions, ptx_of
from torch_tileops.runtime.explanation import explain_call

MEMORY = ("ld.global", "st.global", "atom", "red.")


def test_aligned_rows_move_in_whole_vectors():
    ptx = ptx_of("add_rms_norm", meta(4096, 4096), meta(4096, 4096), meta(4096))
    # The 32-bit accesses are those of the statistics, and of the split route's partial states.
    assert_expected_inline(
        instructions(ptx, *MEMORY),
        """\
@p ld.global.v4.b32
@p st.global.b32
ld.global.b32
st.global.b32
st.global.v4.b32""",
    )


def test_an_odd_width_has_scalars_only_at_its_ends():
    ptx = ptx_of("layer_norm", meta(4096, 4097), [4097], meta(4097))
    assert_expected_inline(
        instructions(ptx, *MEMORY),
        """\
@p ld.global.b16
@p ld.global.v4.b32
@p st.global.b32
ld.global.b32
st.global.b16
st.global.b32
st.global.v4.b32""",
    )
    assert (ptx.count("ld.global.b16"), ptx.count("st.global.b16")) == (4, 2)


@pytest.mark.parametrize(
    "op, shape, weights, loads",
    [
        ("layer_norm", (16, 4096), 2, 2 + 4),
        ("layer_norm", (4096, 4096), 2, 4 + 4),
        ("rms_norm", (512, 131072), 1, 8 + 2),
    ],
)
def test_weights_are_on_their_way_before_a_row_is_reduced(op, shape, weights, loads):
    ptx = ptx_of(op, meta(*shape), shape[1:], *[meta(shape[1])] * weights)
    assert ptx[: ptx.index("shfl.sync.bfly")].count("ld.global.v4") == loads


def test_a_cluster_exchanges_states_without_a_fence():
    ptx = ptx_of("softmax", meta(2048, 131072), 1)
    assert_expected_inline(
        instructions(ptx, "st.async", "mbarrier", "barrier.cluster", "membar"),
        """\
barrier.cluster.arrive.relaxed
barrier.cluster.wait
mbarrier.arrive.expect_tx.shared.b64
mbarrier.init.shared.b64
mbarrier.try_wait.parity.shared.b64
st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32""",
    )
    assert ptx.count("mbarrier.init") == 2, "compute-sanitizer needs one for each mbarrier"


def test_an_a100_gets_no_cluster_instructions():
    ptx = ptx_of("softmax", meta(2048, 131072), 1, arch="sm_80")
    assert "ex2.approx" in ptx and "cluster" not in ptx


def test_weight_gradients_use_no_atomics():
    x, rstd = meta(4096, 768), meta(4096, 1, dtype=torch.float32)
    args = x, x, 1, rstd, rstd, meta(768), 0.0, None, x.dtype, x.dtype
    ptx = explain_call("backward", lambda: torch.ops.tileops._norm_backward(*args), "sm_90").ptx()
    assert_expected_inline(
        instructions(ptx, *MEMORY),
        """\
@p ld.global.b32
@p ld.global.v4.b32
@p st.global.b16
ld.global.b32
st.global.b32
st.global.v4.b32""",
    )


def test_rope_moves_whole_vectors():
    q, table = meta(2, 64, 8, 128).transpose(1, 2), meta(64, 128, dtype=torch.float32)
    assert_expected_inline(
        instructions(ptx_of("rope", q, q, table, table), *MEMORY),
        """\
@p ld.global.v4.b32
st.global.v4.b32""",
    )


@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
def test_fp8_needs_the_hardware_conversion(arch):
    explanation = tileops.explain("quantize_rowwise", meta(64, 512), torch.float8_e4m3fn, arch=arch)
    assert "fp8" in explanation.reason if arch == "sm_80" else "e4m3x2" in explanation.ptx()


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_every_option_of_the_loss_compiles(arch):
    args = meta(64, 1001), meta(64, dtype=torch.int64), meta(1001, dtype=torch.float32)
    options = {"label_smoothing": 0.1, "softcap": 30.0, "out_dtype": torch.float32}
    # The hardware's tanh is good to 11 bits, which a float32 loss would show.
    assert "tanh.approx" not in ptx_of("cross_entropy", *args, arch=arch, **options)
