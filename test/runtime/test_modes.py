"""`mode`, `explain`, `stats`, the log, and what importing does."""

import logging

import pytest
import torch

import torch_tileops as tileops
from support import meta, run_python, start_python
from torch_tileops.runtime import modes


def test_force_raises_the_reason_and_the_mode_is_restored():
    x = torch.ones(3)
    with pytest.raises(tileops.Declined, match="on cpu"), tileops.mode("force"):
        tileops.sum(x)
    assert tileops.sum(x) == 3


def test_blocks_may_end_out_of_order():
    first, second = tileops.mode("force"), tileops.mode("eager")
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert modes.current.name == "eager"
    second.__exit__(None, None, None)
    assert modes.current.name == "auto"


def test_unknown_names_list_the_valid_ones():
    with pytest.raises(ValueError, match="auto, force, eager"):
        tileops.mode("fast")
    with pytest.raises(ValueError, match="xcta"):
        tileops.mode("force", route="shortcut")
    with pytest.raises(ValueError, match="var_mean"):
        tileops.explain("median", meta(4))
    with pytest.raises(ValueError, match="sm_90"):
        tileops.explain("sum", meta(4), arch="hopper")


@pytest.mark.parametrize(
    ("variable", "valid"), [("TILEOPS_MODE", "auto, force, eager"), ("TILEOPS_LOG", "0, 1")]
)
def test_a_bad_variable_lists_the_valid_values(variable, valid):
    process = start_python("import torch_tileops", **{variable: "yes"})
    assert f"{variable} must be one of {valid}" in process.communicate()[0]
    assert process.returncode == 1


def test_explain_plans_without_running():
    before = tileops.stats()
    served = tileops.explain("sum", meta(1, 2**20), [1], arch="sm_90")
    assert (served.route, served.reason) == ("xcta", None) and "tileops_sum_xcta" in repr(served)
    declined = tileops.explain("sum", meta(4, dtype=torch.float64), arch="sm_90")
    assert declined.route is None and "float64" in declined.reason
    with pytest.raises(ValueError, match="runs no kernel"):
        declined.ptx()
    assert tileops.stats() == before


def test_explain_follows_the_mode():
    x = meta(1, 2**20)
    with tileops.mode("force", route="row"):
        assert tileops.explain("sum", x, 1, arch="sm_90").route == "row"
    with tileops.mode("eager"):
        assert tileops.explain("sum", x, 1, arch="sm_90").reason == "the mode is 'eager'"


def test_stats_count_per_op():
    before = tileops.stats()
    tileops.amin(torch.ones(3, dtype=torch.float64))
    after = tileops.stats()
    assert after.declines == before.declines + 1
    assert (after["amin"].declines, after["sum"]) == (before["amin"].declines + 1, before["sum"])


def test_the_log_has_each_key_once(caplog):
    with caplog.at_level(logging.INFO, "torch_tileops"):
        for _ in range(2):
            tileops.sum(torch.ones(7, 11), 1)
    (line,) = caplog.messages
    assert "tileops.sum(torch.float32[7, 11]" in line and "declined: the tensors are on" in line


def test_importing_starts_nothing_and_survives_a_fork():
    output = run_python(
        """
        import re, sys, torch, torch_tileops as tileops
        assert not torch.cuda.is_initialized()
        assert not {"cutlass", "torch._dynamo", "transformers"} & set(sys.modules)
        assert not [name for name in sys.modules if re.match(r"torch_tileops.*planner", name)]
        device = "cuda" if torch.cuda.device_count() else "cpu"
        total = lambda batch: tileops.sum(torch.tensor(batch, device=device)).item()
        loader = torch.utils.data.DataLoader([1.0, 2.0], 2, num_workers=1, collate_fn=total)
        assert list(loader) == [3]
        """,
        TILEOPS_LOG=1,
    )
    assert "tileops.sum(" in output
