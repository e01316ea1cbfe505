"""Buffers that a thread uses again, since fresh memory costs a page fault for every 4 kB."""

import mmap
import threading
from contextlib import suppress

_LARGEST_KEPT = 32 << 20
_threads = threading.local()


def _fresh(size: int) -> bytearray | mmap.mmap:
    """A large one is used once, so it is not zeroed by hand, and gets large pages where there are any."""
    if size <= _LARGEST_KEPT or not hasattr(mmap, "MADV_HUGEPAGE"):
        return bytearray(size)
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class scratch:
    """A `with` block's buffer of at least the given size. Blocks may nest."""

    __slots__ = ("_buffer", "_free")

    def __init__(self, size: int) -> None:
        self._free: list[memoryview] = vars(_threads).setdefault("free", [])
        buffer = self._free.pop() if self._free else None
        self._buffer = buffer if buffer is not None and len(buffer) >= size else memoryview(_fresh(size))

    def __enter__(self) -> memoryview:
        return self._buffer

    def __exit__(self, *_: object) -> None:
        if len(self._buffer) <= _LARGEST_KEPT:
            self._free.append(self._buffer)
