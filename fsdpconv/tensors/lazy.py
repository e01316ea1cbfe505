"""The one abstraction: a tensor that can fill a buffer with a range of its elements."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

from fsdpconv.errors import Error
from fsdpconv.tensors.dtypes import DType

Shape = tuple[int, ...]
BLOCK = 2 << 20
LARGE_BLOCK = 16 << 20
HUGE_BLOCK = 96 << 20
WHOLE = 1 << 62
SMALL_CHUNK = 12 << 10
Stretch = tuple["LazyTensor", int, int]
"""A tensor, and the start and count of a run of its elements."""


def block_size(hint: int) -> int:
    return LARGE_BLOCK if hint == WHOLE else hint


class LazyTensor:
    # No ABCMeta: it makes isinstance several times slower, and there can be millions of tensors.
    __slots__ = ("dtype", "numel", "shape")
    is_by_product: ClassVar[bool] = False
    """Whether it costs next to nothing once the other tensors have been read."""

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype, self.shape, self.numel = dtype, shape, math.prod(shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.size

    @abstractmethod
    def fill(self, start: int, out: memoryview) -> None:
        """Fill the byte buffer `out` with the elements from `start` on, in row-major order."""

    def inputs(self) -> Sequence[LazyTensor]:
        """The tensors that `fill` reads."""
        return ()

    def touched(self, start: int, count: int) -> Iterable[Stretch]:
        """What filling these elements will read, so that it can be fetched ahead. More than that will do."""
        return [(tensor, 0, tensor.numel) for tensor in self.inputs()]

    def block_hint(self) -> int:
        """The bytes to fill at a time: more than BLOCK where a fill has a high fixed cost; WHOLE if order matters."""
        return max([tensor.block_hint() for tensor in self.inputs()], default=BLOCK)

    def boundary(self, position: int) -> int:
        """The first element, from this one on, before which a fill can end without computing more than it gives."""
        return position

    def reads_from_python(self) -> int:
        """About how many calls it takes to read all of it."""
        return len(self.inputs()) or 1

    def has_small_chunks(self) -> bool:
        """Whether its inputs are small stored chunks, which `fill` checks anyway and `spot_check` would read again."""
        return False

    def spot_check(self) -> None:
        """Raise if this tensor, apart from its inputs, cannot be read, going by metadata and headers."""

    def read(self, start: int = 0, count: int | None = None) -> bytearray:
        buffer = bytearray((self.numel - start if count is None else count) * self.dtype.size)
        if buffer:
            self.fill(start, memoryview(buffer))
        return buffer

    def spans(self, widest: int = 0) -> Iterator[tuple[int, int]]:
        """(start, count) steps that cover the tensor, each a block when an element takes `widest` bytes."""
        step = min(self.block_hint(), LARGE_BLOCK) // (widest or self.dtype.size)
        start = 0
        while start < self.numel:
            stop = self.boundary(min(start + step, self.numel))
            yield start, stop - start
            start = stop

    def fill_all(self, out: memoryview) -> None:
        size = self.dtype.size
        for start, count in self.spans():
            self.fill(start, out[start * size : (start + count) * size])


Tensors = dict[str, LazyTensor]


class Elementwise(LazyTensor):
    """Each of its elements comes from the same element of another tensor."""

    __slots__ = ("source",)

    def __init__(self, source: LazyTensor, dtype: DType | None = None) -> None:
        self.source, self.dtype, self.shape, self.numel = source, dtype or source.dtype, source.shape, source.numel

    def inputs(self) -> Sequence[LazyTensor]:
        return (self.source,)

    def touched(self, start: int, count: int) -> Iterable[Stretch]:
        return [(self.source, start, count)]

    def boundary(self, position: int) -> int:
        return self.source.boundary(position)


class Unreadable(LazyTensor):
    """Stands where a tensor should be, so that only a job that needs it is refused."""

    __slots__ = ("error",)

    def __init__(self, dtype: DType, shape: Shape, error: Error) -> None:
        super().__init__(dtype, shape)
        self.error = error

    def spot_check(self) -> None:
        raise self.error

    def fill(self, start: int, out: memoryview) -> None:
        raise self.error


class Deferred(LazyTensor):
    """A tensor that is not put together until it is chosen, as most of an optimizer's state never is."""

    __slots__ = ("_make", "_name", "kept")

    def __init__(self, dtype: DType, shape: Shape, make: Callable[[str, DType, Shape], LazyTensor], name: str) -> None:
        super().__init__(dtype, shape)
        self._make, self._name = make, name
        self.kept: LazyTensor | None = None

    def build(self) -> LazyTensor:
        return self.kept or self._make(self._name, self.dtype, self.shape)

    def inputs(self) -> Sequence[LazyTensor]:
        return (self.kept,) if self.kept else ()

    def fill(self, start: int, out: memoryview) -> None:
        built(self).fill(start, out)


def built(tensor: LazyTensor) -> LazyTensor:
    if not isinstance(tensor, Deferred):
        return tensor
    tensor.kept = tensor.build()
    return tensor.kept


class MetaTensor(LazyTensor):
    """A dtype and a shape without values, for working out what would become of a tensor."""

    __slots__ = ()

    def fill(self, start: int, out: memoryview) -> None:
        raise NotImplementedError("a meta tensor has no values")


def reachable(
    tensors: Iterable[LazyTensor], seen: set[LazyTensor] | None = None, *, small_chunks: bool = True
) -> Iterator[LazyTensor]:
    """The tensors and everything that they read, each once, except those already `seen`."""
    seen = set() if seen is None else seen
    pending = list(tensors)[::-1]
    while pending:
        tensor = pending.pop()
        if tensor not in seen:
            seen.add(tensor)
            yield tensor
            if small_chunks or not tensor.has_small_chunks():
                pending += reversed(tensor.inputs())


def spot_check(tensors: Iterable[LazyTensor], *, small_chunks: bool = True) -> None:
    for tensor in reachable(tensors, small_chunks=small_chunks):
        tensor.spot_check()


def same_bytes(first: LazyTensor, second: LazyTensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return first is second or all(first.read(*span) == second.read(*span) for span in first.spans())
