"""`tileops.pointwise`: what it fuses, its gradients, tracing, and what it refuses."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import torch_tileops as tileops
from support import as_tuple
from support.accuracy import assert_accurate, assert_same, to_float64
from torch_tileops.elementwise.ops import CALLS
from torch_tileops.expr.evaluate import evaluate
from torch_tileops.expr.graph import parse
from torch_tileops.runtime.explanation import first_op


def chain(x, y):
    return torch.tanh(x * y + 0.5) * torch.sigmoid(y) - x


def accumulate(x, y):
    total = x * 2
    total += y
    total *= y
    return total


FUNCTIONS = {
    "chain": chain,
    "operators": lambda x, y: (1 - x) / y + 2 / x - (-y) * abs(x - 1),
    "powers": lambda x, y: x**2 + y**-0.5 + x**1.7 + 2**y + x**y + y**0,
    "functions": lambda x, y: x.exp().log() + torch.sqrt(y) * torch.rsqrt(x) + x.sin() * y.cos(),
    "extras": lambda x, y: x.log2() * torch.log10(y) + (x / 2).tan() + y.reciprocal().square(),
    "relu": lambda x, y: functional.relu(x - y) ** 2,
    "activations": lambda x, y: functional.silu(x) + functional.gelu(y, approximate="tanh"),
    "choices": lambda x, y: torch.where((x > y) & ~(x >= 1.5) | (y == 1), x * y, 0.25),
    "casts": lambda x, y: (x.float() * y.double()).to(x.dtype) + (x > 1).type_as(y),
    "scaled": lambda x, y: torch.add(x, y, alpha=3) * torch.sub(x, other=y, alpha=0.5),
    "several": lambda x, y: (x + y, x * y, x < y),
    "in place": accumulate,
}


def draw(*shape, device, dtype=torch.float32):
    return (torch.rand(shape, device=device) * 1.5 + 0.5).to(dtype).requires_grad_()


def with_gradients(function, *args):
    results = as_tuple(function(*args))
    outputs = [y for y in results if y.requires_grad]
    weights = [(torch.arange(y.numel()) % 7 - 3).view(y.shape).to(y) for y in outputs]
    inputs = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    return *results, *torch.autograd.grad(outputs, inputs, weights)


def check(function, *args):
    assert_accurate(
        with_gradients(tileops.pointwise(function), *args),
        with_gradients(function, *args),
        with_gradients(function, *to_float64(args)),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward_and_backward_are_one_kernel_each(name, dtype, gpu):
    before = tileops.stats().launches
    check(FUNCTIONS[name], *[draw(64, 48, device=gpu, dtype=dtype) for _ in range(2)])
    assert tileops.stats().launches == before + 2


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derived_gradients_agree_with_finite_differences(name):
    def fused(*args):
        return as_tuple(tileops.pointwise(FUNCTIONS[name])(*args))[:2]

    args = [draw(*shape, device="cpu", dtype=torch.float64) for shape in ((2, 3), (3,))]
    tolerance = {"eps": 1e-3, "atol": 1e-3} if name == "casts" else {}
    assert torch.autograd.gradcheck(fused, args, **tolerance)
    assert torch.autograd.gradgradcheck(fused, args, **tolerance)


def test_inputs_may_broadcast_and_differ_in_dtype(device):
    x, bias = draw(64, 48, device=device), draw(48, device=device, dtype=torch.bfloat16)
    scale = draw(device=device)
    check(lambda x, bias, scale, shift: (x + bias) * scale - shift, x, bias, scale, 0.25)


def test_results_may_differ_in_shape_and_layout(device):
    def function(x, y):
        return x * y, torch.exp(y), y + x

    x, y = draw(48, 64, device=device).t(), draw(64, 1, device=device)
    check(function, x, y)
    ours, eager = tileops.pointwise(function)(x, y), function(x, y)
    assert [z.stride()[0] for z in ours] == [z.stride()[0] for z in eager]


def test_an_argument_may_lend_only_its_dtype(device):
    x, y = draw(4, 8, device=device, dtype=torch.float16), draw(8, device=device)
    assert_same(tileops.pointwise(lambda x, y: y.to(x.dtype))(x, y), y.half())


def test_our_functions_take_numbers_and_keywords_while_tracing(device):
    def function(lib):
        return lambda x, s: lib.where(lib.lt(x, s), lib.sub(2, x, alpha=s), lib.div(s, other=x))

    x = torch.randn(64, device=device)
    torch.testing.assert_close(
        tileops.pointwise(function(tileops))(x, 0.5), function(torch)(x, 0.5)
    )


def test_an_unused_result_sends_no_gradient(device):
    x, y = torch.zeros(8, device=device, requires_grad=True), torch.ones(8, device=device)
    double, _, constant = tileops.pointwise(lambda x, y: (2 * x, torch.log(x), y + 1))(x, y)
    assert torch.autograd.grad(double.sum(), x)[0].tolist() == [2] * 8
    assert not constant.requires_grad


def test_results_are_the_plain_functions_in_its_container(device):
    x = draw(8, device=device)
    results = tileops.pointwise(lambda x: [x, x.clone(), -x, -x])(x)
    assert type(results) is list and results[0] is x and len({y.data_ptr() for y in results}) == 4
    assert torch.autograd.grad(sum(results[:3]).sum(), x)[0].tolist() == [1] * 8
    assert type(tileops.pointwise(lambda x: (x + 1,))(x)) is tuple


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.float32], ids=str)
def test_integer_operators_follow_eager(dtype, device):
    def function(a, b):
        return a // b, a % b, torch.div(a, b, rounding_mode="trunc"), (a * a * a) // 3, a**3 - b

    a = torch.randint(-100, 100, (512,), device=device).to(dtype)
    b = (torch.randint(-5, 5, (512,), device=device) * 2 + 1).to(dtype)
    assert_same(tileops.pointwise(function)(a, b), function(a, b))


def test_numbers_are_run_time_values_and_strings_select_a_trace(gpu):
    @tileops.pointwise
    def blend(x, weight, steps=2, form="none"):
        return tileops.gelu(x, form) * (1 - weight / steps)

    x = torch.randn(64, device=gpu)
    blend(x, 0.5, 4)
    compiles = tileops.stats().compiles
    torch.testing.assert_close(blend(x, 0.1, 5), functional.gelu(x) * 0.98)
    assert tileops.stats().compiles == compiles
    expected = functional.gelu(x, approximate="tanh") * 0.75
    torch.testing.assert_close(blend(x, form="tanh", weight=0.5), expected)


def test_constants_that_compare_equal_get_their_own_kernels(device):
    x = torch.ones(8, dtype=torch.int32, device=device)
    for constant in (1, 1.0, True, 0.0, -0.0, math.inf):
        ours = tileops.pointwise(lambda x, constant=constant: 1 / (x * constant) + x * constant)(x)
        assert_same(ours, 1 / (x * constant) + x * constant)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_precise_ops_keep_their_bits_beside_a_fast_one(dtype, gpu):
    ops = (tileops.fast_exp, tileops.log, tileops.sqrt, tileops.sin, tileops.cos, tileops.tanh)
    x = (torch.arange(2**14, device=gpu) * 262139).int().view(torch.float32).to(dtype)
    assert_same(tileops.pointwise(lambda x: [op(x) for op in ops])(x), [op(x) for op in ops])


def test_a_comparison_sees_the_rounded_value(device):
    x, y = torch.randn(2, 4096, dtype=torch.bfloat16, device=device)
    assert tileops.pointwise(lambda x, y, product: x * y == product)(x, y, x * y).all()


def test_one_fused_function_can_call_another(device):
    inner = tileops.pointwise(chain)
    x, y = torch.randn(2, 64, device=device)
    outer = tileops.pointwise(lambda x, y: tileops.swiglu(inner(x, y), tileops.cast(y, torch.half)))
    torch.testing.assert_close(outer(x, y), functional.silu(chain(x, y)) * y.half())


@pytest.mark.cuda
def test_autocast_widens_what_it_widens_in_eager(gpu):
    def function(x):
        return torch.exp(x) + 1, torch.sin(x), 1 / x

    x = draw(64, device=gpu, dtype=torch.bfloat16)
    with torch.autocast("cuda"):
        torch.testing.assert_close(tileops.pointwise(function)(x), function(x))


def test_it_compiles_whole_and_once_for_all_sizes_and_floats(device):
    def function(x, y, scale):
        return tileops.fast_exp(x * scale) + y, x > y

    fused = tileops.pointwise(function)
    for target in (fused, lambda *args: fused(*args), lambda x, y, s: tileops.mul(x, s) + y):
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(target, backend=counter, fullgraph=True, dynamic=True)
        for length, scale in ((7, 0.5), (16, 0.25), (33, 1.5)):
            args = draw(5, length, device=device), draw(length, device=device), scale
            torch.testing.assert_close(
                with_gradients(compiled, *args), with_gradients(target, *args)
            )
        assert counter.frame_count == 1


def test_each_function_has_its_own_allowance_of_compiles(device):
    counter, x = CompileCounterWithBackend("eager"), torch.randn(8, device=device)
    for constant in range(10):  # More than Dynamo allows for one function.
        fused = tileops.pointwise(lambda x, y, constant=constant: chain(x, y) + constant)
        torch.compile(fused, backend=counter, fullgraph=True)(x, x)
    assert counter.frame_count == 10


def test_threads_may_make_the_first_call_together(device):
    fused, x = tileops.pointwise(lambda x: x * 0.123 + 4), torch.randn(64, device=device)
    with ThreadPoolExecutor(8) as pool:
        for result in pool.map(fused, [x] * 32):
            assert_same(result, x * 0.123 + 4)


def test_an_op_leads_to_its_expression():
    x, y = torch.randn(2, 8)
    op, args = first_op(lambda: tileops.pointwise(chain)(x, y))
    expression, operands = CALLS[op.overload_name](*args)
    assert parse(expression.text) == expression
    assert_same(evaluate(expression, operands), chain(x, y))


def test_a_function_may_be_decorated_while_compiling():
    compiled = torch.compile(
        lambda x: tileops.pointwise(lambda z: z * 2)(x), backend="aot_eager", fullgraph=True
    )
    assert compiled(torch.ones(2)).tolist() == [2, 2]


def test_a_first_call_may_come_without_gradients(device):
    fused, x = tileops.pointwise(lambda x: x * x), draw(8, device=device)
    with torch.inference_mode():
        fused(x)
    assert_same(torch.autograd.grad(fused(x).sum(), x), 2 * x)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: torch.cumsum(x, 0), "cumsum"),
        (lambda x: x.sum(), "sum"),
        (lambda x: tileops.amax(x), "amax"),
        (lambda x: functional.softmax(x, 0), "softmax"),
        (lambda x: torch.cat([x, x]), "cat"),
        (lambda x: x[:, None] @ x[None], "a matrix product"),
        (lambda x: x[0] * 2, "getitem"),
        (lambda x: x.add_(1), "in-place add"),
        (lambda x: x.__iadd__(1), "in-place add"),
        (lambda x: x if x > 0 else -x, "branch"),
        (lambda x: math.exp(x), "Python number"),
        (lambda x: x.to("meta"), "move to the device"),
        (lambda x: torch.exp(x, out=x), "exp with out="),
        (lambda x: 3.0, "a result that is not a tensor"),
    ],
)
def test_what_cannot_be_fused_is_named(function, named):
    with pytest.raises(TypeError, match=f"tileops.pointwise cannot fuse .*{named}"):
        tileops.pointwise(function)(torch.ones(4))
