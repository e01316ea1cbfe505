"""Reads a range of a strided view, out of anything that can read a run of elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from fsdpconv.tensors.boxes import boxes_of_range, row_major_strides
from fsdpconv.tensors.lazy import Shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

_CHEAP_READ = 32 << 10
_LARGEST_READ = 4 << 20


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    dense = row_major_strides(shape)
    return all(size == 1 or stride == wanted for size, stride, wanted in zip(shape, strides, dense, strict=True))


def distance(indices: Shape, strides: Shape) -> int:
    return sum(index * stride for index, stride in zip(indices, strides, strict=True))


def reach(shape: Shape, strides: Shape) -> int:
    """How many elements lie between a view's first and its last, both included."""
    return 1 + distance(tuple(size - 1 for size in shape), strides)


class Gatherer(NamedTuple):
    """Offset and strides count elements."""

    read: Callable[[int, memoryview], None]
    """Fills a buffer with the elements from a position on."""
    element_size: int
    shape: Shape
    offset: int
    strides: Shape
    costly_reads: bool

    def fill(self, start: int, out: memoryview) -> None:
        import numpy as np

        target = np.frombuffer(out, f"V{self.element_size}")
        for corner, sizes in boxes_of_range(self.shape, start, len(target)):
            count = math.prod(sizes)
            self._gather(self.offset + distance(corner, self.strides), target[:count].reshape(sizes))
            target = target[count:]

    def _gather(self, position: int, target: NDArray[Any]) -> None:
        """Read a box in one piece if it is dense enough in its source; else halve it along its widest stride."""
        import numpy as np

        length = reach(target.shape, self.strides) * self.element_size
        worthwhile = _LARGEST_READ if self.costly_reads else max(_CHEAP_READ, 4 * target.nbytes)
        if length <= min(worthwhile, _LARGEST_READ):
            raw = bytearray(length)
            self.read(position, memoryview(raw))
            # The stride of an axis of size 1 may be anything, and numpy checks it all the same.
            steps = [
                stride * self.element_size if size > 1 else 0
                for size, stride in zip(target.shape, self.strides, strict=True)
            ]
            target[...] = np.ndarray(target.shape, target.dtype, raw, strides=steps)
            return
        axis = max((axis for axis, size in enumerate(target.shape) if size > 1), key=self.strides.__getitem__)
        half, earlier_axes = target.shape[axis] // 2, (slice(None),) * axis
        self._gather(position, target[(*earlier_axes, slice(half))])
        self._gather(position + half * self.strides[axis], target[(*earlier_axes, slice(half, None))])
