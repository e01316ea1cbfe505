"""Small tensors that are written one after another, read in one call.

With a call for each, threads would spend their time handing the interpreter's lock to each other.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import cast

from fsdpconv.readers.dcp.small_chunks import SmallChunks, Source
from fsdpconv.tensors import kernels
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.lazy import BLOCK, LazyTensor
from fsdpconv.tensors.scanning import Scanned, unscanned

_BATCH_BYTES = BLOCK // 4


class _Batch(LazyTensor):
    """Its members are SmallChunks, scanned or not."""

    __slots__ = ("_members",)

    def __init__(self, members: list[LazyTensor]) -> None:
        super().__init__(members[0].dtype, (sum([tensor.numel for tensor in members]),))
        self._members = members

    def inputs(self) -> Sequence[LazyTensor]:
        return self._members

    def block_hint(self) -> int:
        return BLOCK

    def boundary(self, position: int) -> int:
        return self.numel if position else 0

    def reads_from_python(self) -> int:
        return 1

    def fill(self, start: int, out: memoryview) -> None:
        """All of it, since it has no boundary inside."""
        assert (start, len(out)) == (0, self.nbytes)
        stored = cast(list[SmallChunks], list(map(unscanned, self._members)))
        is_read = stored[0].source.read([group for chunks in stored for group in chunks.groups()], out)
        for tensor, chunks in zip(self._members, stored, strict=True):
            size = tensor.nbytes
            part, out = out[:size], out[size:]
            if not is_read:
                tensor.fill(0, part)
                continue
            chunks.take_as_read(part)
            if isinstance(tensor, Scanned):
                tensor.look_at(0, part)


def in_batches(tensors: Iterable[LazyTensor]) -> Iterator[LazyTensor]:
    """Tensors with the same bytes, end to end."""
    for kind, alike in groupby(tensors, _kind):
        if kind is None:
            yield from alike
            continue
        members: list[LazyTensor] = []
        room = _BATCH_BYTES
        for tensor in alike:
            if (size := tensor.nbytes) > room:
                yield _Batch(members)
                members, room = [], _BATCH_BYTES
            members.append(tensor)
            room -= size
        yield _Batch(members)


def _kind(tensor: LazyTensor) -> tuple[Source, DType] | None:
    """What the tensors of a batch share. None for one that is read alone."""
    chunks = unscanned(tensor)
    if kernels.read_chunks and isinstance(chunks, SmallChunks) and chunks.nbytes <= _BATCH_BYTES:
        return chunks.source, chunks.dtype
    return None
