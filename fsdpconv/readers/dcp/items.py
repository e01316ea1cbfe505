"""Where each item lies in the data files. There can be millions, so they are kept in columns."""

from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from functools import partial
from itertools import count
from operator import add
from typing import Any

from fsdpconv.containers.torch_tensors import naturals
from fsdpconv.containers.unpickler import Record
from fsdpconv.tensors.lazy import Shape

Address = tuple[str, int, int, tuple[str, ...]]
"""An item's file, offset and length, and how it is compressed."""


class Items:
    """One metadata file's `storage_data`."""

    def __init__(self) -> None:
        self.rows: dict[str, array[int]] = defaultdict(partial(array, "q"))
        """Of each tensor's chunks, in the columns below."""
        self.corners: list[Shape | None] = []
        self.files, self.offsets, self.lengths = array("q"), array("q"), array("q")
        self.file_names: list[str] = []
        """What the numbers in `files` stand for."""
        self.transforms: dict[int, tuple[str, ...]] = {}
        """Of the rows that are compressed."""
        self._file_numbers: dict[str, int] = {}
        self._shared: dict[Any, Any] = {}
        self.ends: dict[str, int] = {}
        """How long each file must be."""
        self._are_back_to_back = True
        """Whether each item starts where the one before it in its file ends, as torch lists them."""

    def __len__(self) -> int:
        return len(self.files)

    def add(self, index: Record, info: Record) -> None:
        name, corner, fields = str.__str__(index.state["fqn"]), index.state.get("offset"), info.state
        offset, length = naturals((fields["offset"], fields["length"]))
        transforms = tuple(map(str.__str__, (fields.get("transform_descriptors") or ())[:8]))
        corner = None if corner is None else naturals(corner)
        corner, file, transforms = (
            self._shared.setdefault(each, each) for each in (corner, str.__str__(fields["relative_path"]), transforms)
        )
        self.extend([name], [corner], [(file, 1)], [offset], [length], transforms)

    def extend(
        self,
        names: Iterable[str],
        corners: Iterable[Shape | None],
        files: Iterable[tuple[str, int]],
        offsets: list[int],
        lengths: list[int],
        transforms: tuple[str, ...] = (),
    ) -> None:
        """Each of `files` comes with the number of items in a row that lie in it."""
        first = len(self)
        deque(map(array.append, map(self.rows.__getitem__, names), count(first)), maxlen=0)  # A loop at C's speed.
        self.corners += corners
        self.offsets.fromlist(offsets)
        self.lengths.fromlist(lengths)
        ends, start = list(map(add, offsets, lengths)), 0
        for name, run in files:
            if name not in self._file_numbers:
                self._file_numbers[name] = len(self.file_names)
                self.file_names.append(name)
            self.files += array("q", [self._file_numbers[name]]) * run
            bounds = [self.ends.get(name, 0), *ends[start : start + run]]
            self._are_back_to_back &= offsets[start : start + run] == bounds[:-1]
            self.ends[name] = bounds[-1] if self._are_back_to_back else max(bounds)
            start += run
        if transforms:
            self.transforms |= dict.fromkeys(range(first, len(self)), transforms)

    def shared_places(self) -> list[tuple[str, int]]:
        """The files and offsets that are given for more than one item."""
        uses = Counter(() if self._are_back_to_back else zip(self.files, self.offsets, strict=True))
        return [(self.file_names[file], offset) for (file, offset), items in uses.items() if items > 1]

    def has_gaps(self) -> bool:
        """Whether another item would fit between them somewhere. A smaller gap may be padding."""
        reached, shortest = dict.fromkeys(self.files, 0), min(self.lengths)
        for file, offset, length in sorted(zip(self.files, self.offsets, self.lengths, strict=True)):
            if offset - reached[file] >= shortest:
                return True
            reached[file] = offset + length
        return False

    def address(self, row: int) -> Address:
        return self.file_names[self.files[row]], self.offsets[row], self.lengths[row], self.transforms.get(row, ())

    def of(self, name: str) -> dict[Shape | None, Address]:
        """By each chunk's offsets in the tensor. An item that is no tensor has none."""
        return {self.corners[row]: self.address(row) for row in self.rows.get(name, ())}
