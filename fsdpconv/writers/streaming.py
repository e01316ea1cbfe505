"""Turns a planned file into blocks of bytes, on several threads and in constant memory."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from fsdpconv.parallel import ThreadPool
from fsdpconv.tensors.computed import Constant
from fsdpconv.tensors.lazy import BLOCK, LARGE_BLOCK, WHOLE
from fsdpconv.writers.plan import PlannedFile

Consumer = Callable[[int, memoryview], None]
"""Takes a block's offset in the file, and its bytes. The buffer is used again once it returns."""

_TASK_BYTES = 32 << 20
_TINY_READ = 16 << 10
_threads = threading.local()


class _Task(NamedTuple):
    start: int
    stop: int
    block: int


class Contents:
    """A planned file's bytes, by range."""

    def __init__(self, file: PlannedFile) -> None:
        segments = [Constant(segment) if isinstance(segment, bytes) else segment for segment in file.segments]
        self._segments = [segment for segment in segments if segment.numel]
        self._starts = list(accumulate((segment.nbytes for segment in self._segments), initial=0))

    def fill(self, position: int, out: memoryview) -> None:
        """The range must not end inside an element. It may hold many small tensors."""
        index = bisect_right(self._starts, position) - 1
        while out:
            segment, length = self._segments[index], self._starts[index + 1] - position
            segment.fill((position - self._starts[index]) // segment.dtype.size, out[:length])
            position, out, index = position + length, out[length:], index + 1

    def tasks(self) -> Iterator[_Task]:
        """Tasks and blocks are aligned in the file, so that no page is written twice."""
        start, block = 0, BLOCK
        for segment, stop in zip(self._segments, self._starts[1:], strict=True):
            hint = segment.block_hint()
            block = max(block, min(hint, LARGE_BLOCK))
            while (boundary := start - start % _TASK_BYTES + _TASK_BYTES) <= stop:
                cut = stop if hint == WHOLE else boundary  # A compressed tensor is decoded by one thread.
                yield _Task(start, cut, block)
                start, block = cut, min(hint, LARGE_BLOCK)
        yield _Task(start, self._starts[-1], block)

    def has_tiny_reads(self) -> bool:
        """Threads that make only tiny local reads spend their time handing the interpreter's lock to each other."""
        reads = sum(len(segment.inputs()) or 1 for segment in self._segments)
        is_local = all(segment.block_hint() == BLOCK for segment in self._segments[:2])
        return is_local and self._starts[-1] < reads * _TINY_READ


def stream(file: PlannedFile, consume: Consumer, pool: ThreadPool) -> None:
    contents = Contents(file)
    alone = file.in_order or (pool.chosen_by_default and contents.has_tiny_reads())
    pool.map(partial(_run, contents, consume, pool), contents.tasks(), most=1 if alone else None)


def _run(contents: Contents, consume: Consumer, pool: ThreadPool, task: _Task) -> None:
    needed = min(task.block, task.stop - task.start)
    if len(getattr(_threads, "buffer", b"")) < needed:
        _threads.buffer = memoryview(bytearray(needed))
    position = task.start
    while position < task.stop:
        end = min(task.stop, position - position % task.block + task.block)
        block = _threads.buffer[: end - position]
        contents.fill(position, block)
        consume(position, block)
        pool.advance(len(block))
        position = end
