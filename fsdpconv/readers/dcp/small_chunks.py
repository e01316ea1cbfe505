"""A tensor of many small chunks, as in a large mixture of experts. Python's cost for each would outweigh its bytes."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from fsdpconv.readers.dcp.chunks import ChunkHeaders, ZipChunk
from fsdpconv.readers.dcp.items import Items
from fsdpconv.storage.base import File
from fsdpconv.tensors import kernels
from fsdpconv.tensors.assembled import Assembled, OnDemand, Piece
from fsdpconv.tensors.boxes import Box
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.lazy import BLOCK, LazyTensor, Shape

LARGEST_CHUNK = 256 << 10

Group = tuple[Sequence[int], bytes, int, int, int]
"""Chunks that are wrapped alike: their rows, their header, the length of each and of its data, and its `_shift`."""


class Source:
    """One metadata file's items, in local data files."""

    def __init__(self, items: Items, opened: dict[str, tuple[File, int | None]], headers: ChunkHeaders) -> None:
        self.items, self.headers = items, headers
        self.files = [opened[name] for name in items.file_names]
        self._columns: tuple[array[int], ...] | None = None

    def read(self, groups: list[Group | None], out: memoryview) -> bool:
        """False unless the chunks are all wrapped like some that Python has parsed, and their CRCs are right."""
        if not kernels.read_chunks or None in groups:
            return False
        return kernels.read_chunks(groups, self._native_columns(), out) == crc32(out)

    def _native_columns(self) -> tuple[Sequence[int], ...]:
        if self._columns is None:
            items = self.items
            self._columns = (
                items.files,
                items.offsets,
                items.lengths,
                array("q", [f.descriptor() for f, _ in self.files]),
            )
        self.files[0][0].descriptor()  # It raises once the files are closed, and their descriptors may be others'.
        return self._columns


class Cut(NamedTuple):
    """Boxes of whole rows, in order. Tensors that are cut alike share one."""

    boxes: list[Box]
    starts: list[int]
    corners: list[Shape]
    shapes: frozenset[Shape]
    runs: list[tuple[int, int]]
    """The first and the stop of each run of boxes that have one shape."""

    @classmethod
    def of(cls, boxes: list[Box], starts: list[int]) -> "Cut":
        runs = [list(run) for _, run in groupby(range(len(boxes)), lambda number: boxes[number][1])]
        corners, shapes = [corner for corner, _ in boxes], frozenset(shape for _, shape in boxes)
        return cls(boxes, starts, corners, shapes, [(run[0], run[-1] + 1) for run in runs])


@cache
def _shift(length: int) -> int:
    """What a CRC is multiplied by when this many bytes follow its data."""
    return crc32_combine(1 << 31, 0, length)


class SmallChunks(Assembled):
    """Its chunks stay rows of the table. An object is made only for one that the native routine does not take."""

    __slots__ = ("_checked", "_chunks", "_cut", "_name", "_rows", "source")

    def __init__(self, dtype: DType, shape: Shape, name: str, source: Source, cut: Cut, rows: Sequence[int]) -> None:
        self.dtype, self.shape, self.numel, self.zeros = dtype, shape, cut.starts[-1], None
        self._name, self.source, self._cut, self._rows = name, source, cut, rows
        self._chunks: dict[int, Piece] | None = None
        self._checked = 0
        """A bit for each chunk. Threads may lose one, which only costs a second read."""

    @property
    def pieces(self) -> Sequence[Piece]:  # type: ignore[override]
        return OnDemand(len(self._rows), self._piece)

    def _piece(self, number: int) -> Piece:
        with self.source.headers.lock:
            chunks = self._chunks = self._chunks or {}
            if number not in chunks:
                items, row, (corner, shape) = self.source.items, self._rows[number], self._cut.boxes[number]
                file, rank = self.source.files[items.files[row]]
                place = file, items.offsets[row], items.lengths[row]
                chunks[number] = Piece(
                    corner, ZipChunk(self.dtype, shape, self._name, *place, self.source.headers), rank
                )
            return chunks[number]

    def inputs(self) -> Sequence[LazyTensor]:
        return OnDemand(len(self._rows), lambda number: self._piece(number).tensor)

    def _in_order(self) -> tuple[Sequence[LazyTensor], Sequence[int]]:
        return self.inputs(), self._cut.starts

    def piece_shapes(self) -> frozenset[Shape]:
        return self._cut.shapes

    def is_checked(self) -> bool:
        return self._checked == (1 << len(self._rows)) - 1

    def has_small_chunks(self) -> bool:
        return True

    def reads_from_python(self) -> int:
        return len(self._cut.runs if kernels.read_chunks else self._rows)

    def block_hint(self) -> int:
        return BLOCK

    def boundary(self, position: int) -> int:
        return self._cut.starts[bisect_left(self._cut.starts, position)]

    def fill_from_pieces(self, start: int, out: memoryview) -> None:
        starts, size = self._cut.starts, self.dtype.size
        end = start + len(out) // size
        low, high = bisect_left(starts, start), bisect_right(starts, end) - 1

        def part(first: int, stop: int) -> memoryview:
            return out[(first - start) * size : (stop - start) * size]

        position = start
        for first, stop in self._cut.runs:
            first, stop = max(first, low), min(stop, high)
            if first < stop and self.source.read([self._group(first, stop)], part(starts[first], starts[stop])):
                self._checked |= (1 << stop) - (1 << first)
                if position < starts[first]:
                    super().fill_from_pieces(position, part(position, starts[first]))
                position = starts[stop]
        if position < end:
            super().fill_from_pieces(position, part(position, end))

    def groups(self) -> list[Group | None]:
        """For reading all of it together with other tensors. `take_as_read` must follow."""
        return [self._group(first, stop) for first, stop in self._cut.runs]

    def take_as_read(self, data: memoryview) -> None:
        self._checked = (1 << len(self._rows)) - 1
        self.look_at(0, data)

    def _group(self, first: int, stop: int) -> Group | None:
        length = self.source.items.lengths[self._rows[first]]
        template = self.source.headers.templates.get((self.dtype, self._cut.boxes[first][1], length))
        if not (template and template.is_plain and template.is_trailed):
            return None
        size = template.view.blob.size
        return self._rows[first:stop], template.prefix, length, size, _shift(size)
