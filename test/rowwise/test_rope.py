"""`rope` on the views and tables that attention layers make."""

import pytest
import torch
from rowwise.checks import check_call, randn

import torch_tileops as tileops
from support import FLOATS, offset_copy


def tables(device, dtype, *shape):
    """Other positions in each sample, and halves that differ."""
    angles = 100 * torch.rand(shape, device=device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def projections(device, dtype, width, heads=(5, 2), offset=0):
    """Views of one fused projection, with a v that must not be read."""
    fused = offset_copy(randn(device, dtype, 3, 11, sum(heads) + 1, width), offset)
    fused[:, :, -1] = torch.nan
    return [x.transpose(1, 2) for x in fused.split([*heads, 1], 2)[:2]]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("batch", [(), (1,), (3,)], ids=str)
@pytest.mark.parametrize(("width", "rotary"), [(128, 128), (96, 48), (80, 20), (24, 16), (9, 6)])
def test_whole_and_partial_widths(width, rotary, batch, dtype, device):
    cos, sin = tables(device, dtype, *batch, 11, rotary)
    check_call("rope", *projections(device, dtype, width), cos, sin, frozen=[cos, sin])


@pytest.mark.parametrize("dtypes", [FLOATS[1:], FLOATS[:0:-1]], ids=str)
def test_tables_of_their_own_dtype_with_gradients(dtypes, device):
    q, k = projections(device, dtypes[0], 64)
    check_call("rope", q, k, *tables(device, dtypes[1], 3, 11, 64))


@pytest.mark.parametrize(
    "arrange",
    [
        torch.Tensor.contiguous,
        lambda x: x.mT.contiguous().mT,
        lambda x: x[:1, :1, :1, :1].expand_as(x),
    ],
)
def test_inputs_and_gradients_of_any_layout(arrange, device):
    q, k = projections(device, torch.bfloat16, 64, offset=1)
    cos, sin = tables(device, torch.bfloat16, 11, 64)
    check_call("rope", q, arrange(k), cos, sin, arrange=arrange, frozen=[cos, sin])


def test_results_keep_the_layout_of_transposed_views(device):
    q, k = projections(device, torch.bfloat16, 64)
    rotated = tileops.rope(q, k.contiguous(), *tables(device, torch.bfloat16, 11, 64))
    assert rotated[0].transpose(1, 2).is_contiguous() and rotated[1].is_contiguous()


def test_columns_past_the_rotary_width_are_copied_whatever_they_hold(device):
    q, k = projections(device, torch.bfloat16, 64)
    q[..., 32::3] = torch.inf
    rotated, _ = tileops.rope(q, k, *tables(device, torch.bfloat16, 11, 32))
    assert torch.equal(rotated[..., 32:], q[..., 32:]) and rotated[..., :32].isfinite().all()


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((12, 64), "must both be"),
        ((2, 11, 64), "a batch of 1"),
        ((11, 63), "even"),
        ((11, 66), "at most"),
    ],
)
def test_tables_that_do_not_fit_raise(shape, message, device):
    with pytest.raises(RuntimeError, match=message):
        tileops.rope(
            *projections(device, torch.float32, 64), *tables(device, torch.float32, *shape)
        )
