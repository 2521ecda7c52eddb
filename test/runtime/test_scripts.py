"""Calls with gradients, which the launcher repeats without Python.

The stand-in's kernels compute nothing, so values are checked in "eager" mode.
"""

from support import output_of


def test_a_repeated_call_and_its_backward_run_no_python_of_ours(recorded):
    code = """
        import sys
        from torch.nn import functional as F
        ops, x, w = torch.ops.tileops, torch.ones(8, 64), torch.ones(64)
        x, w = x.requires_grad_(), w.requires_grad_()
        fused = tileops.fuse(lambda x, w: F.silu(F.rms_norm(x, [64], w)))
        for call in (ops.mul, lambda x, w: ops.layer_norm(x, [64], w), fused):
            for _ in range(2):
                files, grad = set(), torch.ones(8, 64)
                sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
                torch.autograd.grad(call(x, w), (x, w), grad)
                sys.setprofile(None)
                names = [launch["name"] for launch in driver.launches()]
                assert any("backward" in name for name in names), names
            ours = {name.rpartition("/")[2] for name in files if "torch_tileops/" in name}
            assert ours <= {"fuse.py"}, ours
    """
    output_of(recorded(code))


def test_every_script_gives_what_python_does_on_other_tensors(recorded):
    code = """
        from support import as_tuple
        from support.entries import ENTRIES
        from support.opinfo import maker
        from torch_tileops.runtime.registry import OPS

        def step(entry, seed):
            torch.manual_seed(seed)
            args, kwargs = entry.example(maker("cpu", torch.float32, low=0.5, high=2))
            floats = [x for x in args if torch.is_tensor(x) and x.is_floating_point()]
            inputs = [x.requires_grad_() for x in floats]
            results = [y for y in as_tuple(entry.ours(*args, **kwargs)) if y.requires_grad]
            grads = torch.autograd.grad(results, inputs, [torch.rand_like(y) for y in results])
            return results, grads

        class InPython(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                return func(*args, **(kwargs or {}))

        pure = {op.name for op in OPS.values() if op.gradient and op.gradient.is_pure}
        entries = [entry for entry in ENTRIES if entry.name in pure]
        assert len(entries) > 40
        with tileops.mode("eager"):
            for entry in entries:
                step(entry, 0)
                got = step(entry, 1)
                with InPython():
                    wanted = step(entry, 1)
                assert "tileops::Backward" in got[0][0].grad_fn.name(), entry.name
                assert "tileops::Backward" not in wanted[0][0].grad_fn.name()
                torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=entry.name)
    """
    output_of(recorded(code))


def test_a_script_holds_only_for_calls_like_its_own(recorded):
    code = """
        import pytest, weakref
        from torch.utils.checkpoint import checkpoint
        from torch_tileops.runtime import scripts
        grad = torch.autograd.grad
        a, b = (torch.rand(4, 4, requires_grad=True) for _ in range(2))

        def check(function, **options):
            for _ in range(2):
                results = function(tileops), function(torch)
                ours, eager = (grad(y, (a, b), allow_unused=True, **options) for y in results)
                torch.testing.assert_close(ours, eager)

        with tileops.mode("eager"):
            check(lambda m: m.mul(a, a).sum())  # Then two tensors where it had one.
            check(lambda m: m.mul(a, b).sum())
            check(lambda m: m.mul(a, b.detach()).sum())
            check(lambda m: m.mul(a, b).t().exp().sum())  # A gradient of other strides.
            for number in (2.0, 3.0):
                check(lambda m: m.mul(a, number).sum())
            for i in range(2):
                check(lambda m: m.var_mean(a, 1)[i].sum())
            check(lambda m: grad(m.mul(a, b).exp().sum(), a, create_graph=True)[0].sum())
            check(lambda m: m.mul(a, b), grad_outputs=torch.rand(3, 4, 4), is_grads_batched=True)
            check(lambda m: checkpoint(lambda: m.softmax(a * b, 1)[0, 0], use_reentrant=False))

            y = tileops.exp(a)
            y.sum().backward()
            with pytest.raises(RuntimeError, match="second time"):
                y.sum().backward()
            with pytest.raises(RuntimeError, match="modified by an inplace"):
                tileops.exp(a).add_(1).sum().backward()
            with pytest.raises(RuntimeError, match="size of tensor"):
                tileops.mul(a, b[:3])

            # A graph outlives the cache's entry, and the contexts do not pile up.
            y, storage = tileops.mul(a, 0.5), weakref.ref(y.untyped_storage())
            for number in range(5000):
                tileops.mul(a, number)
            assert storage() is None and len(scripts._contexts) < 4500
            assert grad(y.sum(), a)[0].eq(0.5).all()
    """
    output_of(recorded(code))


def test_layers_that_follow_one_another_are_repeated_too(recorded):
    code = """
        import itertools
        from fuse.test_products import FUNCTIONS, arguments
        from support import as_tuple
        from torch_tileops.layers import chains
        from torch_tileops.runtime.registry import OPS

        class InPython(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                return func(*args, **(kwargs or {}))

        def step(op, given, seed, used):
            torch.manual_seed(seed)
            args = [torch.randn_like(x, device="cpu").requires_grad_(x.requires_grad)
                    if torch.is_tensor(x) else x + seed for x in given]
            results = [y for y in as_tuple(op.overload(*args)) if y.requires_grad]
            inputs = [x for x in args if torch.is_tensor(x) and x.requires_grad]
            seeds = [torch.rand_like(y) for y in results[used]]
            grads = torch.autograd.grad(results[used], inputs, seeds, materialize_grads=True)
            return results, grads

        calls, declare = [], chains.declare

        def noting(label, links, args):
            found = declare(label, links, args)
            calls.append((OPS[found[0].__name__.removesuffix(".default")], args))
            return found

        chains.declare = noting
        for name in ("mlp", "merged mlp", "conv1d", "two blocks", "operands", "results", "gelu"):
            function = FUNCTIONS[name]
            tileops.fuse(function)(*arguments(function, "meta"))
        assert len(calls) >= 7
        with tileops.mode("eager"):
            for (op, given), used in itertools.product(calls, (slice(None), slice(-1, None))):
                for seed in (0, 0, 1):
                    got = step(op, given, seed, used)
                with InPython():
                    wanted = step(op, given, 1, used)
                assert "tileops::Backward" in got[0][0].grad_fn.name(), op.name
                torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    """
    output_of(recorded(code))
