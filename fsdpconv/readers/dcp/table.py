"""The table of contents in `.metadata`, from torch 1.13 on."""

import math
from array import array
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from fsdpconv import limits
from fsdpconv.containers.safetensors_file import has_safetensors_magic
from fsdpconv.containers.torch_tensors import dtype_named, naturals
from fsdpconv.containers.unpickler import Record, kind_of
from fsdpconv.errors import DamagedError, Error, UnsupportedError, parsing
from fsdpconv.readers.checkpoint import Checkpoint, KeyPath, Position, Value, dotted
from fsdpconv.readers.dcp.chunks import ChunkHeaders, CompressedChunk, SafetensorsChunk, ZipChunk, open_item
from fsdpconv.readers.dcp.files import DcpFiles, rank_of
from fsdpconv.readers.dcp.items import Address, Items
from fsdpconv.readers.dcp.small_chunks import LARGEST_CHUNK, Cut, SmallChunks, Source
from fsdpconv.readers.pickles.tree import plain_value
from fsdpconv.storage.base import File
from fsdpconv.tensors.assembled import Piece, Rows, are_whole_rows, assemble
from fsdpconv.tensors.boxes import Box
from fsdpconv.tensors.copies import merge_replicas
from fsdpconv.tensors.dtypes import U8, DType
from fsdpconv.tensors.lazy import Deferred, LazyTensor, Shape, Unreadable

_INCOMPLETE = "The save was incomplete or mixes two runs, and the absent values are lost."
_LARGEST_VALUE = 1 << 30


class _Description(NamedTuple):
    """One metadata file's, of one tensor or of several that are cut alike."""

    dtype: Any
    shape: Shape
    boxes: list[Box]
    items: Items
    cut: Cut | None
    """If the boxes are whole rows in order."""


