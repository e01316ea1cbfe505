"""Files behind an fsspec URL, read by range with retries and no local copy."""

from __future__ import annotations

import posixpath
import threading
from bisect import bisect_right, insort
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any, NamedTuple

from fsdpconv.errors import SourceError
from fsdpconv.locations import Location
from fsdpconv.storage.base import Place, SourceFile
from fsdpconv.storage.crc import CrcTracker
from fsdpconv.storage.systems import System, connect

_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "blob_id", "mtime")
_GLANCE = 64 << 10


class RemoteFiles:
    """The remote files that one job has opened."""

    def __init__(self, crcs: CrcTracker) -> None:
        self.crcs = crcs
        self.files: dict[str, RemoteFile] = {}

    def place(self, location: Location) -> RemotePlace:
        return RemotePlace(*connect(location), self)

    def forget_listings(self) -> None:
        for system in {file.place.system for file in self.files.values()}:
            system.forget_listings()


class _Held(NamedTuple):
    start: int
    stop: int
    data: Future[bytes]


class RemoteFile(SourceFile):
    remote = True

    def __init__(self, place: RemotePlace, crcs: CrcTracker) -> None:
        self.place, self.label, self.crcs = place, str(place), crcs
        info = place.info()
        if info is None or info.get("size") is None:
            raise SourceError(f"{place} is missing, or its server does not tell its size.")
        self._size = int(info["size"])
        self.version = _version(info)
        self._held: list[_Held] = []
        self._lock = threading.Lock()
        self._glances: list[tuple[int, bytes]] | None = None

    @property
    def size(self) -> int:
        return self._size

    @contextmanager
    def browsing(self) -> Iterator[None]:
        self._glances = []
        try:
            yield
        finally:
            self._glances = None

    def fetch_ahead(self, start: int, stop: int, workers: Executor) -> Callable[[], None]:
        held = _Held(start, stop, workers.submit(self._fetch, start, stop))
        with self._lock:
            insort(self._held, held, key=lambda each: each.start)

        def release() -> None:
            held.data.cancel()
            with self._lock:
                self._held.remove(held)

        return release

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            first, data = self._from(offset, offset + len(out))
            part = memoryview(data)[offset - first :][: len(out)]
            out[: len(part)] = part
            offset, out = offset + len(part), out[len(part) :]

    def _from(self, start: int, stop: int) -> tuple[int, bytes]:
        """Bytes that include `start`, and where they begin."""
        with self._lock:
            index = bisect_right(self._held, start, key=lambda each: each.start)
            # The ranges of two windows may overlap.
            held = next((each for each in self._held[max(0, index - 2) : index] if start < each.stop), None)
            stop = min(stop, self._held[index].start) if index < len(self._held) else stop
        if held:
            return held.start, held.data.result()
        glances = self._glances
        if glances is None:
            return start, self._fetch(start, stop)
        if seen := next((each for each in glances if each[0] <= start < each[0] + len(each[1])), None):
            return seen
        first = max(0, min(start, self._size - _GLANCE))
        glances.append((first, self._fetch(first, max(stop, min(first + _GLANCE, self._size)))))
        return glances[-1]

    def _fetch(self, start: int, stop: int) -> bytes:
        try:
            return self.place.system.fetch(self.place.path, start, stop)
        except FileNotFoundError:
            raise self.changed() from None

    def require_unchanged(self) -> None:
        if self.place.system.may_change(self.place.path):
            if self.place.system.keeps_listings:  # So one request answers for every file in the folder.
                self.place.parent.listing_if_allowed()
            info = self.place.info()
            if info is None or _version(info) != self.version:
                raise self.changed()


def _version(info: dict[str, Any]) -> tuple[str, ...]:
    return tuple(str(info.get(field)) for field in _VERSION_FIELDS)


class RemotePlace(Place):
    remote = True

    def __init__(self, system: System, path: str, pool: RemoteFiles) -> None:
        self.system, self.path, self._pool = system, path, pool
        self.name = posixpath.basename(path)

    @property
    def parent(self) -> RemotePlace:
        return RemotePlace(self.system, self.system.parent_of(self.path), self._pool)

    def __truediv__(self, name: str) -> RemotePlace:
        return RemotePlace(self.system, posixpath.join(self.path, name), self._pool)

    def info(self) -> dict[str, Any] | None:
        return self.system.info(self.path)

    def is_dir(self) -> bool:
        return (self.info() or {}).get("type") == "directory"

    def is_file(self) -> bool:
        return (self.info() or {}).get("type") == "file"

    def listing(self) -> tuple[list[str], list[str]]:
        kinds = self.system.kinds_in(self.path)
        return [name for name in kinds if kinds[name] == "directory"], [name for name in kinds if kinds[name] == "file"]

    def open(self) -> RemoteFile:
        identity = self.identity()
        if identity not in self._pool.files:
            self._pool.files[identity] = RemoteFile(self, self._pool.crcs)
        return self._pool.files[identity]

    def identity(self) -> str:
        return self.system.identity_of(self.path)

    def __str__(self) -> str:
        return self.system.url_of(self.path)
