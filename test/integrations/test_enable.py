"""`enable` and `disable`."""

import contextlib
import dataclasses

import pytest
import torch
from torch.nn import functional as F

import torch_tileops as tileops
from support import meta, output_of, run_python
from support.accuracy import check_accuracy
from support.entries import ENTRIES
from support.opinfo import Entry, check_same_error, check_samples, maker
from torch_tileops.integrations.overrides import CHOICES, OVERRIDES

BF16 = torch.bfloat16
OVERRIDDEN = [e for e in ENTRIES if e.name in CHOICES and e.namesake]


def enabled(function):
    def call(*args, **kwargs):
        with tileops.enable():
            return function(*args, **kwargs)

    return call


class ThroughTorch(Entry):
    ours = property(lambda self: enabled(self.infos[0].op))
    around_backward = staticmethod(tileops.enable)


def through_torch(entry):
    fields = {field.name: getattr(entry, field.name) for field in dataclasses.fields(entry)}
    reference = entry.reference if entry.name == "topk" else None  # It settles ties.
    return ThroughTorch(**fields | {"reference": reference, "samples": None})


@contextlib.contextmanager
def launching(*ops):
    before = tileops.stats()
    yield
    after = tileops.stats()
    assert {op for op in after.ops if after[op].launches > before[op].launches} == set(ops)


@pytest.mark.parametrize("entry", OVERRIDDEN, ids=lambda entry: entry.name)
def test_opinfo_samples_agree_when_called_through_torch(entry, gpu):
    entry = through_torch(entry)
    dtype = BF16 if BF16 in entry.dtypes else entry.dtypes[0]
    served, _ = check_samples(entry, gpu, dtype)
    assert served > 0
    for args, kwargs in entry.bad_calls(gpu):
        check_same_error(entry, args, kwargs)


@pytest.mark.parametrize(
    ("function", "shapes", "op"),
    [
        (lambda x: torch.softmax(x, -1), [(9, 1001)], "softmax"),
        (lambda x: F.log_softmax(x, -1), [(9, 1001)], "log_softmax"),
        (lambda x, w, b: F.layer_norm(x, [77], w, b), [(99, 77), (77,), (77,)], "layer_norm"),
        (lambda x, w: F.linear(x, w), [(99, 72), (201, 72)], "mm"),
        (lambda x, w: F.rms_norm(x, [77], w), [(99, 77), (77,)], "rms_norm"),
    ],
)
def test_backward_is_served_too(function, shapes, op, gpu):
    inputs = [torch.randn(shape, dtype=BF16, device=gpu, requires_grad=True) for shape in shapes]
    weights = torch.randn_like(function(*inputs))

    def gradients(*args):
        return torch.autograd.grad(function(*args), args, weights.to(args[0].dtype))

    def served_gradients(*args):
        with tileops.enable(op):
            result = function(*args)
            with launching(op):
                return torch.autograd.grad(result, args, weights)

    check_accuracy(served_gradients, gradients, *inputs)


def test_include_exclude_nesting_and_disable(gpu):
    x = torch.randn(64, 4096, device=gpu)

    def calls():
        return x.sum(1), x.t().contiguous(), torch.softmax(x, 1)

    with launching("sum"), tileops.enable(include=["sum"]):
        calls()
    with tileops.enable(exclude=["reductions", "contiguous"]):
        with launching("sum", "copy_", "softmax"), tileops.enable():
            calls()
        with launching("softmax"):
            calls()
    tileops.enable()
    with launching("sum", "copy_", "softmax"):
        calls()
    tileops.disable()
    with launching():
        calls()
    with launching(), tileops.enable(), tileops.mode("eager"):
        calls()


def test_what_aten_sorts_out_itself_is_left_to_it(gpu):
    x = torch.randn(64, 64, device=gpu)
    negated, transposed = -x.t(), x.t().clone()
    with tileops.enable("copy_"):
        assert torch.equal(x._neg_view().t().contiguous(), negated)
        with pytest.raises(RuntimeError, match="more than one element"):
            x[:1].expand(64, 64).copy_(transposed)
        with pytest.raises(RuntimeError, match="single memory location"):
            x.view(-1)[1:].copy_(x.view(-1)[:-1])


def test_a_copy_returns_its_destination_and_bumps_its_version_once(gpu):
    x, y = torch.empty(64, 64, device=gpu), torch.randn(64, 64, device=gpu)
    with launching("copy_"), tileops.enable():
        assert x.copy_(y.t()) is x and x._version == 1
    assert torch.equal(x, y.t())


