"""Works through tasks that read remote tensors, and fetches what they will read ahead of them, in few requests."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

from fsdpconv.parallel import ThreadPool
from fsdpconv.storage.base import File
from fsdpconv.tensors.lazy import LazyTensor, Stretch
from fsdpconv.tensors.stored import Leaf

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

# Two windows are in memory: one is being used while the next arrives.
_WINDOW_BYTES = 80 << 20
_REQUEST_BYTES = 8 << 20
_MOST_WORKERS = 4
_LONGEST_WRAPPING = 64 << 10


class _Range(NamedTuple):
    file: File
    start: int
    stop: int


def whole(*tensors: LazyTensor) -> list[Stretch]:
    return [(tensor, 0, tensor.numel) for tensor in tensors]


def map_fetching(
    pool: ThreadPool,
    work: Callable[[_Task], _Result],
    tasks: Sequence[_Task],
    reads: Callable[[_Task], Iterable[Stretch]],
    *,
    in_order: bool = False,
    most: int | None = None,
) -> list[_Result]:
    """As `pool.map`. Unless `in_order`, tasks go in the order of their sources, so that neighbours share requests."""
    if not pool.is_remote:
        return pool.map(work, tasks, 1 if in_order else most)
    needs = [set(_remote_ranges(reads(task))) for task in tasks]
    order = list(range(len(tasks)))
    if not in_order:
        order.sort(key=lambda number: min(((each.file.label, each.start) for each in needs[number]), default=("", 0)))
        order.sort(key=lambda number: not needs[number])  # Those may take what the others leave behind.
    results: dict[int, _Result] = {}
    fetchers = ThreadPoolExecutor(pool.threads)
    try:
        for numbers, has_planned in _fetched_in_turn(_windows(order, needs), fetchers):
            # Work on what is in memory waits for a core, and not for the network.
            most = 1 if in_order else min(pool.threads, _MOST_WORKERS) if has_planned else None
            results.update(zip(numbers, pool.map(lambda number: work(tasks[number]), numbers, most), strict=True))
    finally:
        fetchers.shutdown(cancel_futures=True)
    return [results[number] for number in range(len(tasks))]


def _remote_ranges(stretches: Iterable[Stretch]) -> Iterator[_Range]:
    for tensor, start, count in stretches:
        if count and not isinstance(tensor, Leaf):
            yield from _remote_ranges(tensor.touched(start, count))
        elif count and isinstance(tensor, Leaf) and tensor.extent()[0].remote:
            yield from _ranges_in_leaf(tensor, start, count)


def _ranges_in_leaf(leaf: Leaf, start: int, count: int) -> Iterator[_Range]:
    """The data lies between a header and a trailer, of which only the total length is known before they are read."""
    (file, first, last), position = leaf.extent(), leaf.position(start, count)
    wrapping = last - first - position[2] if position else -1
    if position is None or not 0 <= wrapping <= _LONGEST_WRAPPING:
        yield _Range(file, first, last)
    else:
        yield _Range(file, first + position[0], first + position[1] + wrapping)


def _windows(order: list[int], needs: list[set[_Range]]) -> Iterator[tuple[list[int], set[_Range]]]:
    """Runs of tasks, each with what it reads. A task that would overfill a window alone makes its own requests."""
    numbers: list[int] = []
    ranges: set[_Range] = set()
    held = 0
    for number in order:
        own = needs[number] if _length(needs[number]) <= 2 * _WINDOW_BYTES else set()
        if numbers and (added := _length(own - ranges)) and held + added > _WINDOW_BYTES:
            yield numbers, ranges
            numbers, ranges, held = [], set(), 0
        held += _length(own - ranges)
        numbers.append(number)
        ranges |= own
    if numbers:
        yield numbers, ranges


def _length(ranges: Iterable[_Range]) -> int:
    return sum(each.stop - each.start for each in ranges)


def _fetched_in_turn(
    windows: Iterable[tuple[list[int], set[_Range]]], fetchers: Executor
) -> Iterator[tuple[list[int], bool]]:
    """Gives each window's tasks once the next window is on its way too."""
    pending: list[tuple[list[int], bool, ExitStack]] = []
    try:
        for numbers, ranges in windows:
            pending.append((numbers, bool(ranges), releases := ExitStack()))
            for file, start, stop in _requests(ranges):
                releases.callback(file.fetch_ahead(start, stop, fetchers))
            if len(pending) == 2:
                yield pending[0][:2]
                pending.pop(0)[2].close()
        if pending:
            yield pending[0][:2]
    finally:
        for *_, releases in pending:
            releases.close()


def _requests(ranges: Iterable[_Range]) -> Iterator[_Range]:
    """Ranges that touch are joined, and long ones cut. No byte between two ranges is ever fetched."""
    by_file: dict[File, list[list[int]]] = defaultdict(list)
    for file, start, stop in sorted(ranges, key=lambda each: each.start):
        runs = by_file[file]
        if runs and start <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    for file, runs in by_file.items():
        for start, stop in runs:
            count = -(-(stop - start) // _REQUEST_BYTES)
            step = -(-(stop - start) // max(1, count))
            yield from (_Range(file, first, min(first + step, stop)) for first in range(start, stop, step or 1))
