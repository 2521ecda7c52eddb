"""Lets many processes prepare at once, and gives the GPU to one at a time for measuring."""

import multiprocessing
import time
from pathlib import Path

from filelock import FileLock

AWAY, WAITING, REHEARSING = range(3)
POLL = 0.01


class Turns:
    """Jobs go in the order of their numbers, among those that wait, once none is rehearsing."""

    def __init__(self, jobs: int, folder: Path) -> None:
        self.states = multiprocessing.RawArray("b", [REHEARSING] * jobs)
        self._path = folder / "gpu.lock"
        self._lock: FileLock | None = None

    def take(self, job: int) -> None:
        if self._lock:
            return
        self.states[job] = WAITING
        lock = FileLock(self._path, thread_local=False)
        while not self._lock:
            try:
                if REHEARSING not in self.states[:] and WAITING not in self.states[:job]:
                    lock.acquire(blocking=False)
                    self._lock = lock
                    continue
            except TimeoutError:
                pass
            time.sleep(POLL)
        self.states[job] = AWAY

    def leave(self, job: int) -> None:
        self.states[job] = AWAY
        if self._lock:
            self._lock.release()
            self._lock = None
