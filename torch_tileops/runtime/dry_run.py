"""A run in which every call is planned and then left to eager, to learn the kernels it needs."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from .geometry import Gpu
from .plan import Decline, KernelSpec, Plan

NOTED = Decline("this is a dry run, which notes the call's kernels and runs none")

_thread = threading.local()


class DryRun:
    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self.gpus = gpus
        """Those to plan for. If there are none, a call is planned for the GPU that it runs on."""
        self.kernels: set[tuple[KernelSpec, int]] = set()
        """Each with its architecture."""

    def note(self, plan_for: Callable[[Gpu], Plan | Decline], own: Gpu) -> Decline:
        """Plan a call that runs on `own`. Gives `NOTED`, unless it is declined on every GPU."""
        declines, gpus = [], self.gpus or [own]
        for gpu in gpus:
            with unseen():
                answer = plan_for(gpu)
            if isinstance(answer, Plan):
                self.kernels.update([(launch.kernel, gpu.arch) for launch in answer.launches])
            else:
                declines.append(answer)
        return declines[0] if len(declines) == len(gpus) else NOTED


current: DryRun | None = None
"""Once set, it lasts as long as the process."""


def is_unseen() -> bool:
    return getattr(_thread, "is_unseen", False)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """This thread's calls are not planned, since a real run would launch no kernel for them.

    They are the eager ops that stand for a kernel, and those that the tracer tries on the CPU.
    Where the launcher serves the CPU, planning one of the latter would trace again without end.
    """
    before, _thread.is_unseen = is_unseen(), True
    try:
        yield
    finally:
        _thread.is_unseen = before
