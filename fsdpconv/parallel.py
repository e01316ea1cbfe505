"""Work on a thread pool, with progress and prompt stopping."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, ThreadPoolExecutor, wait
from typing import TypeVar

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all, from any thread."""

ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
"""Those that a scheduler or a closed terminal sends. They end a job as Ctrl-C does."""
_SIGN_OF_COLD_CACHE = 32 << 20


def _bytes_from_disk() -> int:
    """That this process has read, not counting those that were cached. Only Linux tells."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


class ThreadPool:
    def __init__(self, threads: int | None, progress: Progress | None = None, *, remote: bool = False) -> None:
        self._threads, self.chosen_by_default, self.is_remote = threads, threads is None, remote
        self._progress, self._lock = progress, threading.Lock()
        self._done = self._total = 0
        self._stopping = False

    @property
    def threads(self) -> int:
        """More than the cores where they would wait for a network or a disk. On cached files, more only hinder."""
        if self._threads or self.is_remote:
            return self._threads or 16
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(8, max(2, cores) * (2 if _bytes_from_disk() > _SIGN_OF_COLD_CACHE else 1))

    def unwatched(self) -> "ThreadPool":
        """As many threads, for work that the progress was not told to expect."""
        return ThreadPool(self.threads, remote=self.is_remote)

    def expect(self, count: int) -> None:
        self._total += count

    def advance(self, count: int) -> None:
        """Tasks call this after each block, which is also where they are stopped."""
        if self._stopping:
            raise CancelledError
        if self._progress:
            with self._lock:
                self._done += count
                self._progress(self._done, self._total)

    def map(self, work: Callable[[_Task], _Result], tasks: Iterable[_Task], most: int | None = None) -> list[_Result]:
        with ThreadPoolExecutor(most or self.threads) as pool:
            try:
                futures = [pool.submit(work, task) for task in tasks]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
                return [future.result() for future in futures]
            except BaseException:
                self._stopping = True
                pool.shutdown(cancel_futures=True)
                self._stopping = False
                raise


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """For a call that cannot be interrupted. The wait for its result can, and the process may end without it."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def result_of(future: Future[_Result]) -> _Result:
    """It wakes now and then: a signal that the system has handed to another thread does not end a plain wait."""
    while not wait([future], timeout=0.2).done:
        pass
    return future.result()


def open_each(work: Callable[[_Task], _Result], tasks: Iterable[_Task], *, remote: bool) -> list[_Result]:
    """For parsing many files: threads help with waiting for a server, and only hinder otherwise."""
    return ThreadPool(None, remote=True).map(work, tasks) if remote else list(map(work, tasks))
