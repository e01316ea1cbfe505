"""One companion of the weights."""

from typing import NamedTuple

from fsdpconv.model.side_files import Folder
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
    file = (folder.place / name).open()
    if file.size > _LARGEST_IN_MEMORY:
        return Companion(Stored(U8, (file.size,), Blob(file, 0, file.size)), folder.label)
    return Companion(folder.read(name), folder.label)
