"""Buffers that a thread uses again, since fresh memory costs a page fault for every 4 kB."""

import threading

_LARGEST_KEPT = 32 << 20
_threads = threading.local()


class scratch:
    """A `with` block's buffer of at least the given size. Blocks may nest."""

    __slots__ = ("_buffer", "_free")

    def __init__(self, size: int) -> None:
        self._free: list[memoryview] = vars(_threads).setdefault("free", [])
        buffer = self._free.pop() if self._free else None
        self._buffer = buffer if buffer is not None and len(buffer) >= size else memoryview(bytearray(size))

    def __enter__(self) -> memoryview:
        return self._buffer

    def __exit__(self, *_: object) -> None:
        if len(self._buffer) <= _LARGEST_KEPT:
            self._free.append(self._buffer)
