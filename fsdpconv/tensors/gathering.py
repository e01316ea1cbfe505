"""Reads a range of a strided view, out of anything that can read a run of elements."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fsdpconv.tensors import kernels
from fsdpconv.tensors.boxes import boxes_of_range, row_major_strides
from fsdpconv.tensors.lazy import BLOCK, HUGE_BLOCK, LARGE_BLOCK, LazyTensor, Shape
from fsdpconv.tensors.scratch import scratch

_CHEAP_GAP = 4 << 10
_LARGEST_READ = 4 << 20


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    dense = row_major_strides(shape)
    return all(size == 1 or stride == wanted for size, stride, wanted in zip(shape, strides, dense, strict=True))


def distance(indices: Iterable[int], strides: Shape) -> int:
    return sum(map(operator.mul, indices, strides))


def reach(shape: Shape, strides: Shape) -> int:
    """How many elements lie between a view's first and its last, both included."""
    return 1 + distance(shape, strides) - sum(strides)


def strided_hint(tensor: LazyTensor, strides: Shape) -> int:
    """Each block of a transposed matrix takes a read for every column, so its blocks had better be few."""
    if strides[-1] == 1:
        return BLOCK
    return HUGE_BLOCK if tensor.nbytes > 2 * LARGE_BLOCK else LARGE_BLOCK


def strided_boundary(shape: Shape, strides: Shape, position: int) -> int:
    """A part of a row of a transposed matrix takes as many reads as a whole block does."""
    return position + -position % shape[-1] if position and strides[-1] != 1 and len(shape) > 1 else position


class Gatherer(NamedTuple):
    """Offset and strides count elements."""

    read: Callable[[int, memoryview], None]
    """Fills a buffer with the elements from a position on."""
    element_size: int
    shape: Shape
    offset: int
    strides: Shape
    costly_reads: bool
    read_runs: Callable[[int, int, int, memoryview], bool] = lambda position, stride, length, out: False
    """Does the same for many runs that lie a stride apart, if it can."""

    def fill(self, start: int, out: memoryview) -> None:
        for corner, sizes in boxes_of_range(self.shape, start, len(out) // self.element_size):
            self._gather(self.offset + distance(corner, self.strides), sizes, out, row_major_strides(sizes))
            out = out[math.prod(sizes) * self.element_size :]

    def _gather(self, position: int, sizes: Shape, out: memoryview, out_strides: Shape) -> None:
        """A box is taken as layers along its widest stride, a few MB at a time."""
        size = self.element_size
        axis = max(range(len(sizes)), key=lambda axis: self.strides[axis] if sizes[axis] > 1 else -1)
        stride, layer_sizes = self.strides[axis], _with(sizes, axis, 1)
        layer = reach(layer_sizes, self.strides)
        if layer * size > _LARGEST_READ:
            for index in range(sizes[axis]):
                self._gather(
                    position + index * stride, layer_sizes, out[index * out_strides[axis] * size :], out_strides
                )
            return
        # The gaps between the layers are read too, where that is cheaper than a read for each layer.
        is_dense = self.costly_reads or (stride - layer) * size <= max(_CHEAP_GAP, layer * size // 2)
        step = stride if is_dense else layer
        batch = max(1, (_LARGEST_READ if self.costly_reads else BLOCK) // (max(step, 1) * size))
        for first in range(0, sizes[axis], batch):
            count, source = min(batch, sizes[axis] - first), position + first * stride
            with scratch(((count - 1) * step + layer) * size) as raw:
                if is_dense:
                    self.read(source, raw[: ((count - 1) * step + layer) * size])
                elif not self.read_runs(source, stride, layer, raw[: count * layer * size]):
                    for index in range(count):
                        self.read(source + index * stride, raw[index * layer * size : (index + 1) * layer * size])
                target = out[first * out_strides[axis] * size :]
                kernels.copy(raw, _with(self.strides, axis, step), target, out_strides, _with(sizes, axis, count), size)


def _with(numbers: Shape, axis: int, number: int) -> Shape:
    return (*numbers[:axis], number, *numbers[axis + 1 :])
