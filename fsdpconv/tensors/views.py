"""Tensors that select elements of another."""

from collections.abc import Sequence

from fsdpconv.tensors.lazy import LazyTensor, Shape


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

    def fill(self, start: int, out: memoryview) -> None:
        self.source.fill(self.start + start, out)


class Rows(LazyTensor):
    """Rows of another tensor, in a given order."""

    __slots__ = ("rows", "source")

    def __init__(self, source: LazyTensor, rows: Sequence[int]) -> None:
        super().__init__(source.dtype, (len(rows), *source.shape[1:]))
        self.source, self.rows = source, rows

    def inputs(self) -> Sequence[LazyTensor]:
        return (self.source,)

    def fill(self, start: int, out: memoryview) -> None:
        import numpy as np

        size, width = self.dtype.size, self.numel // len(self.rows)
        first, skipped = divmod(start, width)
        wanted = np.array(self.rows[first : -(-(start + len(out) // size) // width)])
        # Permutations stay within a head, so reading the span that the rows come from wastes little.
        low, high = int(wanted.min()), int(wanted.max()) + 1
        span = np.frombuffer(self.source.read(low * width, (high - low) * width), np.uint8)
        picked = span.reshape(high - low, width * size)[wanted - low].reshape(-1)
        out[:] = picked[skipped * size :][: len(out)].data


def rows_of(source: LazyTensor, first: int, count: int) -> Slice:
    return Slice(source, first * (source.numel // source.shape[0]), (count, *source.shape[1:]))


def unstack(source: LazyTensor) -> list[LazyTensor]:
    """The tensors along the first axis."""
    return [
        Slice(source, index * (source.numel // source.shape[0]), source.shape[1:]) for index in range(source.shape[0])
    ]
