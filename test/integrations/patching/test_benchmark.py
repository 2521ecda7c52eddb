"""The dry run of `python -m benchmarks models`."""

import json
import math

from support import run_python


def test_the_contenders_take_turns_and_agree(tmp_path):
    path = tmp_path / "results.json"
    arguments = ["models", "--tiny", "--only", "^(gpt2|lora) (eager|patch|enable)$", "--json"]
    code = f"""
        import gc, runpy, sys
        gc.disable()
        from benchmarks.models import curve, measuring
        gc.freeze()  # The jobs collect often, and need not go through all that is imported.
        measuring.WARM_UPS, measuring.STEPS = 1, 2
        sys.argv[1:] = {[*arguments, str(path)]}
        runpy.run_module("benchmarks", run_name="__main__")
    """
    assert "(target 0.65)" in run_python(code, CUDA_VISIBLE_DEVICES="")
    rows = [row for row in json.loads(path.read_text()) if row["part"] == "models"]
    losses = {(row["workload"], row["contender"]): row["result"] for row in rows}
    assert len(losses) == 5
    for (workload, _), loss in losses.items():
        assert math.isclose(loss, losses[workload, "eager"], rel_tol=1e-3)