class Table:
    """The contents of one .metadata, or of every rank's."""

    def __init__(self, files: DcpFiles, label: str) -> None:
        self._files, self.label = files, label
        self._headers = ChunkHeaders()
        self._described: dict[str, tuple[_Description, ...]] = {}
        self._values: dict[str, Address] = {}
        self._paths: dict[str, KeyPath] = {}
        self._shapes: dict[Shape, Shape] = {}
        self._opened: dict[str, tuple[File | None, int | None]] = {}
        self._faults: dict[str, Error] = {}
        self._sources: dict[Items, Source] = {}
        self._items: list[Items] = []
        self._is_plain = False
        """Whether the data files are all there, whole and local."""
        self.ends: dict[str, int] = {}
        self.overgrown: list[str] = []
        """The files that are longer than the metadata says."""

    def _shared(self, numbers: Shape) -> Shape:
        """Stored once, however many chunks have them."""
        numbers = naturals(numbers)
        return self._shapes.setdefault(numbers, numbers)

    def add(self, fields: dict[str, Any]) -> None:
        """Take in one metadata file."""
        items: Items = fields["storage_data"]
        self.ends |= {name: max(end, self.ends.get(name, 0)) for name, end in items.ends.items()}
        self._items.append(items)
        room = 2 * len(items) + limits.RANKS  # Empty chunks are listed but not stored.
        descriptions: dict[Record, tuple[_Description]] = {}
        for name, entry in fields["state_dict_metadata"].items():
            name = str.__str__(name)
            if "chunks" in entry.fields:
                room -= len(entry.state["chunks"])
                if room < 0:
                    raise ValueError("it lists far more chunks than it stores")
                if entry not in descriptions:
                    descriptions[entry] = (self._description(entry.state, items),)
                self._add_tensor(name, descriptions[entry])
            elif address := items.of(name).get(None):
                self._values.setdefault(name, address)
        if isinstance(fields.get("planner_data"), dict):
            self._add_paths(fields["planner_data"])

    def _description(self, entry: dict[str, Any], items: Items) -> _Description:
        properties = entry["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        boxes = [(self._shared(each.state["offsets"]), self._shared(each.state["sizes"])) for each in entry["chunks"]]
        shape, boxes = self._shared(entry["size"]), [box for box in boxes if 0 not in box[1]]
        starts = [0, *accumulate(math.prod(sizes) for _, sizes in boxes)] if are_whole_rows(shape, boxes) else None
        return _Description(dtype, shape, boxes, items, Cut.of(boxes, starts) if starts else None)

    def _add_tensor(self, name: str, added: tuple[_Description]) -> None:
        known = self._described.get(name, ())
        if known and (kind_of(known[0].dtype), known[0].shape) != (kind_of(added[0].dtype), added[0].shape):
            raise DamagedError(f"The ranks' metadata files disagree about {name}. They are from different runs.")
        self._described[name] = known + added

    def _add_paths(self, paths: dict[str, Any]) -> None:
        """Only the planner's mapping tells the nesting of the state dict from the dots in a name."""
        for name, path in paths.items():
            if isinstance(path, tuple) and path and all(isinstance(step, str | int) for step in path):
                if int in map(type, path):
                    path = tuple(Position(step) if isinstance(step, int) else step for step in path)
                self._paths.setdefault(name, path)

    def build(self) -> Checkpoint:
        self._open_files()
        checkpoint = Checkpoint("dcp", files=len(self.ends), ordered=bool(self._paths))
        ranks = [rank for _, rank in self._opened.values() if rank is not None]
        checkpoint.ranks = max(ranks) + 1 if ranks else None
        is_all_mapped = self._described.keys() <= self._paths.keys() and self._values.keys() <= self._paths.keys()
        parents = (
            {}
            if is_all_mapped
            else {f"{dotted(path[:-1])}.": path[:-1] for path in self._paths.values() if len(path) > 1}
        )
        # The planner's mapping keeps the state dict's order; the table of tensors does not.
        for name in dict.fromkeys([*self._paths, *self._described, *self._values]):
            path = self._paths.get(name) or _nested_like_others(name, parents)
            if path in checkpoint.tensors:
                raise ValueError(f"two tensors have the path {dotted(path)}")
            if name in self._described:
                checkpoint.tensors[path] = self._deferred(name)
            elif name in self._values:
                checkpoint.values[path] = Value([partial(self._value, name)])
        self._paths = {}
        for name, (file, _) in self._opened.items():
            if name in self._faults:
                checkpoint.partial_damage.append(self._faults[name])
            elif file and file.size > self.ends[name] and not self._holds_safetensors(name, file):
                self.overgrown.append(name)
        return checkpoint

    def data_files(self) -> list[File]:
        return [file for name, (file, _) in self._opened.items() if file and name not in self._faults]

    def unused_files(self) -> list[str]:
        return [name for name in self._files.places if name.endswith(".distcp") and name not in self.ends]

    def wrongly_shared_place(self) -> tuple[File, int] | None:
        """A file and an offset at which several items are said to lie, though bytes elsewhere belong to none.

        Tied weights may be stored once, which leaves nothing over. The items of a safetensors file all have its offset.
        """
        unused = self.unused_files()
        for items in self._items:
            if (places := items.shared_places()) and (unused or items.has_gaps()):
                for name, offset in places:
                    file = self._opened[name][0]
                    if file and name not in self._faults and not has_safetensors_magic(file, offset):
                        return file, offset
        return None

    def written_after(self, time: float) -> list[str]:
        return [name for name, (file, _) in self._opened.items() if file and (file.written_at or 0) > time]

    def _holds_safetensors(self, file_name: str, file: File) -> bool:
        """.metadata does not say where those end. They follow the file's other values."""
        for name, descriptions in self._described.items():
            for description in descriptions:
                for home, offset, _, _ in description.items.of(name).values():
                    if home == file_name:
                        return has_safetensors_magic(file, offset)
        return has_safetensors_magic(file)

    def _open_files(self) -> None:
        self._opened = {name: (self._files.open(name), rank_of(name)) for name in self.ends}
        absent = [name for name, (file, _) in self._opened.items() if file is None]
        self._faults = dict.fromkeys(absent, self._files.missing(absent))
        for name, (file, _) in self._opened.items():
            if file and file.size < self.ends[name]:
                self._faults[name] = self._files.too_short(file, self.ends[name])
        self._is_plain = not self._faults and not any(file and file.remote for file, _ in self._opened.values())

    def _deferred(self, name: str) -> LazyTensor:
        first = self._described[name][0]
        try:
            return Deferred(dtype_named(first.dtype, name), first.shape, self._tensor, name)
        except UnsupportedError as error:
            return Unreadable(U8, first.shape, error)

    def _tensor(self, name: str, dtype: DType, shape: Shape) -> LazyTensor:
        pieces, descriptions = [], self._described[name]
        if len(descriptions) == 1 and (small := self._small_chunks(name, dtype, descriptions[0])):
            return small
        for description in descriptions:
            addresses = description.items.of(name)
            for corner, sizes in description.boxes:
                if (address := addresses.get(corner)) is None:
                    continue
                file_name, offset, length, _ = address
                file, rank = self._opened[file_name]
                if file is None or (file_name in self._faults and offset + length > file.size):
                    return Unreadable(dtype, shape, self._faults[file_name])
                pieces.append(Piece(corner, self._chunk(name, dtype, corner, sizes, file, address), rank))
        if len(descriptions) == 1 and description.cut and len(pieces) == len(description.boxes):
            return Rows(dtype, shape, pieces, description.cut.starts)
        with parsing(self.label):
            return assemble(name, dtype, shape, merge_replicas(pieces, shape), _INCOMPLETE)

    def _small_chunks(self, name: str, dtype: DType, description: _Description) -> SmallChunks | None:
        _, shape, boxes, items, cut = description
        if (
            not (cut and boxes and self._is_plain)
            or items.transforms
            or cut.starts[-1] * dtype.size > LARGEST_CHUNK * len(boxes)
        ):
            return None
        rows = items.rows.get(name) or array("q")
        if list(map(items.corners.__getitem__, rows)) != cut.corners:  # They are in the order of their files.
            by_corner = {items.corners[row]: row for row in rows}
            rows = array("q", [by_corner[corner] for corner in cut.corners if corner in by_corner])
        if len(rows) < len(boxes) or items.lengths[rows[0]] == cut.starts[1] * dtype.size:  # As safetensors.
            return None
        if items not in self._sources:
            files = {name: (file, rank) for name, (file, rank) in self._opened.items() if file}
            self._sources[items] = Source(items, files, self._headers)
        return SmallChunks(dtype, shape, name, self._sources[items], cut, rows)

    def _chunk(self, name: str, dtype: DType, corner: Shape, sizes: Shape, file: File, address: Address) -> LazyTensor:
        _, offset, length, transforms = address
        chunk = ZipChunk(dtype, sizes, name, file, offset, length, self._headers)
        if transforms:
            limits.enforce(chunk.nbytes // (length + 1), limits.COMPRESSION, "compression", f"{name} in {file}")
            compressed = CompressedChunk(dtype, sizes, name, file, offset, length)
            compressed.transforms = transforms
            return compressed
        if (
            length == chunk.numel * dtype.size
        ):  # No room for a zip's headers: the only sign of safetensors serialization.
            raw = SafetensorsChunk(dtype, sizes, name, file, offset, length)
            raw.corner, raw.headers = corner, self._headers
            return raw
        return chunk

    def _value(self, name: str) -> Any:
        file_name, offset, length, transforms = self._values[name]
        file = self._opened[file_name][0]
        if file is None or offset + length > file.size:
            raise self._faults[file_name]
        item = open_item(file, offset, length, transforms, _LARGEST_VALUE)
        return plain_value(item.root, item, name)


def _nested_like_others(name: str, parents: dict[str, KeyPath]) -> KeyPath:
    """The path of a name that the mapping omits, as it may another pipeline stage's."""
    prefix = max((prefix for prefix in parents if name.startswith(prefix)), key=len, default="")
    return (*parents.get(prefix, ()), name.removeprefix(prefix))
