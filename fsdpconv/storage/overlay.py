"""A remote folder, of which a local cache holds some files."""

from __future__ import annotations

from fsdpconv.storage.base import Place, SourceFile


class Overlay(Place):
    remote = True

    def __init__(self, cache: Place, origin: Place) -> None:
        self._cache, self._origin, self.name = cache, origin, origin.name

    @property
    def parent(self) -> Overlay:
        return Overlay(self._cache.parent, self._origin.parent)

    def __truediv__(self, name: str) -> Overlay:
        return Overlay(self._cache / name, self._origin / name)

    def is_dir(self) -> bool:
        return self._cache.is_dir() or self._origin.is_dir()

    def is_file(self) -> bool:
        return self._cache.is_file() or self._origin.is_file()

    def listing(self) -> tuple[list[str], list[str]]:
        return self._origin.listing()

    def open(self) -> SourceFile:
        return (self._cache if self._cache.is_file() else self._origin).open()

    def identity(self) -> str:
        return self._origin.identity()

    def __str__(self) -> str:
        return str(self._origin)
