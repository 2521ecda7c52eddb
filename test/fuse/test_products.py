"""Functions with matrix products: their values and gradients, and the kernels that they become."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import torch_tileops as tileops
from fuzz.guards import Planning
from support.fused import check_fused, with_gradients
from torch_tileops.runtime.geometry import TYPICAL_GPUS

B, T, K, N = 3, 50, 72, 136


def mlp(x, gate, up, down, residual):
    return residual + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def merged_mlp(x, both, b2, down):
    gate, up = F.linear(x, both, b2).chunk(2, -1)
    return F.linear(F.gelu(gate, approximate="tanh") * up, down)


def conv1d(x, wt, b, y):
    return y + torch.addmm(b, x.view(-1, x.shape[-1]), wt).view(y.shape)


def two_blocks(x, w, down, up):
    h = x + F.linear(F.linear(x, w).relu(), down)
    return h + F.linear(F.linear(h, up).tanh(), down), h


def without_gradient(x, w, up):
    with torch.no_grad():
        teacher = F.linear(x, up)
    return F.linear(x, w) * teacher


def in_place(x, w, b):
    y = F.linear(x, w)
    y += b
    return y.relu_()


FUNCTIONS = {
    "plain": lambda x, w, b: F.linear(x, w, b),
    "gelu": lambda x, w, b: F.gelu(F.linear(x, w, b)),
    "tanh gelu": lambda x, w, b: F.gelu(F.linear(x, w, b), approximate="tanh"),
    "sigmoid": lambda x, w: F.linear(x, w).sigmoid(),
    "mlp": mlp,
    "merged mlp": merged_mlp,
    "conv1d": conv1d,
    "two blocks": two_blocks,
    "operands": lambda x, w, r, b, y, s, c: F.linear(x, w) * r / (b.abs() + 1) + y * s - c,
    "mask": lambda x, w, y: F.linear(x, w).masked_fill(y > 0, -2),
    "results": lambda x, w: ((z := F.linear(x, w)), F.silu(z), z.float() * 2, z > 0),
    "three products": lambda x, w, up, gate: (x @ w.T, 2 * F.linear(x, up), x @ gate.t() + 1),
    "sum of three": lambda x, w, up, gate: (x @ w.T) * F.linear(x, up) + F.linear(x, gate),
    "mm": lambda x, wt: torch.mm(x[0], wt).square(),
    "scaled addmm": lambda x, wt, y: torch.addmm(y[0], x[0], wt, beta=0.5, alpha=2),
    "transposed input": lambda x, y: (x[0].T @ y[0]).tanh(),
    "vector": lambda v, w: F.silu(F.linear(v, w)),
    "norm first": lambda x, w: F.gelu(F.linear(F.rms_norm(x, (K,)), w)),
    "norm after": lambda x, w, y: F.layer_norm(y + F.linear(x, w), (N,)),
    "for each sample": lambda x, w, m, y: y + m * F.linear(x, w),
    "computed weight": lambda x, w, up: F.linear(x, w + 0.5 * up).relu(),
    "no gradient": without_gradient,
    "in place": in_place,
}
SHAPES = {
    "x": (B, T, K),
    "v": (K,),
    "residual": (B, T, K),
    "y": (B, T, N),
    "w": (N, K),
    "gate": (N, K),
    "up": (N, K),
    "both": (2 * N, K),
    "wt": (K, N),
    "down": (K, N),
    "b": (N,),
    "b2": (2 * N,),
    "r": (B, T, 1),
    "m": (B, 1, N),
    "s": (),
}


def arguments(function, device, dtype=torch.bfloat16, shapes=SHAPES, grad=True):
    def draw(name):
        x = torch.randn(shapes[name], device=device) / (1 if name in "x y r s" else 8)
        return x.to(dtype).requires_grad_(grad)

    code = function.__code__
    return [1.5 if name == "c" else draw(name) for name in code.co_varnames[: code.co_argcount]]


def launches(function, *args, backward=False, arch=90):
    """The products among the kernels of a call on meta tensors, and the others."""
    with tileops.mode("force"), Planning(TYPICAL_GPUS[arch]) as planning:
        results = tree_leaves(tileops.fuse(function)(*args))
        if backward:
            planning.launched.clear()
            torch.autograd.backward(results, [torch.empty_like(y) for y in results])
    products = [x for x in planning.launched if x.module.endswith(("wgmma", "wmma"))]
    return products, [x for x in planning.launched if x not in products]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_as_accurate_as_eagers(name, graphs):
    check_fused(FUNCTIONS[name], *arguments(FUNCTIONS[name], graphs))
    with torch.no_grad():
        check_fused(FUNCTIONS[name], *arguments(FUNCTIONS[name], graphs, grad=False))


EPILOGUES = [FUNCTIONS[name] for name in ("merged mlp", "operands", "mask", "results")]


@pytest.mark.parametrize("function", EPILOGUES, ids=["gate", "operands", "mask", "results"])
@pytest.mark.parametrize(
    ("route", "tokens", "k", "n"),
    [
        ("wmma", 50, 72, 136),
        ("wmma", 7, 1501, 35),
        ("wgmma", 1400, 72, 2056),
        ("wgmma", 50, 72, 131),
        ("skinny", 3, 2056, 136),
    ],
)
def test_every_route_evaluates_the_same_epilogues(function, route, tokens, k, n, gpu):
    sizes = {T: tokens, K: k, N: n, 2 * N: 2 * n}
    shapes = {name: [sizes.get(size, size) for size in own] for name, own in SHAPES.items()}
    with tileops.mode("force", route=route), torch.no_grad():
        check_fused(function, *arguments(function, gpu, torch.float16, shapes, grad=False))


@pytest.mark.parametrize("wanted", range(5))
def test_each_argument_of_an_mlp_may_be_the_only_one_with_a_gradient(wanted, graphs):
    args = arguments(mlp, graphs, grad=False)
    args[wanted].requires_grad_()
    check_fused(mlp, *args)


LARGE = {
    name: [{T: 2048, K: 1024, N: 3072, 2 * N: 6144}.get(n, n) for n in own]
    for name, own in SHAPES.items()
}


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("function", [mlp, merged_mlp])
def test_an_mlp_is_two_kernels_forward(function, arch):
    for grad in (False, True):
        products, others = launches(
            function, *arguments(function, "meta", shapes=LARGE, grad=grad), arch=arch
        )
        assert [x.config.epilogue.products for x in products] == [2, 1] and not others


def test_the_backward_of_an_mlp_is_six_products_and_no_other_pass():
    products, others = launches(mlp, *arguments(mlp, "meta", shapes=LARGE), backward=True)
    assert len(products) == 6 and all(x.name.endswith("merge") for x in others)
    steps = [node.op for node in products[1].config.epilogue.formula.expression.nodes]
    assert "silu_backward" in steps


def saved_bytes(function, args):
    sizes = {}

    def note(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    function(*args)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        function(*args)
    return sum(sizes.values())


@pytest.mark.parametrize("name", ["mlp", "merged mlp", "two blocks", "gelu", "sigmoid", "conv1d"])
def test_no_more_is_saved_than_in_eager(name, graphs):
    function = FUNCTIONS[name]
    args = arguments(function, graphs)
    assert 0 < saved_bytes(tileops.fuse(function), args) <= saved_bytes(function, args)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_auto_takes_an_epilogue_where_it_beats_cublas_and_a_second_kernel(arch):
    function = FUNCTIONS["tanh gelu"]
    args = arguments(function, "meta", shapes=LARGE)
    found = tileops.explain(tileops.fuse(function), *args, arch=arch)
    assert found.route == "wgmma" if arch == "sm_90" else "cuBLAS" in found.reason


def test_float32_products_go_to_cublas_and_keep_their_fused_steps(graphs):
    with tileops.mode("auto"):
        check_fused(mlp, *arguments(mlp, graphs, torch.float32), slack=8)


def test_an_mlp_can_be_differentiated_twice(graphs):
    args = arguments(mlp, graphs, torch.float32)
    found = []
    with tileops.mode("auto"):
        for function in (tileops.fuse(mlp), mlp):
            first = torch.autograd.grad(function(*args).square().sum(), args, create_graph=True)
            found.append(torch.autograd.grad(sum(x.square().mean() for x in first), args))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_transforms_see_through_an_mlp(graphs):
    x, *rest = arguments(mlp, graphs, torch.float32, grad=False)
    found = []
    with tileops.mode("auto"):
        for function in (tileops.fuse(mlp), mlp):

            def loss(x, function=function):
                return function(x, *rest).square().mean()

            jvp = torch.func.jvp(loss, (x,), (x,))
            found.append((torch.func.grad(loss)(x), jvp, torch.vmap(loss)(torch.stack([x, -x]))))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_a_module_with_linear_layers_is_fused_and_counts_its_flops(graphs):
    layers = torch.nn.Linear(K, N), torch.nn.GELU(), torch.nn.Linear(N, K)
    module = torch.nn.Sequential(*layers).to(graphs, torch.bfloat16)
    (x,) = arguments(lambda x: x, graphs)
    counts = []
    # The counter puts hooks on modules, which are then not fused.
    fused = tileops.fuse(lambda x, a, b, c, d: F.linear(F.gelu(F.linear(x, a, b)), c, d))
    for function in (lambda x: fused(x, *module.parameters()), module):
        with FlopCounterMode(display=False) as counter:
            function(x).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]
    assert tileops.explain(tileops.fuse(lambda x: module(x)), x, arch="sm_90").route


@pytest.mark.cuda
def test_under_autocast_float32_weights_reach_the_kernels(gpu):
    args = arguments(mlp, gpu, torch.float32)
    with torch.autocast("cuda", torch.bfloat16):
        ours, eager = with_gradients(tileops.fuse(mlp), *args), with_gradients(mlp, *args)
    for got, wanted in zip(ours, eager, strict=True):
        assert got.dtype == wanted.dtype and (got - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w, b: F.linear(x, w.T).relu(),
        lambda x, w, b: F.linear(x, w.half()).relu(),
        lambda x, w, b: F.linear(x, w, b[:8]).relu(),
        lambda x, w, b: torch.mm(x, w.T).relu(),
        lambda x, w, b: F.linear(x, w) + x,
    ],
)
def test_bad_shapes_and_dtypes_get_eagers_error(call, graphs):
    args = arguments(call, graphs)
    with pytest.raises(RuntimeError) as eager:
        call(*args)
    with pytest.raises(RuntimeError) as ours:
        tileops.fuse(call)(*args)
    assert str(ours.value) == str(eager.value)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", [F.gelu, F.silu], ids=lambda f: f.__name__)
def test_an_epilogues_short_formula_is_good_to_one_rounding(activation, dtype, graphs):
    """An identity passes each value through a product, and its gradient through another."""
    x = torch.linspace(-9, 9, 64 * 256).view(-1, 64).to(graphs, dtype).requires_grad_()
    one = torch.eye(64, device=graphs, dtype=dtype)
    y = tileops.fuse(lambda x, one: F.linear(activation(F.linear(x, one)), one))(x, one)
    exact = activation(wide := x.detach().double().requires_grad_())
    ours = y, *torch.autograd.grad(y, x, torch.ones_like(y))
    for got, wanted in zip(ours, (exact, *torch.autograd.grad(exact.sum(), wide)), strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=torch.finfo(dtype).eps, atol=2e-6)
