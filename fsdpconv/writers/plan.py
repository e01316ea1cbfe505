"""Every byte of the output, decided before any weight is read."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fsdpconv.tensors.lazy import LazyTensor, Tensors


class Part(NamedTuple):
    """One worker's share of a conversion. Numbers count from 0."""

    number: int = 0
    of: int = 1


def length_of(segments: Sequence[bytes | LazyTensor]) -> int:
    return sum(len(segment) if isinstance(segment, bytes) else segment.nbytes for segment in segments)


@dataclass(frozen=True, eq=False)
class PlannedFile:
    name: str
    """Relative to OUT, with `/` between folders."""
    segments: Sequence[bytes | LazyTensor]
    """The contents, end to end. Each tensor starts at a multiple of its element size."""
    tensors: Tensors = field(default_factory=dict)
    """The weights in it, by name."""
    origin: str | None = None
    """The folder or Hub id that it is a copy from."""
    in_order: bool = False
    """Whether a segment depends on those before it having been read."""
    validate: Callable[[Path], None] | None = None
    """Lets the library that will open the file have a look at a local copy."""
    cuts: Sequence[int] = ()
    """If only the segments between two of these offsets depend on each other. They go up, from 0."""

    @cached_property
    def size(self) -> int:
        return length_of(self.segments)

    @cached_property
    def data(self) -> bytes | None:
        """The contents of a small file, such as a config. None for one that must be streamed."""
        known = [segment for segment in self.segments if isinstance(segment, bytes)]
        return b"".join(known) if len(known) == len(self.segments) else None


@dataclass(frozen=True)
class Plan:
    files: Sequence[PlannedFile]
    entry_points: tuple[str, ...] = ()
    """The names that make a folder load. Old ones are removed first, and new ones come last, in this order."""
    replaces: Callable[[str], bool] = lambda name: False
    """Whether a file in OUT belongs to an earlier result, and must go even if this one has none of its name."""
    subfolders: tuple[str, ...] = ()
    """Those of OUT whose files `replaces` is asked about too."""

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files]

    @property
    def streamed(self) -> list[PlannedFile]:
        return [file for file in self.files if file.data is None]

    def commit_order(self, name: str) -> int:
        return self.entry_points.index(name) if name in self.entry_points else -1

    def share(self, part: Part) -> list[PlannedFile]:
        """Each streamed file goes, largest first, to the worker that has least. The first worker has the small ones."""
        loads = [0] * min(part.of, len(self.streamed))
        workers = {}
        for file in sorted(self.streamed, key=lambda file: (file.size, file.name), reverse=True):
            workers[file] = loads.index(min(loads))
            loads[workers[file]] += file.size
        return [file for file in self.files if workers.get(file, 0) == part.number]

    def fingerprint(self, identity: object) -> str:
        """Equal for two runs that would write the same bytes. `identity` is whatever decides the tensors' values."""
        digest = hashlib.sha256(repr(identity).encode())
        for file in self.files:
            digest.update(repr((file.name, file.size)).encode())
            for segment in file.segments:
                if isinstance(segment, bytes):
                    digest.update(segment)
        return digest.hexdigest()[:24]
