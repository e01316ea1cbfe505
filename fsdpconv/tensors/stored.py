"""Tensors whose bytes lie in one file."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable

from fsdpconv.storage.base import File
from fsdpconv.storage.crc import LEAST_TRACKED
from fsdpconv.tensors import kernels
from fsdpconv.tensors.boxes import row_major_strides
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.gathering import Gatherer, distance, is_contiguous, reach, strided_boundary, strided_hint
from fsdpconv.tensors.lazy import BLOCK, LARGE_BLOCK, WHOLE, LazyTensor, Shape, reachable


class Blob:
    """The bytes of one storage. Several tensors may view it."""

    __slots__ = ("crc", "file", "is_checked", "name", "size", "start")

    def __init__(self, file: File, start: int, size: int, crc: int | None = None, name: str = "") -> None:
        """`name` is that of a tensor in it."""
        self.file, self.start, self.size, self.crc, self.name = file, start, size, crc, name
        self.is_checked = False

    def locate(self) -> tuple[File, int]:
        """The file and offset of the first byte."""
        return self.file, self.start

    def extent(self) -> tuple[int, int]:
        """The range of `self.file` that reading will touch."""
        return self.start, self.start + self.size

    def may_have_crc(self) -> bool:
        return self.crc is not None

    def stored_crc(self) -> int | None:
        return self.crc

    def block_hint(self) -> int:
        return WHOLE if self.file.sequential else LARGE_BLOCK if self.file.remote else BLOCK

    def read_into(self, offset: int, out: memoryview) -> None:
        file, first = self.locate()
        file.read_into(first + offset, out)
        if file.crcs.is_on and not self.is_checked:
            file.crcs.record(self, offset, out)


class Leaf(LazyTensor):
    """A tensor that reads a file and no other tensor."""

    __slots__ = ()

    @abstractmethod
    def stored(self) -> Stored: ...

    @abstractmethod
    def extent(self) -> tuple[File, int, int]: ...

    def position(self, start: int, count: int) -> tuple[int, int, int] | None:
        """Where these elements lie among the data's bytes, and how many those are; None if they are scattered."""
        return None

    def is_checked(self) -> bool:
        """Whether its CRC has been checked, or found to be absent."""
        return self.stored().blob.is_checked


class Stored(Leaf):
    """A strided view of a blob. Offset and strides count elements."""

    __slots__ = ("blob", "contiguous", "offset", "strides")

    def __init__(self, dtype: DType, shape: Shape, blob: Blob, offset: int = 0, strides: Shape | None = None) -> None:
        super().__init__(dtype, shape)
        self.blob, self.offset = blob, offset
        self.strides = row_major_strides(shape) if strides is None else strides
        self.contiguous = strides is None or is_contiguous(shape, strides)

    def stored(self) -> Stored:
        return self

    def extent(self) -> tuple[File, int, int]:
        return self.blob.file, *self.blob.extent()

    def position(self, start: int, count: int) -> tuple[int, int, int] | None:
        if not self.contiguous or self.blob.block_hint() == WHOLE:
            return None
        return (self.offset + start) * self.dtype.size, (self.offset + start + count) * self.dtype.size, self.blob.size

    @property
    def bytes_needed(self) -> int:
        """How large the blob must be."""
        return (self.offset + reach(self.shape, self.strides)) * self.dtype.size if self.numel else 0

    @property
    def view(self) -> tuple[object, ...]:
        """Equal for two tensors that select the same bytes of their blobs."""
        return self.dtype, self.shape, self.offset, self.strides, self.blob.size

    def share_with(self, like: Stored) -> None:
        """Saves memory where thousands of ranks each have a piece of one tensor."""
        if (self.shape, self.strides) == (like.shape, like.strides):
            self.shape, self.strides, self.blob.name = like.shape, like.strides, like.blob.name

    def narrow(self, offsets: Shape, sizes: Shape) -> Stored:
        return Stored(self.dtype, sizes, self.blob, self.offset + distance(offsets, self.strides), self.strides)

    def block_hint(self) -> int:
        return max(self.blob.block_hint(), BLOCK if self.contiguous else strided_hint(self, self.strides))

    def boundary(self, position: int) -> int:
        return position if self.contiguous else strided_boundary(self.shape, self.strides, position)

    def spot_check(self) -> None:
        if self.numel and not self.blob.file.remote:
            self.blob.locate()

    def fill(self, start: int, out: memoryview) -> None:
        if self.contiguous:
            self._read(self.offset + start, out)
        else:
            costly = self.blob.block_hint() > BLOCK
            view = self.dtype.size, self.shape, self.offset, self.strides
            Gatherer(self._read, *view, costly, self._read_runs).fill(start, out)

    def _read_runs(self, position: int, stride: int, length: int, out: memoryview) -> bool:
        """Reading the first one here has the blob's CRC checked at the end, as it is after any short read."""
        (file, first), size = self.blob.locate(), self.dtype.size
        if length * size >= LEAST_TRACKED or not kernels.read_runs or file.descriptor() < 0:
            return False
        self._read(position, out[: length * size])
        return kernels.read_runs(file.descriptor(), first + position * size, stride * size, length * size, out)

    def _read(self, position: int, out: memoryview) -> None:
        self.blob.read_into(position * self.dtype.size, out)


def files_behind(tensor: LazyTensor) -> set[File]:
    return {leaf.extent()[0] for leaf in reachable([tensor]) if isinstance(leaf, Leaf)}


def storage_key(tensor: LazyTensor) -> Hashable:
    """Equal for tensors that are one view of one storage, as tied weights are."""
    return (tensor.blob, tensor.view) if isinstance(tensor, Stored) and tensor.numel else tensor
