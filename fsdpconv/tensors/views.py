"""Tensors that select or reorder the elements of another. A view of a view reads the first one's source directly."""

from collections.abc import Iterable, Sequence

from fsdpconv.tensors.boxes import boxes_of_range, row_major_strides
from fsdpconv.tensors.gathering import Gatherer, distance, is_contiguous, reach, strided_boundary, strided_hint
from fsdpconv.tensors.lazy import BLOCK, LazyTensor, Shape, Stretch


class Slice(LazyTensor):
    """A run of another tensor's elements, given a shape: a parameter in a flat one, or one expert of a stack."""

    __slots__ = ("source", "start")

    def __init__(self, source: LazyTensor, start: int, shape: Shape) -> None:
        super().__init__(source.dtype, shape)
        if start + self.numel > source.numel:
            raise ValueError("a slice reaches past its source")
        self.source, self.start = source, start

    def inputs(self) -> Sequence[LazyTensor]:
        return (self.source,)

    def touched(self, start: int, count: int) -> Iterable[Stretch]:
        return [(self.source, self.start + start, count)]

    def boundary(self, position: int) -> int:
        return min(self.source.boundary(self.start + position) - self.start, self.numel)

    def fill(self, start: int, out: memoryview) -> None:
        self.source.fill(self.start + start, out)


class Strided(LazyTensor):
    """Elements of another tensor, picked by an offset and strides as torch.as_strided picks them."""

    __slots__ = ("offset", "source", "strides")

    def __init__(self, source: LazyTensor, shape: Shape, offset: int, strides: Shape) -> None:
        super().__init__(source.dtype, shape)
        self.source, self.offset, self.strides = source, offset, strides

    def inputs(self) -> Sequence[LazyTensor]:
        return (self.source,)

    def touched(self, start: int, count: int) -> Iterable[Stretch]:
        for corner, sizes in boxes_of_range(self.shape, start, count):
            yield self.source, self.offset + distance(corner, self.strides), reach(sizes, self.strides)

    def block_hint(self) -> int:
        return max(self.source.block_hint(), strided_hint(self, self.strides))

    def boundary(self, position: int) -> int:
        return strided_boundary(self.shape, self.strides, position)

    def fill(self, start: int, out: memoryview) -> None:
        costly = self.source.block_hint() > BLOCK
        Gatherer(self.source.fill, self.dtype.size, self.shape, self.offset, self.strides, costly).fill(start, out)


def _geometry(tensor: LazyTensor) -> tuple[LazyTensor, int, Shape]:
    """What a tensor reads, from which offset, and with which strides."""
    if isinstance(tensor, Strided):
        return tensor.source, tensor.offset, tensor.strides
    if isinstance(tensor, Slice):
        return tensor.source, tensor.start, row_major_strides(tensor.shape)
    return tensor, 0, row_major_strides(tensor.shape)


def _view(source: LazyTensor, shape: Shape, offset: int, strides: Shape) -> LazyTensor:
    if 0 in shape:
        return Slice(source, 0, shape)
    if not is_contiguous(shape, strides):
        return Strided(source, shape, offset, strides)
    return source if shape == source.shape else Slice(source, offset, shape)


def narrow(tensor: LazyTensor, axis: int, first: int, count: int) -> LazyTensor:
    source, offset, strides = _geometry(tensor)
    shape = (*tensor.shape[:axis], count, *tensor.shape[axis + 1 :])
    return _view(source, shape, offset + first * strides[axis], strides)


def unstack(tensor: LazyTensor, axis: int = 0) -> list[LazyTensor]:
    """The tensors along an axis, without that axis."""
    source, offset, strides = _geometry(tensor)
    shape, kept_strides = (*tensor.shape[:axis], *tensor.shape[axis + 1 :]), (*strides[:axis], *strides[axis + 1 :])
    return [_view(source, shape, offset + index * strides[axis], kept_strides) for index in range(tensor.shape[axis])]


def transpose(tensor: LazyTensor, first: int, second: int) -> LazyTensor:
    source, offset, strides = _geometry(tensor)
    order = list(range(len(tensor.shape)))
    order[first], order[second] = order[second], order[first]
    return _view(source, tuple(tensor.shape[axis] for axis in order), offset, tuple(strides[axis] for axis in order))


def reshape(tensor: LazyTensor, shape: Shape) -> LazyTensor:
    if shape == tensor.shape:
        return tensor
    return Slice(tensor.source, tensor.start, shape) if isinstance(tensor, Slice) else Slice(tensor, 0, shape)