def test_a_product_is_written_into_a_padded_buffer(gpu):
    a, b = (maker(gpu, BF16)(*shape).round() for shape in ((70, 40), (40, 201)))
    buffer = torch.full((70, 256), 7, dtype=BF16, device=gpu)
    with launching("mm"), tileops.enable():
        torch.mm(a, b, out=buffer[:, :201])
    assert torch.equal(buffer[:, :201], (a.float() @ b.float()).to(BF16))
    assert (buffer[:, 201:] == 7).all()


@pytest.mark.cuda
def test_plain_compile_reaches_our_products(gpu):
    a, b = (maker(gpu, BF16)(*shape).round() for shape in ((256, 64), (64, 256)))
    wanted, compiled = (a @ b).relu(), torch.compile(lambda a, b: (a @ b).relu())
    compiled(a, b)
    with launching("mm"), tileops.enable("gemm"):
        assert torch.equal(compiled(a, b), wanted)


def test_a_declined_call_runs_aten_without_python(recorded):
    code = """
        import sys, warnings
        warnings.simplefilter("error")
        x, calls = torch.ones(3, 5, dtype=torch.float64), []
        x.float().sum(1)
        assert not driver.launches()  # Importing changes nothing.
        tileops.enable("reductions")
        x.sum(1)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
        result = x.sum(1)
        sys.setprofile(None)
        assert (result.tolist(), calls, driver.launches()) == ([5] * 3, [], [])
        torch.empty(3, 500).sum(1)
        (launch,) = driver.launches()
        assert launch["name"].startswith("tileops_sum_row")
    """
    output_of(recorded(code))


def test_dynamo_does_not_trace_the_planners(recorded):
    code = """
        from torch._dynamo.utils import counters

        @torch.compile(backend="eager")
        def left_to_eager(x):
            for dim in range(2):
                torch._dynamo.graph_break()
                x.sum(dim)

        with tileops.enable("sum"):
            left_to_eager(torch.empty(9, 500))
        assert len(driver.launches()) == 2 and counters["frames"]["total"] <= 1, counters
    """
    output_of(recorded(code))


def test_a_kernel_that_other_code_replaced_is_left_alone(recorded):
    code = """
        library, x = torch.library.Library("aten", "IMPL"), torch.ones(1, 2, 2)
        library.impl("bmm", lambda a, b: a, "CPU")
        tileops.enable("bmm")
        library._destroy()
        assert torch.bmm(x, x).sum() == 8
    """
    output_of(recorded(code))


def test_fast_math_is_never_substituted():
    assert not [name for name in (*CHOICES, *OVERRIDES) if "fast" in name]


def test_an_unknown_name_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"softmax.*but got 'sofmax'"):
        tileops.enable(exclude=["sofmax"])


def test_cpu_tensors_are_not_affected():
    with launching(), tileops.enable():
        assert torch.ones(3, 500).sum(1).tolist() == [500] * 3


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_blocks_may_end_in_any_order(order, recorded):
    code = f"""
        blocks = [tileops.enable("sum") for _ in range(2)]
        for block in blocks:
            block.__enter__()
        for launches, i in zip((1, 0), {order}):
            blocks[i].__exit__(None, None, None)
            torch.ones(4, 64).sum(1)
            assert len(driver.launches()) == launches
    """
    output_of(recorded(code))


@pytest.mark.parametrize("shape", [(4, 8, 1, 1), (4, 1, 5, 1), (1, 8, 1, 6)])
def test_dimensions_of_size_one_get_eagers_strides(shape, gpu):
    x = torch.randn(shape, device=gpu)
    twin = torch.empty(shape, device=gpu, memory_format=torch.channels_last).copy_(x)
    for pair in ((x, twin), (twin, x), (twin, twin), (twin, x[0])):
        with launching("add"):
            ours = enabled(torch.add)(*pair)
        assert ours.stride() == torch.add(*pair).stride()


@pytest.mark.cuda
def test_a_product_whose_scratch_does_not_fit_is_left_to_eager():
    run_python("""
        import torch, torch_tileops as tileops
        x, w = (torch.ones(n, 4093, device="cuda", dtype=torch.bfloat16) for n in (1024, 65536))
        wanted = torch.nn.functional.linear(x, w)[0, 0].item()
        room = torch.cuda.memory_reserved() + 200 * 2**20
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        with tileops.enable():
            assert torch.nn.functional.linear(x, w)[0, 0].item() == wanted
        assert tileops.stats()["mm"].declines == 1
    """)


def test_explain_takes_pytorchs_functions():
    assert tileops.explain(torch.softmax, meta(4, 4096), 1, arch="sm_90").route == "resident"
