"""Files behind an fsspec URL, read by range with retries and no local copy."""

from __future__ import annotations

import posixpath
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from fsdpconv.errors import SourceError, UnsupportedError, missing_extra
from fsdpconv.storage import hub
from fsdpconv.storage.base import Place, SourceFile
from fsdpconv.storage.retries import retried

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "blob_id", "mtime")
_CACHE_BYTES = 256 << 20
_PAGE_BYTES = 8 << 20
_SMALL_RANGE = 1 << 20


class RemoteFiles:
    """The remote files that one job has opened, and the pages fetched ahead for them."""

    def __init__(self) -> None:
        self.files: dict[str, RemoteFile] = {}
        self._lock = threading.Lock()
        self._pages: OrderedDict[tuple[RemoteFile, int, int], Future[bytes]] = OrderedDict()
        self._cached = 0

    def place(self, url: str) -> RemotePlace:
        scheme = url.partition("://")[0]
        try:
            from fsspec.core import url_to_fs

            # Fresh listings: a cached one would hide a source that changed.
            system, path = url_to_fs(url, skip_instance_cache=True)
        except ImportError as error:
            raise missing_extra(_EXTRAS.get(scheme, "remote"), f"Reading {scheme}:// ({error})") from error
        except ValueError as error:
            raise UnsupportedError(f"Cannot open {url}: {error}.") from error
        return RemotePlace(system, path.rstrip("/"), self)

    def forget_listings(self) -> None:
        for file in self.files.values():
            file.forget_listing()

    def page_size(self) -> int:
        """Small enough that a page of every file fits in the cache several times."""
        return min(_PAGE_BYTES, _CACHE_BYTES // (4 * len(self.files)))

    def page(self, file: RemoteFile, start: int, stop: int) -> bytes:
        """Fetch a page once, however many threads want it."""
        key = (file, start, stop)
        with self._lock:
            mine = key not in self._pages
            future = self._pages.setdefault(key, Future())
            self._pages.move_to_end(key)
            self._cached += mine * (stop - start)
            while self._cached > _CACHE_BYTES:
                (_, first, last), _ = self._pages.popitem(last=False)
                self._cached -= last - first
        if mine:
            try:
                future.set_result(file.fetch(start, stop))
            except BaseException as error:
                future.set_exception(error)
        return future.result()


class RemoteFile(SourceFile):
    remote = True

    def __init__(self, place: RemotePlace, pool: RemoteFiles) -> None:
        self._place, self._pool, self.label = place, pool, str(place)
        info = place.info()
        if info is None or info.get("size") is None:
            raise SourceError(f"{place} is missing, or its server does not tell its size.")
        self._size = int(info["size"])
        self.version = self._version(info)
        self._small: set[tuple[int, int]] = set()
        self._pages: list[tuple[int, int]] | None = []

    @staticmethod
    def _version(info: dict[str, Any]) -> tuple[str, ...]:
        return tuple(str(info.get(field)) for field in _VERSION_FIELDS)

    @property
    def size(self) -> int:
        return self._size

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._small.update((start, stop) for start, stop in ranges if stop - start <= _SMALL_RANGE)
        self._pages = None

    def _merged(self) -> list[tuple[int, int]]:
        """Small ranges that touch, joined into pages. No byte between two ranges is ever fetched."""
        pages: list[tuple[int, int]] = []
        for start, stop in sorted(self._small):
            if pages and start <= pages[-1][1] and stop - pages[-1][0] <= self._pool.page_size():
                pages[-1] = (pages[-1][0], max(stop, pages[-1][1]))
            else:
                pages.append((start, stop))
        return pages

    def read_into(self, offset: int, out: memoryview) -> None:
        if not out:
            return
        pages = self._pages
        if pages is None:
            pages = self._pages = self._merged()
        index = bisect_right(pages, (offset, self._size)) - 1
        if index >= 0 and offset + len(out) <= pages[index][1]:
            start, stop = pages[index]
            out[:] = memoryview(self._pool.page(self, start, stop))[offset - start : offset - start + len(out)]
        else:
            out[:] = self.fetch(offset, offset + len(out))

    def fetch(self, start: int, stop: int) -> bytes:
        def request() -> bytes:
            system, path = self._place.system, self._place.path
            data: bytes = (
                hub.fetch(system, path, start, stop)
                if hub.serves(system)
                else system.cat_file(path, start=start, end=stop)
            )
            if len(data) != stop - start:
                raise OSError(f"the server sent {len(data):,} bytes where {stop - start:,} were asked for")
            return data

        try:
            return retried(self.label, request)
        except FileNotFoundError as error:
            raise self.changed() from error

    def forget_listing(self) -> None:
        self._place.system.invalidate_cache()

    def require_unchanged(self) -> None:
        if hub.is_pinned(self._place.system, self._place.path):
            return
        self._place.parent.listing()  # fsspec keeps it, so one request answers for every file in the folder.
        info = self._place.info()
        if info is None or self._version(info) != self.version:
            raise self.changed()


class RemotePlace(Place):
    remote = True

    def __init__(self, system: Any, path: str, pool: RemoteFiles) -> None:
        self.system, self.path, self._pool = system, path, pool
        self.name = posixpath.basename(path)

    @property
    def parent(self) -> RemotePlace:
        return RemotePlace(self.system, posixpath.dirname(self.path), self._pool)

    def __truediv__(self, name: str) -> RemotePlace:
        return RemotePlace(self.system, f"{self.path}/{name}", self._pool)

    def info(self) -> dict[str, Any] | None:
        try:
            return retried(str(self), lambda: dict(self.system.info(self.path)))
        except FileNotFoundError:
            return None

    def is_dir(self) -> bool:
        return (self.info() or {}).get("type") == "directory"

    def is_file(self) -> bool:
        return (self.info() or {}).get("type") == "file"

    def listing(self) -> tuple[list[str], list[str]]:
        try:
            entries = retried(str(self), lambda: list(self.system.ls(self.path, detail=True)))
        except FileNotFoundError:
            return [], []
        kinds = {
            posixpath.basename(e["name"].rstrip("/")): e["type"] for e in entries if e["name"].rstrip("/") != self.path
        }
        return [n for n, kind in kinds.items() if kind == "directory"], [
            n for n, kind in kinds.items() if kind == "file"
        ]

    def open(self) -> RemoteFile:
        url = str(self)
        if url not in self._pool.files:
            self._pool.files[url] = RemoteFile(self, self._pool)
        return self._pool.files[url]

    def identity(self) -> str:
        return str(self)

    def __str__(self) -> str:
        return str(self.system.unstrip_protocol(self.path))
