"""One file that goes beside the weights."""

from typing import NamedTuple

from fsdpconv.codes import Code
from fsdpconv.model.folders import Folder
from fsdpconv.notes import Notes
from fsdpconv.storage.base import Place
from fsdpconv.tensors.dtypes import U8
from fsdpconv.tensors.lazy import LazyTensor
from fsdpconv.tensors.stored import Blob, Stored

_LARGEST_IN_MEMORY = 64 << 20


class Asset(NamedTuple):
    contents: bytes | LazyTensor
    origin: str
    foreign_target: str | None = None
    """For a link to what may be no such file at all, where it leads."""
    differs_in: str = ""
    """What it now says otherwise than the file that it was copied from, if that changes how the model is served."""


Assets = dict[str, Asset]


def copy_of(name: str, folder: Folder) -> Asset:
    """A large file, such as a speech model's n-gram table, is streamed."""
    is_large = (folder.place / name).open().size > _LARGEST_IN_MEMORY
    file = streamed(folder.place / name, folder.label) if is_large else Asset(folder.read(name), folder.label)
    return file._replace(foreign_target=folder.foreign_target(name))


def report_foreign_links(files: Assets, notes: Notes) -> None:
    """To follow such a link may publish a secret, and to pass it over may lose a part of the model."""
    for name, file in files.items():
        if file.foreign_target:
            notes.report(
                Code.LINK,
                f"{name} in {file.origin} is a link to {file.foreign_target}, which is outside that folder.",
                "If that is the model's file, put a copy in the link's place. If not, remove the link.",
            )


def streamed(place: Place, origin: str) -> Asset:
    file = place.open()
    file.refuse_lfs_pointer()
    return Asset(Stored(U8, (file.size,), Blob(file, 0, file.size)), origin)
