"""Local files, read by position with a bounded number of descriptors."""

from __future__ import annotations

import os
import threading
from contextlib import suppress

from fsdpconv.errors import ForbiddenError, SourceError
from fsdpconv.storage.base import Place, SourceFile
from fsdpconv.storage.crc import CrcTracker

_READ_AHEAD_FROM = 8 << 20
_LARGEST_READ = 1 << 30  # macOS refuses more than 2 GiB at once.


def _unreadable(path: str, error: OSError) -> SourceError:
    kind = ForbiddenError if isinstance(error, PermissionError) else SourceError
    return kind(f"Cannot read {path}: {error.strerror or error}. Nothing was changed.")


class LocalFiles:
    """The local files that one job reads. The first few stay open; the others are opened for each read."""

    def __init__(self, crcs: CrcTracker) -> None:
        self.crcs = crcs
        self.files: dict[str, LocalFile] = {}
        self.lock = threading.Lock()
        self.room = min(os.sysconf("SC_OPEN_MAX") // 4, 4096) if hasattr(os, "sysconf") else 64
        self.closed = False


class LocalFile(SourceFile):
    def __init__(self, path: str, label: str, pool: LocalFiles) -> None:
        self.path, self.label, self._pool = path, label, pool
        try:
            self.status = os.stat(path)
        except OSError as error:
            raise _unreadable(label, error) from error
        self.version = (self.status.st_size, self.status.st_mtime_ns, self.status.st_ctime_ns)
        self.crcs, self.written_at = pool.crcs, self.status.st_mtime
        self._descriptor = -1
        self._seek_lock = threading.Lock()

    @property
    def size(self) -> int:
        return self.status.st_size

    def read_into(self, offset: int, out: memoryview) -> None:
        try:
            is_simple = self._descriptor >= 0 and len(out) <= _LARGEST_READ and hasattr(os, "preadv")
            if is_simple and os.preadv(self._descriptor, [out], offset) == len(out):  # There can be millions.
                return
            descriptor = self._descriptor if self._descriptor >= 0 else self._open()
            try:
                count = self._read_some(descriptor, offset, out)
                while count < len(out):
                    if not count:
                        raise self.changed()
                    offset, out = offset + count, out[count:]
                    count = self._read_some(descriptor, offset, out)
            finally:
                if descriptor != self._descriptor and not self._pool.closed:
                    os.close(descriptor)
        except OSError as error:
            raise _unreadable(self.label, error) from error

    def descriptor(self) -> int:
        try:
            if self._descriptor < 0 and (opened := self._open()) != self._descriptor:
                os.close(opened)
        except OSError as error:
            raise _unreadable(self.label, error) from error
        return self._descriptor

    def _read_some(self, descriptor: int, offset: int, out: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(descriptor, [out if len(out) <= _LARGEST_READ else out[:_LARGEST_READ]], offset)
        with self._seek_lock:
            os.lseek(descriptor, offset, os.SEEK_SET)
            data = os.read(descriptor, min(len(out), 1 << 20))
        out[: len(data)] = data
        return len(data)

    def _open(self) -> int:
        if self._pool.closed:
            raise SourceError(f"Cannot read {self}: the checkpoint has been closed.")
        descriptor = os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        if hasattr(os, "posix_fadvise") and self.size > _READ_AHEAD_FROM:
            with suppress(OSError):  # It is only a hint, to read further ahead on a cold cache.
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        with self._pool.lock:
            if self._descriptor < 0 and self._pool.room > 0:
                self._descriptor, self._pool.room = descriptor, self._pool.room - 1
        return descriptor

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def require_unchanged(self) -> None:
        try:
            now = os.stat(self.path)
        except OSError as error:
            raise self.changed() from error
        then = self.status
        # A writer can put mtime back, but not ctime. chmod, chown and a new hard link move ctime too.
        is_touched_unseen = now.st_ctime_ns != then.st_ctime_ns and _access(now) == _access(then)
        if is_touched_unseen or _contents(now) != _contents(then):
            raise self.changed()


def _contents(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns


def _access(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink


class LocalPlace(Place):
    def __init__(self, path: str, pool: LocalFiles) -> None:
        # Folding `..` away would change the meaning of a path that passes through a symlink.
        self.path = path if os.pardir in path.split(os.sep) else os.path.normpath(path)
        self.name = os.path.basename(os.path.abspath(path))
        self._pool = pool

    @property
    def parent(self) -> LocalPlace:
        head, tail = os.path.split(self.path)
        plain = tail not in ("", os.curdir, os.pardir)
        return LocalPlace((head or os.curdir) if plain else os.path.join(self.path, os.pardir), self._pool)

    def __truediv__(self, name: str) -> LocalPlace:
        return LocalPlace(os.path.join(self.path, name), self._pool)

    def is_dir(self) -> bool:
        return os.path.isdir(self.path)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def listing(self) -> tuple[list[str], list[str]]:
        try:
            with os.scandir(self.path) as entries:
                paths = [(entry.name, entry.path) for entry in entries]
        except OSError as error:
            raise _unreadable(self.path, error) from error
        return [n for n, path in paths if os.path.isdir(path)], [n for n, path in paths if os.path.isfile(path)]

    def open(self) -> LocalFile:
        path = os.path.join(os.getcwd(), self.path)
        if path not in self._pool.files:
            self._pool.files[path] = LocalFile(path, self.path, self._pool)
        return self._pool.files[path]

    def identity(self) -> str:
        return os.path.realpath(self.path)

    def __str__(self) -> str:
        return self.path
