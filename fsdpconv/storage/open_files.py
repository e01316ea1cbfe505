"""Everything that one job reads."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from fsdpconv.locations import Location, PathLike, local_path
from fsdpconv.storage.base import Place, SourceFile
from fsdpconv.storage.crc import CrcTracker
from fsdpconv.storage.local import LocalFiles, LocalPlace

if TYPE_CHECKING:
    from fsdpconv.storage.remote import RemoteFiles


class OpenFiles:
    """Hands out places, and remembers the files opened through them."""

    def __init__(self) -> None:
        self.crcs = CrcTracker()
        self._local = LocalFiles(self.crcs)
        self._remote: RemoteFiles | None = None

    def place(self, location: PathLike) -> Place:
        if (path := local_path(location)) is not None:
            return LocalPlace(path, self._local)
        if self._remote is None:
            from fsdpconv.storage.remote import RemoteFiles

            self._remote = RemoteFiles(self.crcs)
        return self._remote.place(Location(location))

    @property
    def files(self) -> list[SourceFile]:
        return [*self._local.files.values(), *(self._remote.files.values() if self._remote else ())]

    @property
    def has_remote(self) -> bool:
        return self._remote is not None and bool(self._remote.files)

    def local_statuses(self) -> list[os.stat_result]:
        return [file.status for file in self._local.files.values()]

    def require_unchanged(self) -> None:
        if self._remote:
            self._remote.forget_listings()
        for file in self.files:
            file.require_unchanged()

    def close(self) -> None:
        with self._local.lock:
            self._local.closed = True
            for file in self.files:
                file.close()

    def __enter__(self) -> OpenFiles:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
