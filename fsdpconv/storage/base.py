"""Files as byte ranges, and places that hold them."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, BinaryIO, cast

from fsdpconv import jsonfile, limits
from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError, ForbiddenError, SourceError
from fsdpconv.storage.crc import CrcTracker

_END = 2 << 10
_LFS_MAGIC = b"version https://git-lfs"


class File(ABC):
    """Random access to bytes. Reading is safe from many threads."""

    label: str
    remote = False
    sequential = False
    """Whether reading backwards is costly."""
    crcs: CrcTracker
    written_at: float | None = None

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill all of `out`, or raise."""

    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes; fewer only at the end of the file."""
        buffer = bytearray(max(0, min(length, self.size - offset)))
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def stream(self) -> BinaryIO:
        """The file as a Python stream, for libraries that want one."""
        return cast(BinaryIO, _Stream(self))

    def descriptor(self) -> int:
        """One that stays open until the job's files are closed, or -1."""
        return -1

    def browsing(self) -> AbstractContextManager[None]:
        """For a block that makes many small reads close together, as parsing does."""
        return nullcontext()

    def fetch_ahead(self, start: int, stop: int, workers: Executor) -> Callable[[], None]:
        """Start to fetch a range that will be read, and keep it until the returned function is called."""
        return lambda: None

    def require_unchanged(self) -> None:  # noqa: B027 - only a whole file can tell
        """Raise if the file is no longer as it was when it was first seen."""

    def is_lfs_pointer(self) -> bool:
        return self.size < 1024 and self.read(0, len(_LFS_MAGIC)) == _LFS_MAGIC

    def refuse_lfs_pointer(self) -> None:
        if self.is_lfs_pointer():
            raise DamagedError(
                f"{self} is a git-lfs pointer, not the data. Nothing is lost: run `git lfs pull` in that repository."
            )

    def read_json(self) -> dict[str, Any]:
        self.refuse_lfs_pointer()
        limits.enforce(self.size, limits.JSON_BYTES, "bytes of JSON", self)
        return jsonfile.parse_object(self.read(0, self.size), self)

    def __str__(self) -> str:
        return self.label


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("position before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        size = self._file.size - self._position if size < 0 else size
        limits.enforce(size, limits.DIRECTORY_BYTES, "bytes in a zip directory", self._file)
        data = self._file.read(self._position, size)
        self._position += len(data)
        return data


class Window(File):
    """A range of another file."""

    def __init__(self, file: File, start: int, length: int) -> None:
        self._file, self._start, self._length = file, start, length
        self._ends: dict[int, bytes] = {}
        self.label, self.remote, self.sequential = file.label, file.remote, file.sequential
        self.crcs = file.crcs

    @property
    def size(self) -> int:
        return self._length

    def read_into(self, offset: int, out: memoryview) -> None:
        # Parsing a zip takes many tiny reads at its two ends, and each would be a request.
        if not (self.remote and self._read_at_an_end(offset, out)):
            self._file.read_into(self._start + offset, out)

    def _read_at_an_end(self, offset: int, out: memoryview) -> bool:
        for first in (0, max(0, self._length - _END)):
            if first <= offset and offset + len(out) <= min(first + _END, self._length):
                if first not in self._ends:
                    self._ends[first] = self._file.read(self._start + first, min(_END, self._length))
                out[:] = self._ends[first][offset - first :][: len(out)]
                return True
        return False


class SourceFile(File):
    """A whole file, as it was when it was first seen."""

    version: tuple[object, ...]
    """Changes when the file is rewritten, and is the same on every machine that shares the file system."""

    @abstractmethod
    def require_unchanged(self) -> None: ...

    def close(self) -> None:
        """Release what the file holds."""

    def changed(self) -> SourceError:
        return SourceError(
            f"{self} changed while it was being read. Is a job still saving or rotating this checkpoint? "
            "Wait for it, then run again.",
            Code.SOURCE_CHANGED,
        )


class Place(ABC):
    """A path or URL. Its string form is what a user would type."""

    name: str
    remote = False

    @property
    @abstractmethod
    def parent(self) -> Place: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Place: ...

    @abstractmethod
    def is_dir(self) -> bool: ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def listing(self) -> tuple[list[str], list[str]]:
        """The names of the folders and of the files inside."""

    def listing_if_allowed(self) -> tuple[list[str], list[str]]:
        """For a folder that is only looked into in passing. One that is closed to us counts as empty."""
        try:
            return self.listing()
        except ForbiddenError:
            return [], []

    @abstractmethod
    def open(self) -> SourceFile: ...

    @abstractmethod
    def identity(self) -> str:
        """Equal for two spellings of one place."""
