"""Lets many processes prepare at once, and gives the GPU to one at a time for measuring."""

import contextlib
import multiprocessing
import time
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

AWAY, WAITING, REHEARSING, COMPILING = range(4)
POLL = 0.02


class Turns:
    """Jobs go in the order of their numbers, among those that wait, once none is rehearsing.

    A job that the host's speed bounds also waits until none is compiling.
    """

    def __init__(self, host_bound: Sequence[bool], folder: Path) -> None:
        self._host_bound = host_bound
        self._states = multiprocessing.RawArray("b", [REHEARSING] * len(host_bound))
        self._path = folder / "gpu.lock"
        self._lock: FileLock | None = None

    def take(self, job: int, timing: bool = True) -> None:
        self.leave(job, WAITING)
        lock = FileLock(self._path)
        while not self._lock:
            if self._is_next(job) if timing else REHEARSING not in self._states[:]:
                with contextlib.suppress(Timeout):
                    lock.acquire(blocking=False)
                    self._lock = lock
            time.sleep(POLL)
        self._states[job] = AWAY

    def leave(self, job: int, state: int = AWAY) -> None:
        self._states[job] = state
        if self._lock:
            self._lock.release()
            self._lock = None

    def _is_next(self, job: int) -> bool:
        states = self._states[:]
        ready = [
            other
            for other, state in enumerate(states)
            if state == WAITING and not (self._host_bound[other] and COMPILING in states)
        ]
        return REHEARSING not in states and ready[:1] == [job]
