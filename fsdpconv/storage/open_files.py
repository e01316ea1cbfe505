"""Everything that one job reads."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from fsdpconv.storage.base import Place, SourceFile
from fsdpconv.storage.crc import Ledger
from fsdpconv.storage.local import LocalFiles, LocalPlace

if TYPE_CHECKING:
    from fsdpconv.storage.remote import RemoteFiles

PathLike = str | os.PathLike[str]
# s3://bucket/run, simplecache::https://host/run
_URL = re.compile(r"([a-z]+::)*[a-z][a-z0-9+]+://")


def is_url(location: PathLike) -> bool:
    return _URL.match(os.fspath(location)) is not None


class OpenFiles:
    """Hands out places, and remembers the files opened through them."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self._local = LocalFiles(self.ledger)
        self._remote: RemoteFiles | None = None

    def place(self, location: PathLike) -> Place:
        text = os.fspath(location).removeprefix("file://")
        if not is_url(text):
            return LocalPlace(os.path.expanduser(text), self._local)
        if self._remote is None:
            from fsdpconv.storage.remote import RemoteFiles

            self._remote = RemoteFiles(self.ledger)
        return self._remote.place(text)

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
