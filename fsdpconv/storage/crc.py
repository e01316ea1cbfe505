"""Checks stored CRCs against the bytes as they are read, in whatever order and by whichever threads."""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING, Protocol

from zlib_ng.zlib_ng import crc32, crc32_combine

from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError
from fsdpconv.notes import Notes
from fsdpconv.text import size

if TYPE_CHECKING:
    from fsdpconv.storage.base import File

_STEP = 1 << 20
# Shorter local reads are not kept track of: going over their bytes again in one sweep is cheaper.
LEAST_TRACKED = 16 << 10


class Guarded(Protocol):
    """Bytes that one CRC covers."""

    file: File
    name: str
    size: int
    is_checked: bool
    """Whether they have been checked, or found to have no CRC."""

    def stored_crc(self) -> int | None: ...

    def may_have_crc(self) -> bool: ...

    def locate(self) -> tuple[File, int]: ...


class _Tally:
    """The stretches that have been read, sorted and apart, each with its CRC."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.stops: list[int] = []
        self.crcs: list[int] = []

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        first, last = bisect_right(self.stops, start), bisect_left(self.starts, stop)
        edges = zip([start, *self.stops[first:last]], [*self.starts[first:last], stop], strict=True)
        return [(low, high) for low, high in edges if low < high]

    def add(self, start: int, stop: int, crc: int) -> None:
        """Unless another thread has meanwhile added any of it."""
        first = last = bisect_right(self.stops, start)
        if first < len(self.starts) and self.starts[first] < stop:
            return
        if last < len(self.starts) and self.starts[last] == stop:
            crc, stop = crc32_combine(crc, self.crcs[last], self.stops[last] - stop), self.stops[last]
            last += 1
        if first and self.stops[first - 1] == start:
            first -= 1
            crc, start = crc32_combine(self.crcs[first], crc, stop - start), self.starts[first]
        self.starts[first:last], self.stops[first:last], self.crcs[first:last] = [start], [stop], [crc]


class CrcTracker:
    """One job's. It does nothing until `begin`."""

    def __init__(self) -> None:
        self.is_on = False
        self.mismatches: list[tuple[str, str]] = []
        """The tensor and the file of each."""
        self.bytes_without_crc = 0
        self._raises = True
        self._tallies: dict[Guarded, _Tally] = {}
        self._lock = threading.Lock()

    def begin(self, *, raises: bool = True) -> None:
        self.is_on, self._raises = True, raises

    def record(self, blob: Guarded, offset: int, data: memoryview) -> None:
        """`data` has just been read from `offset` in the blob, which is not checked yet."""
        if len(data) == blob.size or not blob.may_have_crc():
            self._check(blob, crc32(data) if blob.may_have_crc() else 0)
            return
        is_tracked = len(data) >= LEAST_TRACKED or blob.file.remote or blob.file.sequential
        with self._lock:
            tally = self._tallies.get(blob) or self._tallies.setdefault(blob, _Tally())
            gaps = tally.gaps(offset, offset + len(data)) if is_tracked else ()
        for start, stop in gaps:
            self._add(blob, tally, start, data[start - offset : stop - offset])

    def _add(self, blob: Guarded, tally: _Tally, start: int, data: memoryview) -> None:
        crc = crc32(data)
        with self._lock:
            tally.add(start, start + len(data), crc)
            is_whole = tally.starts[0] == 0 and tally.stops[0] == blob.size
        if is_whole:
            self._check(blob, tally.crcs[0])

    def _check(self, blob: Guarded, crc: int) -> None:
        stored = blob.stored_crc()
        with self._lock:
            self._tallies.pop(blob, None)
            if blob.is_checked:
                return
            blob.is_checked = stored in (None, crc) or not self._raises
            self.bytes_without_crc += blob.size if stored is None else 0
        if stored not in (None, crc):
            self.report(blob.name, blob.file)

    def report(self, name: str, file: File) -> None:
        file.require_unchanged()
        self.mismatches.append((name, str(file)))
        if self._raises:
            raise DamagedError(f"{name} is damaged. {mismatch(file)}", Code.CRC)

    def complete(self, blob: Guarded) -> None:
        """Read whatever of the blob has not been, and check it."""
        if not blob.is_checked and not (blob.size and blob.may_have_crc()):
            self._check(blob, 0)
        if blob.is_checked:
            return
        with self._lock:
            tally = self._tallies.setdefault(blob, _Tally())
            gaps = tally.gaps(0, blob.size)
        (file, first), step = blob.locate(), _STEP * (16 if blob.file.remote else 1)
        buffer = memoryview(bytearray(min(step, max((stop - start for start, stop in gaps), default=0))))
        for start, stop in gaps:
            for offset in range(start, stop, step):
                file.read_into(first + offset, block := buffer[: stop - offset])
                self._add(blob, tally, offset, block)

    def finish(self) -> None:
        """Check the blobs that were read in part."""
        for blob in list(self._tallies):
            self.complete(blob)
            self._tallies.pop(blob, None)

    def tell(self, notes: Notes) -> None:
        if self.bytes_without_crc:
            notes.tell(f"{size(self.bytes_without_crc)} of the source has no stored CRC, and so was not checked.")


def mismatch(file: object) -> str:
    return (
        f"Its bytes in {file} do not match the CRC that was saved with them: the file was corrupted on disk or in a "
        "copy. Copy it again from the original."
    )
