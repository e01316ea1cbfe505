"""A stack of matrices that is computed some whole rows at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fsdpconv.tensors.lazy import BLOCK, LARGE_BLOCK, LazyTensor
from fsdpconv.tensors.scratch import scratch


class Band(NamedTuple):
    matrix: int
    first: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.first


class Bands(NamedTuple):
    rows: int
    width: int
    step: int
    """A band starts at a multiple of this many rows, and ends at one or with its matrix."""
    most: int
    """The rows of the longest band, which are a multiple of `step`."""

    def boundary(self, position: int) -> int:
        """The first element, from this one on, with which a band can start."""
        inside = position % (self.rows * self.width)
        return position - inside + min(self.rows, round_up(-(-inside // self.width), self.step)) * self.width

    def covering(self, start: int, count: int) -> Iterator[Band]:
        """Where the range starts or ends inside a step, that step is a band of its own."""
        end = start + count
        while start < end:
            matrix, inside = divmod(start, self.rows * self.width)
            first, last = inside // self.width // self.step * self.step, (inside + end - start) // self.width
            stop = min(first + self.most, last if last >= self.rows else last // self.step * self.step)
            stop = min(self.rows, stop if inside == first * self.width and stop > first else first + self.step)
            yield Band(matrix, first, stop)
            start += stop * self.width - inside

    def start_of(self, band: Band) -> int:
        return (band.matrix * self.rows + band.first) * self.width

    def fill(self, start: int, out: memoryview, size: int, compute: Callable[[Band, memoryview], None]) -> None:
        """As `LazyTensor.fill`, for elements of `size` bytes."""
        for band in self.covering(start, len(out) // size):
            skipped, length = max(0, start - self.start_of(band)) * size, band.rows * self.width * size
            wanted = out[: length - skipped]
            if len(wanted) == length:
                compute(band, wanted)
            else:
                with scratch(length) as whole:
                    compute(band, whole[:length])
                    wanted[:] = whole[skipped : skipped + len(wanted)]
            out = out[len(wanted) :]


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def rows_at_a_time(source: LazyTensor, step: int) -> int:
    """As many as the processor's cache holds, or more of a source whose reads are costly."""
    room = BLOCK // 2 if source.block_hint() == BLOCK else LARGE_BLOCK
    return max(1, room // (step * max(1, source.shape[-1]) * source.dtype.size)) * step
