"""A tensor put together from boxes."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple, TypeVar

from fsdpconv.errors import DamagedError
from fsdpconv.tensors.boxes import Box, tiling_fault
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.lazy import BLOCK, SMALL_CHUNK, LazyTensor, Shape, Stretch, Unreadable
from fsdpconv.tensors.scanning import ZeroRuns
from fsdpconv.tensors.stored import Leaf
from fsdpconv.tensors.tiled import Tiled
from fsdpconv.tensors.views import Slice

_T = TypeVar("_T")


class Piece(NamedTuple):
    offsets: Shape
    tensor: LazyTensor
    rank: int | None = None


class Assembled(LazyTensor):
    """Built by `assemble`, which proves that the pieces tile the shape."""

    __slots__ = ("_hint", "_runs", "pieces", "zeros")

    def __init__(self, dtype: DType, shape: Shape, pieces: Sequence[Piece]) -> None:
        super().__init__(dtype, shape)
        self.pieces = pieces
        self._runs: tuple[Sequence[LazyTensor], Sequence[int]] | None = None
        self._hint = 0
        self.zeros: ZeroRuns | None = None
        """Set by a job that looks for shards of zeros."""

    def inputs(self) -> Sequence[LazyTensor]:
        return [piece.tensor for piece in self.pieces]

    def has_small_chunks(self) -> bool:
        is_small = self.nbytes <= SMALL_CHUNK * len(self.pieces)
        return is_small and all(isinstance(piece.tensor, Leaf) for piece in self.pieces)

    def piece_shapes(self) -> frozenset[Shape]:
        return frozenset(piece.tensor.shape for piece in self.pieces)

    def is_checked(self) -> bool:
        """Whether it has checked the CRCs of all its pieces itself."""
        return False

    def _in_order(self) -> tuple[Sequence[LazyTensor], Sequence[int]]:
        """Tensors whose elements follow each other, and where each starts."""
        if self._runs is None:
            runs = list(_runs(self.dtype, self.shape, self.pieces, 0))
            self._runs = runs, [0, *accumulate([run.numel for run in runs])]
        return self._runs

    def block_hint(self) -> int:
        if not self._hint:  # Each expert's view of a stack asks, and the stack has pieces of every expert.
            self._hint = max([run.block_hint() for run in self._in_order()[0]], default=BLOCK)
        return self._hint

    def touched(self, start: int, count: int) -> Iterator[Stretch]:
        runs, starts = self._in_order()
        for index in range(bisect_right(starts, start) - 1, bisect_left(starts, start + count)):
            first = max(start, starts[index])
            yield runs[index], first - starts[index], min(start + count, starts[index + 1]) - first

    def fill(self, start: int, out: memoryview) -> None:
        self.fill_from_pieces(start, out)
        self.look_at(start, out)

    def look_at(self, start: int, data: memoryview) -> None:
        if self.zeros is not None and data:
            self.zeros.record(start, data, self.dtype)

    def fill_from_pieces(self, start: int, out: memoryview) -> None:
        runs, starts = self._in_order()
        index, size = bisect_right(starts, start) - 1, self.dtype.size
        position, rest = start, out
        while rest:
            length = (starts[index + 1] - position) * size
            runs[index].fill(position - starts[index], rest[:length])
            index += 1
            position, rest = starts[index], rest[length:]


def _runs(dtype: DType, shape: Shape, pieces: Sequence[Piece], axis: int) -> Iterator[LazyTensor]:
    """Tensors whose elements follow each other. The pieces are sorted, and all share one index of each earlier axis."""
    if len(pieces) == 1 or all(piece.tensor.shape[axis + 1 :] == shape[axis + 1 :] for piece in pieces):
        yield from (piece.tensor for piece in pieces)
        return
    bands = [(key, list(band)) for key, band in groupby(pieces, lambda p: (p.offsets[axis], p.tensor.shape[axis]))]
    if any(first + size != following for ((first, size), _), ((following, _), _) in pairwise(bands)):
        bands = [((0, shape[axis]), list(pieces))]
    for (first, size), band in bands:
        if size == 1 or len(band) == 1:
            yield from _runs(dtype, shape, band, axis + 1)
        else:
            corner = (0,) * axis
            moved = [((*corner, p.offsets[axis] - first, *p.offsets[axis + 1 :]), p.tensor) for p in band]
            yield Tiled(dtype, (*[1] * axis, size, *shape[axis + 1 :]), moved)


def are_whole_rows(shape: Shape, boxes: Iterable[Box]) -> bool:
    """Whether they follow each other to the end, which is the usual case and quick to prove."""
    if not shape:
        return list(boxes) == [((), ())]
    row, zeros, rest = 0, (0,) * (len(shape) - 1), shape[1:]
    for offsets, sizes in boxes:
        if offsets != (row, *zeros) or not sizes or sizes[1:] != rest:
            return False
        row += sizes[0]
    return row == shape[0]


class Rows(Assembled):
    """For pieces that `are_whole_rows`. Tensors that are cut alike can share `starts`, where each piece begins."""

    __slots__ = ()

    def __init__(self, dtype: DType, shape: Shape, pieces: list[Piece], starts: list[int]) -> None:
        super().__init__(dtype, shape, pieces)
        self._runs = [piece[1] for piece in pieces], starts

    def inputs(self) -> Sequence[LazyTensor]:
        return self._in_order()[0]


class OnDemand(Sequence[_T]):
    def __init__(self, length: int, make: Callable[[int], _T]) -> None:
        self._indices, self._make = range(length), make

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._make(self._indices[index])


class Shares(Assembled):
    """One flat share of `count` elements from each rank, end to end, as ZeRO 3 cuts a parameter.

    Each lies at `start` in that rank's tensor. The pieces are made only while they are used, since ranks times
    parameters can be millions.
    """

    __slots__ = ("_flats",)

    def __init__(self, flats: Sequence[LazyTensor], start: int, count: int) -> None:
        slices: Sequence[LazyTensor] = OnDemand(len(flats), lambda rank: Slice(flats[rank], start, (count,)))
        pieces = OnDemand(len(flats), lambda rank: Piece((rank * count,), slices[rank], rank))
        super().__init__(flats[0].dtype, (len(flats) * count,), pieces)
        self._flats, self._runs = flats, (slices, range(0, self.numel + 1, count))

    def inputs(self) -> Sequence[LazyTensor]:
        return self._flats

    def has_small_chunks(self) -> bool:
        return False


def assemble(name: str, dtype: DType, shape: Shape, pieces: Iterable[Piece], advice: str) -> LazyTensor:
    """The tensor that the pieces make, or an Unreadable that says why they make none."""
    kept = sorted((piece for piece in pieces if piece.tensor.numel), key=lambda piece: piece.offsets)
    boxes = [(piece.offsets, piece.tensor.shape) for piece in kept]
    fault = None if are_whole_rows(shape, boxes) else tiling_fault(shape, boxes, name)
    if any(piece.tensor.dtype is not dtype for piece in kept):
        fault = "its shards have different dtypes"
    if fault:
        return Unreadable(dtype, shape, DamagedError(f"{name} cannot be put together: {fault}. {advice}"))
    return Assembled(dtype, shape, kept)


def concatenate(name: str, ranked: Sequence[tuple[int | None, LazyTensor]], axis: int = 0) -> LazyTensor:
    """(rank, tensor) pairs joined along an axis."""
    first = ranked[0][1]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    pieces, position = [], 0
    for rank, tensor in ranked:
        pieces.append(Piece((*[0] * len(before), position, *[0] * len(after)), tensor, rank))
        position += tensor.shape[axis]
    return assemble(name, first.dtype, (*before, position, *after), pieces, "The files are from different runs.")
