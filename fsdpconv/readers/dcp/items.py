"""Where each item lies in the data files. There can be millions, so they are kept in columns."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import count, repeat
from typing import Any

from fsdpconv.containers.torch_tensors import naturals
from fsdpconv.containers.unpickler import Record
from fsdpconv.tensors.lazy import Shape

Address = tuple[str, int, int, tuple[str, ...]]
"""An item's file, offset and length, and how it is compressed."""


class Items:
    """One metadata file's `storage_data`."""

    def __init__(self) -> None:
        self._rows: dict[str, array[int]] = defaultdict(partial(array, "I"))
        self._corners: list[Shape | None] = []
        self._files: list[str] = []
        self._offsets, self._lengths = array("q"), array("q")
        self._transforms: list[tuple[str, ...]] = []
        self._shared: dict[Any, Any] = {}
        self.ends: dict[str, int] = {}
        """How long each file must be."""

    def __len__(self) -> int:
        return len(self._files)

    def add(self, index: Record, info: Record) -> None:
        name, corner, fields = str.__str__(index.state["fqn"]), index.state.get("offset"), info.state
        offset, length = naturals((fields["offset"], fields["length"]))
        transforms = tuple(map(str.__str__, (fields.get("transform_descriptors") or ())[:8]))
        corner = None if corner is None else naturals(corner)
        corner, file, transforms = (
            self._shared.setdefault(each, each) for each in (corner, str.__str__(fields["relative_path"]), transforms)
        )
        self.extend([name], [corner], [file], [offset], [length], transforms)

    def extend(
        self,
        names: Iterable[str],
        corners: Iterable[Shape | None],
        files: Sequence[str],
        offsets: Sequence[int],
        lengths: Sequence[int],
        transforms: tuple[str, ...] = (),
    ) -> None:
        rows, ends = self._rows, self.ends
        for row, name, file, offset, length in zip(count(len(self)), names, files, offsets, lengths):
            rows[name].append(row)
            if offset + length >= ends.get(file, 0):
                ends[file] = offset + length
        self._corners += corners
        self._files += files
        self._offsets.extend(offsets)
        self._lengths.extend(lengths)
        self._transforms += repeat(transforms, len(files))

    def of(self, name: str) -> dict[Shape | None, Address]:
        """By each chunk's offsets in the tensor. An item that is no tensor has none."""
        return {
            self._corners[row]: (self._files[row], self._offsets[row], self._lengths[row], self._transforms[row])
            for row in self._rows.get(name, ())
        }
