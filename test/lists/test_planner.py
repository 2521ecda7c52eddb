"""The lists' formulas, plans and launches. None of this needs a GPU."""

import pytest
import torch

import torch_tileops as tileops
from support import meta, output_of
from support.accuracy import assert_accurate
from support.ptx import instructions, ptx_of
from torch_tileops.integrations.overrides import OVERRIDES
from torch_tileops.lists import library
from torch_tileops.lists.params import capacity
from torch_tileops.runtime import dispatch
from torch_tileops.runtime.geometry import TYPICAL_GPUS

NUMBERS = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.1, "eps": 1e-8}


def step(params, grads=None, steps=None, **options):
    steps = steps or [meta(dtype=torch.float32) for _ in params]
    options = NUMBERS | {"amsgrad": False, "maximize": False} | options
    torch._fused_adamw_(params, grads or params, params, params, [], steps, **options)


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_the_formula_is_as_accurate_as_pytorchs(name, flag):
    names = "param", "grad", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
    state = dict(zip(names, [*torch.randn(3, 999), *torch.rand(2, 999)], strict=True))
    values = {"grad_scale": torch.tensor(3.0), "found_inf": torch.tensor(0.0)}

    def theirs(dtype):
        lists = [[x.to(dtype, copy=True)] for x in state.values()]
        options = NUMBERS | values | {"amsgrad": True, "maximize": flag}
        getattr(torch, f"_fused_{name}_")(*lists, [torch.tensor(2.0)], **options)
        return [x for (x,) in lists]

    values |= {"step": torch.tensor(2.0)}
    numbers = {key: torch.tensor(x, dtype=torch.float64) for key, x in NUMBERS.items()}
    ours = library.adam(**state, **values, **numbers, decoupled=name == "adamw", maximize=flag)
    del values["step"]
    assert_accurate([ours[key] for key in names], theirs(torch.float32), theirs(torch.float64))


def test_ctas_cover_every_tensor_and_a_launch_takes_a_table_of_them():
    lengths = [i * 997 % 9000 for i in range(400)]
    args = [meta(n) for n in lengths], meta()
    plan = dispatch.plan_call(OVERRIDES["_foreach_mul_.Tensor"], args, TYPICAL_GPUS[90])
    assert len(plan.launches) == -(-399 // capacity(1))
    found = []
    for launch in plan.launches:
        unit, table = launch.kernel.config.unit, launch.params[-1]
        firsts = [*table[::3], launch.grid]
        for first, end, length in zip(firsts, firsts[1:], table[1::3], strict=False):
            if first < launch.grid:
                assert end - first == -(-length // (launch.block * unit.units_per_thread * 8))
                found.append(length)
    assert found == lengths[1:]


def test_only_lists_that_are_written_at_unlike_alignments_lose_their_vectors():
    aligned, shifted = [meta(4096)], [meta(4096, offset=1)]
    for params, grads in ((aligned, aligned), (shifted, shifted), (aligned, shifted)):
        assert "st.global.v4" in instructions(ptx_of(step, params, grads), "st.global")
    scale = meta(dtype=torch.float32)
    assert "v4" not in instructions(ptx_of(step, aligned, shifted, grad_scale=scale), "st.global")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (([meta(8, 8)[:, :4]],), "dense"),
        (([meta(8, 8)], [meta(8, 8).t()]), "strides"),
        (([meta(8), meta(8, dtype=torch.float32)],), "all bfloat16"),
        (([meta(8, dtype=torch.float64)],), "float32"),
        (([meta(8)], None, [torch.ones(())]), "on the GPU"),
    ],
)
def test_what_aten_rejects_or_takes_one_by_one_is_declined(args, words):
    op = OVERRIDES["_fused_adamw_"]
    params, grads, steps = (*args, None, None)[:3]
    steps = steps or [meta(dtype=torch.float32) for _ in params]
    call = params, grads or params, params, params, [], steps, *NUMBERS.values(), False, False
    assert words in dispatch.plan_call(op, (*call, None, None), TYPICAL_GPUS[90]).reason


def test_explain_takes_a_foreach_op():
    assert tileops.explain(torch._foreach_norm, [meta(9)], arch="sm_90").route == "list"


def test_new_gradients_and_a_new_learning_rate_need_no_new_plan(recorded):
    code = """
        from torch_tileops.runtime import dispatch
        params = [torch.ones(n) for n in range(1, 101)]
        optimizer, plans, plan = torch.optim.AdamW(params, fused=True), [], dispatch.words_for
        dispatch.words_for = lambda op, args: plans.append(op.name) or plan(op, args)
        tileops.enable("lists")
        for step in range(3):
            grads = [torch.ones_like(p) for p in params]
            for p, grad in zip(params, grads):
                p.grad = grad
            norms = torch._foreach_norm(grads)
            assert [x.shape for x in norms] == [()] * 100
            torch._foreach_mul_(grads, norms[0])
            assert {grad._version for grad in grads} == {1}
            optimizer.param_groups[0]["lr"] /= 2
            optimizer.step()
            assert len(driver.launches()) == 5
        assert plans == ["foreach_norm", "foreach_mul", "adamw"], plans
    """
    output_of(recorded(code))
