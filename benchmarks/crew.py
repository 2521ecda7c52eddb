"""Times many cases in processes that compile side by side, and take turns on the GPU.

A worker holds the GPU while it times a case, and for each trial of a peer's tuning. So no
peer is tuned or timed beside other load, except for the single call that ends another's compile.
"""

import collections
import contextlib
import dataclasses
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import filelock
import torch
import torch._inductor.compile_fx  # Imported once, before the workers are forked.
from torch._inductor.runtime.benchmarking import benchmarker

import torch_tileops as tileops

from . import contenders, kernels, timing
from .case import Case, Ceilings
from .contenders import OURS
from .results import Row

MAX_WORKERS = 14
"""Each keeps a CUDA context and a case's inputs on the card."""
SPARE_CORES = 2
"""A worker that is descheduled while it queues a replay would time the gap."""
PATIENCE = 300
"""Seconds of CPU time that a contender may take to compile. Then its worker is ended."""
ATTEMPTS = 3
"""Of a case. The workers can run each other out of memory."""


class Task(NamedTuple):
    part: str
    case: Case
    peers: tuple[str, ...]
    quick: bool = False


@dataclasses.dataclass
class _Progress:
    """What the parent knows of a task."""

    number: int
    attempts: int = 1
    contender: str | None = None
    """The one that is being compiled, and so is to blame if the worker ends."""
    error: str = f"it crashed, or compiled for more than {PATIENCE} s"
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)


def run(tasks: Sequence[Task], card: Ceilings) -> Iterator[Row]:
    """Starts the tasks in order. Call it before CUDA starts."""
    waiting = collections.deque(map(_Progress, range(len(tasks))))
    count = min(MAX_WORKERS, max(1, len(os.sched_getaffinity(0)) - SPARE_CORES))
    idle: list[Any] = []
    busy: dict[Any, _Progress] = {}
    pipe: Any
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        while waiting or busy:
            while waiting and len(busy) < count:
                pipe = idle.pop() if idle else _hire(cleanup, tasks, card, f"{folder}/gpu")
                busy[pipe] = waiting.popleft()
                pipe.send((busy[pipe].number, busy[pipe].skipped))

            for pipe in wait(list(busy)):
                progress, task = busy[pipe], tasks[busy[pipe].number]
                try:
                    kind, value = pipe.recv()
                except (EOFError, ConnectionError):
                    del busy[pipe]
                    print(f"{task.case.name}, {progress.contender}: {progress.error}", flush=True)
                    if progress.attempts < ATTEMPTS:
                        waiting.append(_next_attempt(progress))
                    else:
                        failure = {"part": task.part, "failed": progress.error}
                        yield kernels.heading(task.case) | failure
                    continue
                if kind == "row":
                    del busy[pipe]
                    idle.append(pipe)
                    yield value | {"part": task.part}
                else:
                    setattr(progress, kind, value)


def _hire(cleanup: contextlib.ExitStack, *job: Any) -> Any:
    pipe, far_end = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_work, args=(*job, far_end))
    process.start()
    far_end.close()
    cleanup.callback(process.join)
    cleanup.callback(process.kill)
    return pipe


def _next_attempt(last: _Progress) -> _Progress:
    """Without the peer that is to blame, if one is."""
    blamed = {last.contender: last.error} if last.contender and last.contender != OURS else {}
    return _Progress(last.number, last.attempts + 1, skipped=last.skipped | blamed)


def _work(tasks: Sequence[Task], card: Ceilings, lock: str, pipe: Connection) -> None:
    gpu = filelock.FileLock(lock)  # Unlike a semaphore, it is released if its holder dies.

    @contextlib.contextmanager
    def turn() -> Iterator[None]:
        with gpu.acquire(poll_interval=0.002):
            yield

    timing.turn = turn
    benchmarker.benchmark_gpu = turn()(benchmarker.benchmark_gpu)  # type: ignore[method-assign]
    torch._inductor.config.compile_threads = 1
    torch.set_num_threads(1)
    try:
        while True:
            number, skipped = pipe.recv()
            task = tasks[number]
            with tileops.mode("force"):
                case = _rehearsed(task, skipped, pipe)
                with turn():
                    peers = [name for name in task.peers if name not in skipped]
                    row = kernels.measure(case, peers, task.quick, card)
                    torch.cuda.empty_cache()
            torch.compiler.reset()
            pipe.send(("row", row | {"skipped": skipped | row["skipped"]}))
    except Exception as error:  # It may have left CUDA unusable, so another worker takes over.
        pipe.send(("error", contenders.reason(error)))


def _rehearsed(task: Task, skipped: dict[str, str], pipe: Connection) -> Case:
    """The case with its peers compiled and tuned. Those that refuse it are added to `skipped`."""
    case, ready = task.case, dict[str, Any]()
    if task.peers == ("eager",):
        return case
    function: Any = None
    with timing.turn():
        inputs = case.inputs("cuda")
        running = contenders.with_backward(lambda *args: function(*args), case, inputs)
        torch.cuda.empty_cache()
    for name in (OURS, *task.peers):
        if name == "eager" or name in skipped:
            continue
        pipe.send(("contender", name))
        signal.setitimer(signal.ITIMER_PROF, PATIENCE)
        try:
            if function := contenders.build(name, case):
                running(*inputs)
                ready[name] = lambda function=function: function
        except torch.OutOfMemoryError:  # The other workers' fault, not the peer's.
            pipe.send(("contender", None))
            raise
        except Exception as error:  # Peers refuse some shapes, each in its own way.
            if name == OURS:
                raise
            skipped[name] = contenders.reason(error)
        torch.cuda.synchronize()
        with timing.turn():  # Freeing disturbs a timing too.
            torch.cuda.empty_cache()
    signal.setitimer(signal.ITIMER_PROF, 0)
    pipe.send(("contender", None))
    return dataclasses.replace(case, peers=ready)
