"""What one process does: rehearse, wait for the GPU, and time its contenders by turns."""

import copy
import gc
import importlib.util
import statistics
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch._inductor.compile_fx  # Imported once, before the processes are forked.
from torch._dynamo.callback import CallbackTrigger, callback_handler
from torch._dynamo.utils import counters

from ..results import Row
from .contenders import COMPILED, CONTENDERS, Context
from .steps import WORKLOADS
from .turns import COMPILING, Turns
from .workloads import Size, Step

WARM_UPS, STEPS = 3, 5


class Job(NamedTuple):
    number: int
    workload: str
    contenders: Sequence[str]
    tiny: bool
    turns: Turns


def measure(job: Job) -> Iterator[Row]:
    names, compiles = [], job.contenders[0] in COMPILED
    for name in job.contenders:
        if name == "liger" and (job.tiny or not importlib.util.find_spec("liger_kernel")):
            yield {"contender": name, "skipped": "it needs a GPU and liger-kernel"}
            continue
        try:
            size: Size = "tiny" if job.tiny else "rehearsal"
            _round(steps_of(job.workload, ["eager" if compiles else name], size))
            names.append(name)
        except Exception as error:  # The other contenders are still worth timing.
            traceback.print_exc()
            yield {"contender": name, "failed": repr(error)}
        _free_memory()

    if compiles:
        _leave_while_compiling(job)
    else:
        job.turns.take(job.number)
    steps = steps_of(job.workload, names, "tiny" if job.tiny else "full")
    rounds = [_round(steps)]
    if compiles:
        _free_memory()
        job.turns.take(job.number)
    rounds += [_round(steps) for _ in range(WARM_UPS + STEPS - 1)]
    for name in names:
        times, peaks, results = zip(*(turn[name] for turn in rounds[WARM_UPS:]), strict=True)
        row = {"contender": name, "ms": statistics.median(times), "gib": max(peaks)}
        breaks = {"breaks": counters["graph_break"].total()} if compiles else {}
        yield row | breaks | {"result": results[0]}
    del steps
    _free_memory()


def steps_of(name: str, contenders: Sequence[str], size: Size) -> dict[str, tuple[Context, Step]]:
    """Each contender has its own modules, around the same parameters."""
    workload = WORKLOADS[name]
    torch.manual_seed(0)
    with torch.device("cpu" if size == "tiny" else "cuda"):
        original = workload.build(size)

    def step_of(contender: str) -> tuple[Context, Step]:
        model = copy.deepcopy(original, {id(p): p for p in original.parameters()})
        context = CONTENDERS[contender](model)
        with context():
            return context, workload.step(model, size)

    return {contender: step_of(contender) for contender in contenders}


def _round(steps: dict[str, tuple[Context, Step]]) -> dict[str, tuple[float, float, float]]:
    figures = {}
    for name, (context, step) in steps.items():
        with context():
            figures[name] = _timed(step)
    return figures


def _timed(step: Step) -> tuple[float, float, float]:
    """Milliseconds, peak GiB, and the step's result, whose reading waits for the GPU."""
    on_gpu = torch.cuda.is_initialized()
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    result = step().item()
    elapsed = time.perf_counter() - start
    return 1e3 * elapsed, torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0.0, result


def _leave_while_compiling(job: Job) -> None:
    """The GPU is taken when a compile ends, so Inductor's autotuning has it alone too."""
    # Otherwise the backward is compiled while the activations fill the memory.
    torch._functorch.config.force_non_lazy_backward_lowering = True

    graphs = 0

    def on_start(args: Any) -> None:
        nonlocal graphs
        if args.callback_trigger == CallbackTrigger.DYNAMO:
            graphs = counters["stats"]["unique_graphs"]
            job.turns.leave(job.number, COMPILING)

    def on_end(args: Any) -> None:
        if counters["stats"]["unique_graphs"] > graphs:
            job.turns.take(job.number, timing=False)

    callback_handler.register_start_callback(on_start)
    callback_handler.register_end_callback(on_end)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
