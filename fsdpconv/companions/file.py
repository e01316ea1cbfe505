"""One companion of the weights."""

from typing import NamedTuple

from fsdpconv.model.side_files import Folder
from fsdpconv.storage.base import Place
from fsdpconv.tensors.dtypes import U8
from fsdpconv.tensors.lazy import LazyTensor
from fsdpconv.tensors.stored import Blob, Stored

_LARGEST_IN_MEMORY = 64 << 20


class Companion(NamedTuple):
    contents: bytes | LazyTensor
    origin: str


Companions = dict[str, Companion]


def copy_of(name: str, folder: Folder) -> Companion:
    """A large file, such as a speech model's n-gram table, is streamed."""
    if (folder.place / name).open().size > _LARGEST_IN_MEMORY:
        return streamed(folder.place / name, folder.label)
    return Companion(folder.read(name), folder.label)


def streamed(place: Place, origin: str) -> Companion:
    file = place.open()
    file.refuse_lfs_pointer()
    return Companion(Stored(U8, (file.size,), Blob(file, 0, file.size)), origin)
