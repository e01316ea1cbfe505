"""The files of a DCP checkpoint, which may lie in several folders, and whether they are whole."""

from collections import defaultdict

from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError, Error, truncated
from fsdpconv.readers.checkpoint import contained
from fsdpconv.readers.format import Candidate
from fsdpconv.regexes import regex
from fsdpconv.storage.base import File, Place
from fsdpconv.tensors.dtypes import U8
from fsdpconv.tensors.lazy import same_bytes
from fsdpconv.tensors.stored import Blob, Stored
from fsdpconv.text import natural, some

_RANK = regex(r"__([0-9]{1,9})[_.]")


def rank_of(name: str) -> int | None:
    match = _RANK.match(name)
    return int(match[1]) if match else None


class DcpFiles:
    def __init__(self, candidate: Candidate) -> None:
        self._candidate = candidate
        self.places: dict[str, list[Place]] = defaultdict(list)
        for place in candidate.files:
            self.places[place.name].append(place)

    def open(self, name: str) -> File | None:
        """The file of that name. If several folders have one, they must be equal."""
        name = contained(name, f".metadata in {self._candidate}")
        places = self.places.get(name) or [f / name for f in self._candidate.folders if (f / name).is_file()]
        files = [place.open() for place in places]
        wholes = [Stored(U8, (file.size,), Blob(file, 0, file.size)) for file in files]
        for file, whole in zip(files[1:], wholes[1:], strict=True):
            if not same_bytes(wholes[0], whole):
                raise DamagedError(
                    f"{files[0]} and {file} differ, so their folders are not the parts of one checkpoint. "
                    "Pass only the folders of one step."
                )
        return files[0] if files else None

    def require(self, name: str) -> File:
        file = self.open(name)
        if file is None:
            raise self.missing([name])
        return file

    def missing(self, names: list[str]) -> Error:
        return DamagedError(
            f"{self._candidate} is incomplete: {some(sorted(names, key=natural))} "
            f"{'is' if len(names) == 1 else 'are'} missing. If each node saved to its own disk, pass every node's "
            "folder as SRC. Otherwise copy the checkpoint again; without every file, those shards are lost.",
            Code.INCOMPLETE,
        )

    @staticmethod
    def too_short(file: File, needed: int) -> Error:
        try:
            file.refuse_lfs_pointer()
        except DamagedError as error:
            return error
        return truncated(file, f"it has {file.size:,} bytes, and .metadata needs {needed:,}")
