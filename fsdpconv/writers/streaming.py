"""Turns a planned file into blocks of bytes, on several threads and in constant memory."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from fsdpconv.parallel import ThreadPool
from fsdpconv.readers.dcp.batches import in_batches
from fsdpconv.tensors.computed import Constant
from fsdpconv.tensors.fetching import map_fetching
from fsdpconv.tensors.lazy import BLOCK, LARGE_BLOCK, WHOLE, Stretch, block_size
from fsdpconv.tensors.scanning import unscanned
from fsdpconv.tensors.scratch import scratch
from fsdpconv.writers.plan import PlannedFile

Consumer = Callable[[int, memoryview], None]
"""Takes a block's offset in the file, and its bytes. The buffer is used again once it returns."""

_TASK_BYTES = 32 << 20
_TINY_READ = 8 << 10
_REMOTE_TASK_BYTES = 8 << 20


class _Task(NamedTuple):
    start: int
    stop: int
    block: int
    origin: int = 0
    """Blocks are counted from here."""


def _tasks_of_its_own(first: int, stop: int, hint: int) -> Iterator[_Task]:
    """A compressed tensor is one task, since it is decoded by one thread."""
    for start in range(first, stop, hint):
        yield _Task(start, min(start + hint, stop), block_size(hint), origin=first)


class Contents:
    """A planned file's bytes, by range."""

    def __init__(self, file: PlannedFile) -> None:
        segments = [Constant(segment) if isinstance(segment, bytes) else segment for segment in file.segments]
        self._segments = list(in_batches(segment for segment in segments if segment.numel))
        self._starts = list(accumulate((segment.nbytes for segment in self._segments), initial=0))

    def fill(self, position: int, out: memoryview) -> None:
        """The range must not end inside an element. It may hold many small tensors."""
        index = bisect_right(self._starts, position) - 1
        while out:
            segment, length = self._segments[index], self._starts[index + 1] - position
            segment.fill((position - self._starts[index]) // segment.dtype.size, out[:length])
            position, out, index = position + length, out[length:], index + 1

    def boundary(self, position: int) -> int:
        """The first place, from this one on, where a block can end without any work being done twice."""
        index = bisect_right(self._starts, position) - 1
        if position == (first := self._starts[index]):
            return position
        segment = self._segments[index]
        return first + segment.boundary((position - first) // segment.dtype.size) * segment.dtype.size

    def reads(self, task: _Task) -> Iterator[Stretch]:
        for index in range(bisect_right(self._starts, task.start) - 1, bisect_left(self._starts, task.stop)):
            segment, first = self._segments[index], max(task.start, self._starts[index])
            size, stop = segment.dtype.size, min(task.stop, self._starts[index + 1])
            yield segment, (first - self._starts[index]) // size, (stop - first) // size

    def tasks(self) -> Iterator[_Task]:
        """Tasks and blocks are aligned in the file, so that no page is written twice."""
        start, block = 0, BLOCK
        for segment, (first, stop) in zip(self._segments, pairwise(self._starts), strict=True):
            hint = segment.block_hint()
            if hint > _TASK_BYTES and stop - first > BLOCK:
                yield _Task(start, first, block)
                yield from _tasks_of_its_own(first, stop, hint)
                start, block = stop, BLOCK
                continue
            hint = min(hint, _TASK_BYTES) if hint != WHOLE else BLOCK
            block = max(block, hint)
            while (boundary := start - start % _TASK_BYTES + _TASK_BYTES) <= stop:
                yield _Task(start, boundary, block)
                start, block = boundary, hint
        yield _Task(start, self._starts[-1], block)

    def separate_tasks(self) -> Iterator[_Task]:
        """None has two tensors, so that they can be put in the order of a remote source."""
        for segment, (first, stop) in zip(self._segments, pairwise(self._starts), strict=True):
            hint = segment.block_hint()
            yield from _tasks_of_its_own(first, stop, hint if hint > LARGE_BLOCK else _REMOTE_TASK_BYTES)

    def tasks_between(self, cuts: Sequence[int], least: int) -> Iterator[_Task]:
        """Each ends at a cut, and has `least` bytes or more unless it is the last."""
        start, end = 0, self._starts[-1]
        for stop in (*cuts, end):
            if stop - start >= least or stop == end:
                inside = self._segments[bisect_right(self._starts, start) - 1 : bisect_left(self._starts, stop)]
                hint = max([segment.block_hint() for segment in inside], default=BLOCK)
                yield _Task(start, stop, min(block_size(hint), _TASK_BYTES))
                start = stop

    def useful_threads(self) -> int | None:
        """Threads that make only tiny local reads spend their time handing the interpreter's lock to each other."""
        size = self._starts[-1] // (sum(unscanned(segment).reads_from_python() for segment in self._segments) or 1)
        return 1 if size < _TINY_READ else 2 if size < 4 * _TINY_READ else None


def stream(file: PlannedFile, consume: Consumer, pool: ThreadPool) -> None:
    contents = Contents(file)
    if file.cuts:
        rough = contents.tasks_between(file.cuts, _REMOTE_TASK_BYTES)
    else:
        rough = contents.separate_tasks() if pool.is_remote else contents.tasks()
    tasks = [
        task._replace(start=start, stop=stop)
        for task in rough
        if (start := contents.boundary(task.start)) < (stop := contents.boundary(task.stop))
    ]
    most = contents.useful_threads() if pool.chosen_by_default and not pool.is_remote else None
    run = partial(_run, contents, consume, pool, threading.Lock())
    map_fetching(pool, run, tasks, contents.reads, in_order=file.in_order, most=most)


class _Differs(Exception):
    pass


def has_contents(file: PlannedFile, read: Callable[[int, int], bytes], pool: ThreadPool) -> bool:
    """Whether `read`, which takes an offset and a length, gives exactly the planned bytes."""

    def compare(offset: int, block: memoryview) -> None:
        if read(offset, len(block)) != block.tobytes():
            raise _Differs

    try:
        stream(file, compare, pool)
    except _Differs:
        return False
    return True


def _run(contents: Contents, consume: Consumer, pool: ThreadPool, turn: threading.Lock, task: _Task) -> None:
    """Only one huge block is in memory at a time."""
    position = task.start
    with turn if min(task.block, task.stop - task.start) > _TASK_BYTES else nullcontext():
        while position < task.stop:
            end = contents.boundary(min(task.stop, position - (position - task.origin) % task.block + task.block))
            with scratch(end - position) as buffer:
                block = buffer[: end - position]
                contents.fill(position, block)
                consume(position, block)
            pool.advance(end - position)
            position = end
