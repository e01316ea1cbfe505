"""A tensor put together from boxes."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from fsdpconv.errors import DamagedError
from fsdpconv.tensors.boxes import boxes_of_range, row_major_strides, tiling_fault
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.lazy import LazyTensor, Shape, Unreadable


class Piece(NamedTuple):
    offsets: Shape
    tensor: LazyTensor
    rank: int | None = None


class Assembled(LazyTensor):
    """Built by `assemble`, which proves that the pieces tile the shape."""

    __slots__ = ("_starts", "pieces")

    def __init__(self, dtype: DType, shape: Shape, pieces: list[Piece], starts: list[int] | None) -> None:
        super().__init__(dtype, shape)
        self.pieces = pieces
        self._starts = starts

    def inputs(self) -> Sequence[LazyTensor]:
        return [piece.tensor for piece in self.pieces]

    def fill(self, start: int, out: memoryview) -> None:
        if self._starts is None:
            self._fill_from_tiles(start, out)
            return
        index, size = bisect_right(self._starts, start) - 1, self.dtype.size
        while out:
            length = (self._starts[index + 1] - start) * size
            self.pieces[index].tensor.fill(start - self._starts[index], out[:length])
            index += 1
            start, out = self._starts[index], out[length:]

    def _fill_from_tiles(self, start: int, out: memoryview) -> None:
        import numpy as np

        target = np.frombuffer(out, f"V{self.dtype.size}")
        for offsets, sizes in boxes_of_range(self.shape, start, len(target)):
            box, target = target[: math.prod(sizes)].reshape(sizes), target[math.prod(sizes) :]
            for piece in self.pieces[: bisect_left(self.pieces, offsets[0] + sizes[0], key=lambda p: p.offsets[0])]:
                if piece.offsets[0] + piece.tensor.shape[0] <= offsets[0]:
                    continue
                window, first = [], 0
                strides = row_major_strides(piece.tensor.shape)
                for axis, (corner, extent) in enumerate(zip(piece.offsets, piece.tensor.shape, strict=True)):
                    low, high = max(corner, offsets[axis]), min(corner + extent, offsets[axis] + sizes[axis])
                    window.append(slice(low - offsets[axis], max(low, high) - offsets[axis]))
                    first += (low - corner) * strides[axis]
                part = box[tuple(window)]
                if part.size:
                    # What a piece shares with such a box is one range of the piece's own elements.
                    scratch = np.empty(part.nbytes, np.uint8)
                    piece.tensor.fill(first, scratch.data)
                    part[...] = scratch.view(part.dtype).reshape(part.shape)


def _row_starts(shape: Shape, pieces: list[Piece]) -> list[int] | None:
    """Where each piece starts, if they are whole rows that follow each other to the end."""
    if not shape:
        return [0, 1] if [(piece.offsets, piece.tensor.shape) for piece in pieces] == [((), ())] else None
    row, zeros, rest = 0, (0,) * (len(shape) - 1), shape[1:]
    for offsets, tensor, _ in pieces:
        if offsets != (row, *zeros) or not tensor.shape or tensor.shape[1:] != rest:
            return None
        row += tensor.shape[0]
    return [0, *accumulate([piece.tensor.numel for piece in pieces])] if row == shape[0] else None


def assemble(name: str, dtype: DType, shape: Shape, pieces: Iterable[Piece], advice: str) -> LazyTensor:
    """The tensor that the pieces make, or an Unreadable that says why they make none."""
    kept = sorted((piece for piece in pieces if piece.tensor.numel), key=lambda piece: piece.offsets)
    starts = _row_starts(shape, kept)
    fault = None if starts else tiling_fault(shape, [(p.offsets, p.tensor.shape) for p in kept], name)
    if any(piece.tensor.dtype is not dtype for piece in kept):
        fault = "its shards have different dtypes"
    if fault:
        return Unreadable(dtype, shape, DamagedError(f"{name} cannot be put together: {fault}. {advice}"))
    return Assembled(dtype, shape, kept, starts)


def concatenate(name: str, ranked: Sequence[tuple[int | None, LazyTensor]], axis: int = 0) -> LazyTensor:
    """(rank, tensor) pairs joined along an axis."""
    first = ranked[0][1]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    pieces, position = [], 0
    for rank, tensor in ranked:
        pieces.append(Piece((*[0] * len(before), position, *[0] * len(after)), tensor, rank))
        position += tensor.shape[axis]
    return assemble(name, first.dtype, (*before, position, *after), pieces, "The files are from different runs.")
