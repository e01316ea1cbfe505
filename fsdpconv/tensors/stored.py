"""Tensors whose bytes lie in one file."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from fsdpconv.storage.base import File
from fsdpconv.tensors.boxes import boxes_of_range, row_major_strides
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.lazy import BLOCK, LARGE_BLOCK, WHOLE, LazyTensor, Shape, reachable

if TYPE_CHECKING:
    from numpy.typing import NDArray

_CHEAP_READ = 32 << 10
_LARGEST_GATHER = 4 << 20


class Blob:
    """The bytes of one storage. Several tensors may view it."""

    __slots__ = ("crc", "file", "size", "start")

    def __init__(self, file: File, start: int, size: int, crc: int | None = None) -> None:
        self.file, self.start, self.size, self.crc = file, start, size, crc

    def locate(self) -> tuple[File, int]:
        """The file and offset of the first byte."""
        return self.file, self.start

    def extent(self) -> tuple[int, int]:
        """The range of `self.file` that reading will touch."""
        return self.start, self.start + self.size

    def block_hint(self) -> int:
        return WHOLE if self.file.sequential else LARGE_BLOCK if self.file.remote else BLOCK


class Leaf(LazyTensor):
    """A tensor that reads a file and no other tensor."""

    __slots__ = ()

    @abstractmethod
    def stored(self) -> Stored: ...

    @abstractmethod
    def extent(self) -> tuple[File, int, int]: ...


class Stored(Leaf):
    """A strided view of a blob. Offset and strides count elements."""

    __slots__ = ("blob", "contiguous", "offset", "strides")

    def __init__(self, dtype: DType, shape: Shape, blob: Blob, offset: int = 0, strides: Shape | None = None) -> None:
        super().__init__(dtype, shape)
        dense = row_major_strides(shape)
        self.blob, self.offset, self.strides = blob, offset, dense if strides is None else strides
        self.contiguous = all(n == 1 or a == b for n, a, b in zip(shape, self.strides, dense, strict=True))

    def stored(self) -> Stored:
        return self

    def extent(self) -> tuple[File, int, int]:
        return self.blob.file, *self.blob.extent()

    @property
    def bytes_needed(self) -> int:
        """How large the blob must be."""
        return (self.offset + self._reach(self.shape)) * self.dtype.size if self.numel else 0

    @property
    def view(self) -> tuple[object, ...]:
        """Equal for two tensors that select the same bytes of their blobs."""
        return self.dtype, self.shape, self.offset, self.strides, self.blob.size

    def narrow(self, offsets: Shape, sizes: Shape) -> Stored:
        return Stored(self.dtype, sizes, self.blob, self._position(offsets), self.strides)

    def block_hint(self) -> int:
        return max(self.blob.block_hint(), BLOCK if self.contiguous else LARGE_BLOCK)

    def spot_check(self) -> None:
        if self.numel and not self.blob.file.remote:
            self.blob.locate()

    def fill(self, start: int, out: memoryview) -> None:
        if self.contiguous:
            self._read(self.offset + start, out)
            return
        import numpy as np

        target = np.frombuffer(out, f"V{self.dtype.size}")
        for offsets, sizes in boxes_of_range(self.shape, start, len(target)):
            count = math.prod(sizes)
            self._gather(self._position(offsets), target[:count].reshape(sizes))
            target = target[count:]

    def _read(self, position: int, out: memoryview) -> None:
        file, first = self.blob.locate()
        file.read_into(first + position * self.dtype.size, out)

    def _position(self, offsets: Shape) -> int:
        return self.offset + sum(index * stride for index, stride in zip(offsets, self.strides, strict=True))

    def _reach(self, sizes: Shape) -> int:
        return 1 + sum((size - 1) * stride for size, stride in zip(sizes, self.strides, strict=True))

    def _gather(self, position: int, target: NDArray[Any]) -> None:
        """Read a box in one piece if it is dense enough in the blob; else halve it along its widest stride."""
        import numpy as np

        size = self.dtype.size
        reach = self._reach(target.shape) * size
        worthwhile = _LARGEST_GATHER if self.blob.file.remote else max(_CHEAP_READ, 4 * target.nbytes)
        if reach <= min(worthwhile, _LARGEST_GATHER):
            raw = bytearray(reach)
            self._read(position, memoryview(raw))
            steps = [stride * size if n > 1 else 0 for n, stride in zip(target.shape, self.strides, strict=True)]
            target[...] = np.ndarray(target.shape, target.dtype, raw, strides=steps)
            return
        axis = max((axis for axis, n in enumerate(target.shape) if n > 1), key=self.strides.__getitem__)
        half, before = target.shape[axis] // 2, (slice(None),) * axis
        self._gather(position, target[(*before, slice(half))])
        self._gather(position + half * self.strides[axis], target[(*before, slice(half, None))])


def plan_reads(tensors: Iterable[LazyTensor]) -> None:
    """Tell remote files which ranges the tensors will read."""
    for tensor in reachable(tensors):
        if isinstance(tensor, Leaf):
            file, start, stop = tensor.extent()
            file.expect([(start, stop)])


def same_storage(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors are one view of one storage, as tied weights are."""
    if isinstance(first, Stored) and isinstance(second, Stored):
        return first.blob is second.blob and first.view == second.view
    return first is second
