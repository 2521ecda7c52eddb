"""In-place and `out=` arithmetic, the activations, `cat` and `stack` under `enable`."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import torch_tileops as tileops
from support import meta
from support.accuracy import assert_same, check_accuracy
from support.opinfo import Entry, check_same_error, check_samples
from support.serving import serving
from torch_tileops.integrations.overrides import OVERRIDES
from torch_tileops.runtime import dispatch
from torch_tileops.runtime.geometry import TYPICAL_GPUS
from torch_tileops.runtime.modes import Mode

BF16, LAST = torch.bfloat16, torch.channels_last
ARITHMETIC = ("add", "sub", "mul", "div")
NAMESAKES = {name: name for name in (*ARITHMETIC, "sigmoid", "tanh", "cat", "stack")}
NAMESAKES |= {name: f"nn.functional.{name}" for name in ("silu", "gelu", "relu", "leaky_relu")}
aten = torch.ops.aten


def new(info, *args, **kwargs):
    return info.op(*args, **kwargs)


@torch.no_grad()
def in_place(info, x, *args, **kwargs):
    return info.inplace_variant(torch.clone(x), *args, **kwargs)


@torch.no_grad()
def into(info, *args, **kwargs):
    with tileops.mode("eager"):
        like = info.op(*args, **kwargs)
    out = like.new_empty(like.shape[::-1]).permute(list(range(like.dim()))[::-1])
    return info.op(*args, **kwargs, out=out)


FORMS = [(name, new) for name in ("relu", "leaky_relu", "cat", "stack")]  # See also test_enable.
FORMS += [(name, in_place) for name in (*ARITHMETIC, "sigmoid", "tanh", "silu", "leaky_relu")]
FORMS += [(name, into) for name in (*ARITHMETIC, "sigmoid", "tanh", "cat", "stack")]


@pytest.mark.parametrize(("name", "form"), FORMS, ids=lambda x: getattr(x, "__name__", x))
def test_opinfo_samples_agree(name, form, gpu):
    class Served(Entry):
        eager = property(lambda self: partial(form, self.infos[0]))
        around_backward = staticmethod(partial(tileops.enable, name))

        def ours(self, *args, **kwargs):
            with tileops.enable(name):
                return self.eager(*args, **kwargs)

    rounding = "trunc_rounding", "floor_rounding"
    entry = Served(name, (BF16,), None, NAMESAKES[name], skipped_variants=rounding)
    assert check_samples(entry, gpu, BF16)[0] > 0
    info = entry.infos[0]
    for error in info.error_inputs(gpu) if info.error_inputs_func and form is new else ():
        sample = error.sample_input
        check_same_error(entry, (sample.input, *sample.args), sample.kwargs)


@pytest.mark.parametrize("name", ["silu", "gelu", "relu", "leaky_relu", "sigmoid", "tanh"])
def test_a_gradient_of_another_layout_is_served_in_auto_mode(name, gpu):
    x, grad = torch.randn(2, 3, 48, 9, 11, device=gpu, dtype=BF16)

    def gradient(is_served, x, grad):
        y = getattr(F, name)(x.requires_grad_())
        with tileops.mode("auto"), serving(name, is_served):
            return torch.autograd.grad(y, x, grad)[0]

    grad = grad.to(memory_format=LAST)
    check_accuracy(partial(gradient, True), partial(gradient, False), x, grad)
    assert gradient(True, x, grad).stride() == gradient(False, x, grad).stride()


def test_the_destination_is_returned_and_its_version_counted_once(gpu):
    x, y, out = (torch.randn(64, 64, device=gpu) for _ in range(3))
    wanted = x + y.t()
    with serving("add"):
        assert torch.add(x, y.t(), out=out) is out and out._version == 1
    with serving("add"):
        assert x.add_(y.t()) is x and x._version == 1
    assert_same((x, out), (wanted, wanted))
    result = x.requires_grad_().exp()
    with serving("mul"):
        result.mul_(y.t())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_overlap_shapes_and_dtypes_are_checked_as_in_eager(gpu):
    x, y = torch.randn(64, 64, device=gpu), torch.randn(64, 64, device=gpu).t()
    with tileops.enable():
        for words, call in {
            "single memory location": lambda: x.view(-1)[1:].add_(x.view(-1)[:-1]),
            "more than one element": lambda: x[:1].expand(64, 64).mul_(y),
            "doesn't match the broadcast shape": lambda: x[:1].add_(y),
            "can't be cast": lambda: x.long().div_(y),
            "memory location": lambda: torch.cat([x[:32], y[:32]], out=x),
            "Sizes of tensors must match": lambda: torch.cat([x, y[:, 1:]]),
        }.items():
            with pytest.raises(RuntimeError, match=words):
                call()
        assert torch.add(x, y, out=x.new_empty(0)).shape == x.shape


@pytest.mark.parametrize(
    ("function", "args", "is_served"),
    [
        (aten.add_, (meta(64, 64), meta(64, 64)), False),
        (aten.add_, (meta(64, 64).t(), meta(64, 64).t()), False),
        (aten.add_, (meta(64, 64), meta(64, 64).t()), True),
        (aten.mul_, (meta(64, 64), meta(64, dtype=torch.float32)), True),
        (aten.silu, (meta(64, 64),), False),
        (aten.silu_, (meta(64, 128)[:, :64],), True),
        (aten.gelu_backward, (meta(64, 64), meta(64, 64)), False),
        (aten.threshold_backward, (meta(64, 64).t(), meta(64, 64), 0), True),
        (aten.leaky_relu_backward, (meta(64, 64).t(), meta(64, 64), -1.0, True), False),
        (torch.cat, ([meta(2048, 2048)] * 2,), False),
        (torch.cat, ([meta(64, 64).t()] * 2,), False),
        (torch.cat, ([meta(2048, 2048).t()] * 2,), True),
        (torch.cat, ([meta(2048, 2048), meta(2048, 2048, dtype=torch.float32)],), True),
    ],
)
def test_auto_mode_serves_what_eager_does_slowly(function, args, is_served):
    assert (tileops.explain(function, *args, arch="sm_90").route is not None) == is_served


ELEMENTWISE = dict.fromkeys(("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor"), (2, ()))
ELEMENTWISE |= dict.fromkeys(("silu", "gelu", "sigmoid", "tanh", "relu"), (1, ()))
ELEMENTWISE |= {f"{name}_backward": (2, ()) for name in ("silu", "gelu", "sigmoid", "tanh")}
ELEMENTWISE |= {"leaky_relu": (1, (0.5,)), "leaky_relu_backward": (2, (0.5, False))}
ELEMENTWISE |= {"threshold_backward": (2, (0,))}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_op_chooses_eagers_layout(name):
    draw, op, (count, others) = random.Random(0), OVERRIDES[name], ELEMENTWISE[name]
    options = {"alpha": 2} if name.startswith(("add", "sub")) else {}
    for _ in range(300):
        shape = [draw.choice((1, 2, 3)) for _ in range(draw.randint(2, 4))]
        orders = [draw.sample(range(len(shape)), len(shape)) for _ in range(count)]
        strides = [torch.empty_permuted(shape, order).stride() for order in orders]
        strides = [[step * draw.choice((1, 1, 1, 2)) for step in own] for own in strides]
        args = op.complete((*[meta(512).as_strided(shape, x) for x in strides], *others), options)
        plan = dispatch.plan_call(op, args, TYPICAL_GPUS[90], Mode("force"))
        # In float64, the CPU has no shortcuts that the GPU lacks.
        tensors = [torch.zeros(512).double().as_strided(shape, own) for own in strides]
        eager = getattr(aten, name.split(".")[0])(*tensors, *others, **options)
        assert plan.outputs[0].strides == eager.stride(), (shape, strides)


def test_cat_chooses_eagers_layout():
    draw = random.Random(0)
    for _ in range(300):
        shape = [draw.choice((1, 2, 3)) for _ in range(draw.choice((4, 5)))]
        last, dim = [0, *range(2, len(shape)), 1], draw.randrange(len(shape))
        orders = [draw.choice((last, last, draw.sample(last, len(last)))) for _ in range(2)]
        tensors = [torch.empty_permuted([n + 1 for n in shape], order) for order in orders]
        tensors = [torch.empty_permuted(shape, orders[0]), tensors[1][tuple(map(slice, shape))]]
        args = [x.to("meta").as_strided(x.shape, x.stride()) for x in tensors[:1]]
        args.append(meta(2048).as_strided(shape, tensors[1].stride()))
        plan = dispatch.plan_call(OVERRIDES["cat"], (args, dim), TYPICAL_GPUS[90], Mode("force"))
        assert plan.outputs[0].strides == torch.cat(tensors, dim).stride()
