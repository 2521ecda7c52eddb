"""`grouped_mm`: groups of any lengths, and what no group owns."""

import pytest
import torch
from gemm import plain

import torch_tileops as tileops
from support import run_python
from support.accuracy import assert_same
from support.fused import with_gradients

ENDS = [[0, 0, 1, 130, 130, 391, 640], [700], [0, 0], list(range(3, 700, 9))]
each_route = pytest.mark.parametrize("route", [None, "wmma"])


def whole_numbers(*shape, device, flipped=False):
    """Products of these are exact."""
    x = torch.randint(-1, 2, shape, device=device).bfloat16()
    return (x.mT.contiguous().mT if flipped else x).requires_grad_()


def check(a, b, ends, route, *bias):
    offs = torch.tensor(ends, dtype=torch.int32, device=a.device)

    def call(module):
        return lambda a, b, bias=None: module.grouped_mm(a, b, offs=offs, bias=bias)

    wide = [x.detach().double().requires_grad_() for x in (a, b, *bias)]
    with tileops.mode("force" if a.is_cuda else "auto", route=route):
        ours = with_gradients(call(tileops), a, b, *bias)
    assert_same(ours, tuple(y.bfloat16() for y in with_gradients(call(plain), *wide)))


@each_route
@pytest.mark.parametrize("ends", ENDS, ids=len)
@pytest.mark.parametrize(
    ("k", "n", "flipped"), [(72, 264, False), (136, 200, True), (13, 21, True)]
)
def test_groups_along_m_and_their_gradients_are_exact(ends, k, n, flipped, route, device):
    a, b = (
        whole_numbers(700, k, device=device),
        whole_numbers(len(ends), k, n, device=device, flipped=flipped),
    )
    check(a, b, ends, route)
    check(a, b, ends, route, whole_numbers(len(ends), n, device=device))


@each_route
@pytest.mark.parametrize("ends", ENDS[:3], ids=len)
@pytest.mark.parametrize("flipped", [False, True])
def test_groups_along_k_and_their_gradients_are_exact(ends, flipped, route, device):
    a = whole_numbers(264, 700, device=device, flipped=not flipped)
    check(a, whole_numbers(700, 136, device=device, flipped=flipped), ends, route)


@pytest.mark.cuda
def test_groups_along_k_touch_nothing_ahead_of_an_operand(gpu):
    """Tensors of this size start an allocation of the driver's."""
    a, b = (torch.ones(2**15, width, device=gpu, dtype=torch.bfloat16) for width in (1024, 512))
    offs = torch.tensor([3, 70, 198], dtype=torch.int32, device=gpu)
    sums = tileops.grouped_mm(a.T, b, offs=offs)
    assert [own.unique().tolist() for own in sums] == [[3], [67], [128]]


@pytest.mark.cuda
def test_many_tiles_for_each_multiprocessor_are_exact(gpu):
    ends = torch.randint(20_000, (40,)).sort().values.tolist()
    check(
        whole_numbers(20_000, 256, device=gpu),
        whole_numbers(40, 256, 768, device=gpu, flipped=True),
        ends,
        None,
    )


@each_route
def test_a_nan_stays_in_its_group_and_rows_of_no_group_are_zero(route, device):
    offs = torch.tensor([5, 5, 70], dtype=torch.int32, device=device)
    a, b = (torch.ones(shape, device=device).bfloat16() for shape in ((100, 16), (3, 16, 24)))
    a[5], a[70:], b[1] = torch.nan, torch.nan, torch.nan
    with tileops.mode("force" if a.is_cuda else "auto", route=route):
        rows, sums = tileops.grouped_mm(a, b, offs=offs), tileops.grouped_mm(a.T, a, offs=offs)
    assert rows.isnan().any(1).nonzero().tolist() == [[5]] and not rows[70:].any()
    assert (sums[0] == 5).all() and not sums[1].any() and sums[2].isnan().all()


@pytest.mark.cuda
def test_it_agrees_with_pytorchs_own(gpu):
    a, b = whole_numbers(128, 64, device=gpu), whole_numbers(2, 64, 32, device=gpu, flipped=True)
    offs = torch.tensor([48, 128], dtype=torch.int32, device=gpu)
    assert_same(*(f.grouped_mm(a, b, offs=offs) for f in (tileops, torch.nn.functional)))


def test_batches_and_groups_along_n_have_pytorchs_meaning(device):
    a, b = whole_numbers(2, 8, 16, device=device), whole_numbers(16, 24, device=device)
    assert_same(tileops.grouped_mm(a, b.expand(2, -1, -1)), a @ b)
    with tileops.mode("auto"):
        y = tileops.grouped_mm(a, b, offs=torch.tensor([8, 16], dtype=torch.int32, device=device))
    assert_same(y, torch.cat([a[0] @ b[:, :8], a[1] @ b[:, 8:16], 0 * y[:, 16:]], 1))


@pytest.mark.parametrize("ends", [[9, 4], [4, 17], [-1, 4]], ids=str)
def test_offsets_out_of_order_stop_the_call(ends, device):
    output = run_python(f"""
        import torch, torch_tileops as tileops
        a, b = (torch.ones(shape, device="{device}").half() for shape in ((16, 8), (2, 8, 8)))
        try:
            tileops.grouped_mm(a, b, offs=torch.tensor({ends}, device="{device}").int()).cpu()
        except RuntimeError as error:
            print("raised", error)
    """)
    assert "raised" in output and "offs must not decrease" in output
