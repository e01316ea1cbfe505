"""A tensor whose pieces lie side by side, as column shards do, so that a run of its elements comes from several."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

from fsdpconv.tensors import kernels
from fsdpconv.tensors.boxes import boxes_of_range, row_major_strides
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.gathering import distance, reach
from fsdpconv.tensors.lazy import LARGE_BLOCK, LazyTensor, Shape, Stretch
from fsdpconv.tensors.scratch import scratch

# A block should take at least this from each piece, or Python's cost for a read outweighs the read.
_WORTHWHILE_READ = 32 << 10


class Tiled(LazyTensor):
    __slots__ = ("_axis", "_firsts", "_longest", "_pieces")

    def __init__(self, dtype: DType, shape: Shape, pieces: list[tuple[Shape, LazyTensor]]) -> None:
        """Each piece comes with its corner. They are sorted by that, and tile the shape."""
        super().__init__(dtype, shape)
        self._pieces = pieces
        self._axis = next(axis for axis in range(len(shape)) if pieces[-1][0][axis])
        self._firsts = [corner[self._axis] for corner, _ in pieces]
        self._longest = max(tensor.shape[self._axis] for _, tensor in pieces)

    def inputs(self) -> Sequence[LazyTensor]:
        return [tensor for _, tensor in self._pieces]

    def block_hint(self) -> int:
        return max(super().block_hint(), min(len(self._pieces) * _WORTHWHILE_READ, 2 * LARGE_BLOCK))

    def _overlaps(self, offsets: Shape, sizes: Shape) -> Iterator[tuple[LazyTensor, int, list[int], Shape]]:
        """What a piece shares with a box of `boxes_of_range` is one run of the piece's own elements.

        Gives the piece, the start of that run, and the corner and sizes of the overlap within the box.
        """
        low, high = offsets[self._axis], offsets[self._axis] + sizes[self._axis]
        near = self._pieces[bisect_right(self._firsts, low - self._longest) : bisect_left(self._firsts, high)]
        for corner, tensor in near:
            start, inner, shared = 0, [], []
            for first, length, offset, size in zip(corner, tensor.shape, offsets, sizes, strict=True):
                begin, end = max(first, offset), min(first + length, offset + size)
                if end <= begin:
                    break
                start = start * length + begin - first
                inner.append(begin - offset)
                shared.append(end - begin)
            else:
                yield tensor, start, inner, tuple(shared)

    def touched(self, start: int, count: int) -> Iterator[Stretch]:
        for box in boxes_of_range(self.shape, start, count):
            for tensor, first, _, shared in self._overlaps(*box):
                yield tensor, first, math.prod(shared)

    def fill(self, start: int, out: memoryview) -> None:
        size = self.dtype.size
        for offsets, sizes in boxes_of_range(self.shape, start, len(out) // size):
            strides = row_major_strides(sizes)
            for tensor, first, corner, shared in self._overlaps(offsets, sizes):
                count, target = math.prod(shared), out[distance(corner, strides) * size :]
                if reach(shared, strides) == count:
                    tensor.fill(first, target[: count * size])
                    continue
                with scratch(count * size) as raw:
                    tensor.fill(first, raw[: count * size])
                    kernels.copy(raw, row_major_strides(shared), target, strides, shared, size)
            out = out[math.prod(sizes) * size :]
