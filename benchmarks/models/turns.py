"""Lets many processes prepare at once, and gives the GPU to one at a time for measuring."""

import contextlib
import multiprocessing
import time
from pathlib import Path

from filelock import FileLock, Timeout

AWAY, WAITING, REHEARSING, COMPILING = range(4)
POLL = 0.02


class Turns:
    """Jobs are timed in the order of their numbers, once none is rehearsing or compiling.

    A step takes up to twice as long while other processes keep the cores busy.
    """

    def __init__(self, count: int, folder: Path) -> None:
        self._states = multiprocessing.RawArray("b", [REHEARSING] * count)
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
        return not {REHEARSING, COMPILING} & set(states) and states.index(WAITING) == job
