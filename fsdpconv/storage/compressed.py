"""A compressed range of a file, read as the bytes that it stands for."""

from __future__ import annotations

import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator

from fsdpconv.errors import corrupt, missing_extra
from fsdpconv.storage.base import File

_STEP = 128 << 10
_MOST_CURSORS = 16
_threads = threading.local()

Decoder = Callable[[File], Iterator[bytes]]


def zstd(file: File) -> Iterator[bytes]:
    try:
        import zstandard
    except ImportError as error:
        raise missing_extra("zstd", f"{file} is compressed, and reading it") from error
    try:
        yield from zstandard.ZstdDecompressor().read_to_iter(file.stream(), read_size=1 << 20, write_size=_STEP)
    except zstandard.ZstdError as error:
        raise corrupt(file, str(error)) from error


def deflate(file: File) -> Iterator[bytes]:
    stream, inflater = file.stream(), zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        while not inflater.eof:
            packed = inflater.unconsumed_tail or stream.read(_STEP)
            block = inflater.decompress(packed, _STEP)
            if not packed and not block:
                return
            yield block
    except zlib.error as error:
        raise corrupt(file, str(error)) from error


class _Cursor:
    """A decoder in progress. It keeps its last output, which is where a zip's directory lies."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self.start = 0
        self.held = b""

    @property
    def stop(self) -> int:
        return self.start + len(self.held)

    def advance(self) -> bool:
        block = next(self._blocks, None)
        if block is not None:
            kept = self.held[-_STEP:]
            self.start, self.held = self.stop - len(kept), kept + block
        return block is not None


class Decompressed(File):
    """Each thread decodes forwards in constant memory; a step back starts again from the beginning."""

    sequential = True

    def __init__(self, packed: File, decoder: Decoder, most: int, size: int | None = None) -> None:
        self._packed, self._decoder, self._most, self._size = packed, decoder, most, size
        self.label, self.remote = packed.label, packed.remote

    def _cursor(self, offset: int) -> _Cursor:
        cursors: OrderedDict[Decompressed, _Cursor] = vars(_threads).setdefault("cursors", OrderedDict())
        if self not in cursors or cursors[self].start > offset:
            cursors[self] = _Cursor(self._decoder(self._packed))
        cursors.move_to_end(self)
        if len(cursors) > _MOST_CURSORS:
            cursors.popitem(last=False)
        return cursors[self]

    @property
    def size(self) -> int:
        if self._size is None:
            cursor = self._cursor(self._most)
            while cursor.advance():
                if cursor.stop > self._most:
                    raise corrupt(self, "a compressed item is larger than its metadata says")
            self._size = cursor.stop
        return self._size

    def read_into(self, offset: int, out: memoryview) -> None:
        cursor = self._cursor(offset)
        while out:
            if offset < cursor.stop:
                part = memoryview(cursor.held)[offset - cursor.start :][: len(out)]
                out[: len(part)] = part
                offset, out = offset + len(part), out[len(part) :]
            elif not cursor.advance():
                raise corrupt(self, "a compressed item ends early")
