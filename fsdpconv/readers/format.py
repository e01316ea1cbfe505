"""A way of storing tensors, and the files that may be one checkpoint stored in that way."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fsdpconv.errors import Error
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.storage.base import File, Place


class Format(NamedTuple):
    name: str
    claim: Callable[[Place, list[str]], list[Candidate]]
    """Picks this format's files out of a folder's listing, by name alone. The next format is offered the rest."""
    read: Callable[[Candidate, Notes], Checkpoint]
    """Reads the metadata, and no weights."""
    recognises: Callable[[File], bool] | None = None
    """Whether a file of any name starts as this format's files do."""
    shares_extensions: bool = False
    """Whether other programs name their files alike, as with `.bin`."""
    is_output: bool = False
    """Whether this is the format that we write, and that from_pretrained prefers."""
    narrowed: Callable[[Candidate], Candidate] = lambda candidate: candidate
    """What the user means by pointing at one of a candidate's files, if not the whole."""
    pointers: tuple[str, ...] = ()
    """The text files, one folder up, in which the trainer names the checkpoint to go on from."""
    owns_subfolder: Callable[[str], object] = lambda name: False
    """Tells the folders beside its files that belong to them, and so hold no other checkpoint."""
    claim_subfolders: Callable[[Place, list[str]], list[Candidate]] = lambda folder, names: []
    """As `claim`, for a format whose folder holds nothing but further folders."""
    read_optimizer: Callable[[Candidate], Checkpoint | None] | None = None
    """Where `read` leaves the optimizer's state out: that, as torch has it, by parameter. None if none is stored."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """Files that may be one checkpoint, going by their names."""

    format: Format
    pattern: str
    """The file names with the rank or shard number masked."""
    folders: list[Place]
    files: list[Place]
    sharded: bool
    """Whether the files are what the ranks of a training job saved, and not a consolidated copy."""
    whole_folder: bool = False
    index: Place | None = None
    other_files: tuple[str, ...] = ()
    """The names of files that belong with these, and so are no other checkpoint, but that are not read."""
    named: tuple[Place, ...] = ()
    """The files that the user pointed at."""
    subpath: tuple[str, ...] = ()
    """The folders between SRC and the files."""

    @property
    def place(self) -> Place:
        """What to pass as SRC to get this candidate."""
        if self.whole_folder:
            return self.folders[0]
        return self.index or (self.named or self.files)[0]

    @property
    def claimed_names(self) -> set[str]:
        names = {file.name for file in self.files} | set(self.other_files)
        if self.index:
            names.add(self.index.name)
        return names

    def read(self, notes: Notes | None = None) -> Checkpoint:
        """The checkpoint, which is parsed only once. `notes` hears what the reader had to say."""
        outcome, said = self._reading
        if notes is not None:
            notes.take_over(said)
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    @cached_property
    def _reading(self) -> tuple[Checkpoint | Error, Notes]:
        said = Notes(quiet=True)
        try:
            return self.format.read(self, said), said
        except Error as error:
            return error, said

    def __str__(self) -> str:
        several = len(self.files) > 1 and not (self.whole_folder or self.named)
        return str(self.folders[0] if several else self.place)
