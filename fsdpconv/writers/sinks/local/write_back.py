"""Sends a file to the disk while it is being written, on Linux.

The flush at the end then has little left to wait for. And dirty pages stay few, which count as a container's memory.
"""

import errno
import os
import threading
from collections import deque
from collections.abc import Callable
from functools import cache

_STRETCH = 8 << 20
_MOST_DIRTY = 256 << 20
_START, _START_AND_WAIT = 2, 7


@cache
def _sync_file_range() -> Callable[[int, int, int, int], None]:
    import ctypes

    call = ctypes.CDLL(None, use_errno=True).sync_file_range
    call.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]

    def checked(descriptor: int, start: int, stop: int, flags: int) -> None:
        # A failed write is reported once, so the final flush would not hear of this one.
        if call(descriptor, start, stop - start, flags) and (code := ctypes.get_errno()) in (
            errno.EIO,
            errno.ENOSPC,
            errno.EDQUOT,
        ):
            raise OSError(code, os.strerror(code))

    return checked


class WriteBack:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._lock = descriptor, threading.Lock()
        self._unsent: dict[int, tuple[int, int]] = {}
        """The stretch that each thread is writing."""
        self._sent: deque[tuple[int, int]] = deque()
        self._dirty = 0

    def add(self, start: int, stop: int) -> None:
        first, end = self._unsent.pop(thread := threading.get_ident(), (start, start))
        if end != start:
            self._send(first, end)
            first = start
        if stop - first >= _STRETCH:
            self._send(first, stop)
        else:
            self._unsent[thread] = first, stop

    def _send(self, start: int, stop: int) -> None:
        _sync_file_range()(self._descriptor, start, stop, _START)
        oldest = []
        with self._lock:
            self._sent.append((start, stop))
            self._dirty += stop - start
            while self._dirty > _MOST_DIRTY:
                oldest.append(self._sent.popleft())
                self._dirty -= oldest[-1][1] - oldest[-1][0]
        for stretch in oldest:
            _sync_file_range()(self._descriptor, *stretch, _START_AND_WAIT)
