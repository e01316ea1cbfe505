"""A compressed range of a file, read as the bytes that it stands for."""

from __future__ import annotations

import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable

from fsdpconv.errors import corrupt, missing_extra
from fsdpconv.storage.base import File

_STEP = 64 << 10
_STRIDE = 512 << 10
# A tensor's column shards are all read at once, each through a decoder with a window of a few MB.
_MOST_CURSORS = 128
_threads = threading.local()

Reader = Callable[[memoryview], int]
"""Fills the start of a buffer with the next bytes, and says how many. None are left once it says 0."""
Decoder = Callable[[File], Reader]


def zstd(file: File) -> Reader:
    try:
        import zstandard
    except ImportError as error:
        raise missing_extra("zstd", f"{file} is compressed, and reading it") from error
    stream = zstandard.ZstdDecompressor().stream_reader(file.stream(), read_size=1 << (20 if file.remote else 17))

    def read(out: memoryview) -> int:
        try:
            return int(stream.readinto(out))
        except zstandard.ZstdError as error:
            raise corrupt(file, str(error)) from error

    return read


def deflate(file: File) -> Reader:
    stream, inflater = file.stream(), zlib.decompressobj(-zlib.MAX_WBITS)

    def read(out: memoryview) -> int:
        block, packed = b"", b"any"
        try:
            while packed and not block and not inflater.eof:
                packed = inflater.unconsumed_tail or stream.read(_STEP)
                block = inflater.decompress(packed, len(out))
        except zlib.error as error:
            raise corrupt(file, str(error)) from error
        out[: len(block)] = block
        return len(block)

    return read


class _Cursor:
    """A decoder in progress. It keeps what it has last skipped or looked at, since parsing goes back a little."""

    def __init__(self, read: Reader) -> None:
        self._read = read
        self.start = 0
        self.held = b""

    @property
    def stop(self) -> int:
        return self.start + len(self.held)

    def advance(self) -> bool:
        block = memoryview(bytearray(_STEP))
        count = self._read(block)
        kept = self.held[-2 * _STEP :]
        self.start, self.held = self.stop - len(kept), kept + block[:count]
        return count > 0

    def skip_towards(self, offset: int) -> None:
        """Decode what lies far before `offset` without keeping it."""
        if offset - self.stop > _STRIDE + 2 * _STEP:
            scratch = memoryview(bytearray(_STRIDE))
            while offset - self.stop > _STRIDE + 2 * _STEP and self.pass_on(scratch):
                pass

    def pass_on(self, out: memoryview) -> int:
        """Decode straight into `out`."""
        count = self._read(out)
        self.start, self.held = self.stop + count, b""
        return count


class Decompressed(File):
    """Each thread decodes forwards in constant memory; a step back starts again from the beginning."""

    sequential = True

    def __init__(self, packed: File, decoder: Decoder, most: int, size: int | None = None) -> None:
        self._packed, self._decoder, self._most, self._size = packed, decoder, most, size
        self.label, self.remote, self.crcs = packed.label, packed.remote, packed.crcs

    def _cursor(self, offset: int) -> _Cursor:
        cursors = _cursors()
        if self not in cursors or cursors[self].start > offset:
            cursors[self] = _Cursor(self._decoder(self._packed))
        cursors.move_to_end(self)
        if len(cursors) > _MOST_CURSORS:
            cursors.popitem(last=False)
        return cursors[self]

    def release(self) -> None:
        """This thread has read what it wanted."""
        _cursors().pop(self, None)

    @property
    def size(self) -> int:
        """It takes decoding everything to find out."""
        if self._size is None:
            cursor = self._cursor(self._most)
            while cursor.advance():
                if cursor.stop > self._most:
                    raise corrupt(self, "a compressed item is larger than its metadata says")
            self._size = cursor.stop
        return self._size

    def peek(self) -> bytes:
        """The first few kB, without finding out the size."""
        cursor = self._cursor(0)
        if not cursor.held:
            cursor.advance()
        return cursor.held

    def read_into(self, offset: int, out: memoryview) -> None:
        cursor = self._cursor(offset)
        cursor.skip_towards(offset)
        while out:
            if offset < cursor.stop:
                part = memoryview(cursor.held)[offset - cursor.start :][: len(out)]
                out[: (count := len(part))] = part
            elif offset == cursor.stop and len(out) >= _STEP:
                count = cursor.pass_on(out) or -1
            else:
                count = 0 if cursor.advance() else -1
            if count < 0:
                raise corrupt(self, "a compressed item ends early")
            offset, out = offset + count, out[count:]
        if offset == self._size and offset > 4 * _STEP:
            self.release()


def _cursors() -> OrderedDict[Decompressed, _Cursor]:
    cursors: OrderedDict[Decompressed, _Cursor] = vars(_threads).setdefault("cursors", OrderedDict())
    return cursors
