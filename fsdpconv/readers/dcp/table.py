"""The table of contents in `.metadata`, from torch 1.13 on."""

from collections import defaultdict
from functools import partial
from typing import Any

from fsdpconv import limits
from fsdpconv.containers.torch_tensors import dtype_named, naturals
from fsdpconv.containers.unpickler import kind_of
from fsdpconv.errors import DamagedError, Error, UnsupportedError
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Checkpoint, KeyPath, Position, Value, dotted
from fsdpconv.readers.dcp.chunks import ChunkHeaders, CompressedChunk, SafetensorsChunk, ZipChunk, open_item
from fsdpconv.readers.dcp.files import DcpFiles, rank_of
from fsdpconv.readers.pickles.tree import plain_value
from fsdpconv.storage.base import File
from fsdpconv.tensors.assembled import Piece, assemble
from fsdpconv.tensors.copies import merge_replicas
from fsdpconv.tensors.dtypes import U8, DType
from fsdpconv.tensors.lazy import LazyTensor, Shape, Unreadable
from fsdpconv.text import size

_INCOMPLETE = "The save was incomplete or mixes two runs, and the absent values are lost."
_LARGEST_VALUE = 1 << 30

_Address = tuple[str, int, int, tuple[str, ...]]
"""Where an item lies: its file's name, its offset and length, and how it is compressed."""
_Addresses = dict[tuple[str, Shape | None], _Address]
"""By name and, for a chunk, by its offsets in the tensor."""


class Table:
    """The contents of one .metadata, or of every rank's."""

    def __init__(self, files: DcpFiles) -> None:
        self._files = files
        self._headers = ChunkHeaders()
        self._described: dict[str, tuple[Any, Shape]] = {}
        self._chunks: dict[str, list[tuple[Shape, Shape, _Address | None]]] = defaultdict(list)
        self._values: dict[str, _Address] = {}
        self._paths: dict[str, KeyPath] = {}
        self._shapes: dict[Shape, Shape] = {}
        self._opened: dict[str, tuple[File | None, int | None]] = {}
        self._faults: dict[str, Error] = {}
        self._has_safetensors = False
        self.ends: dict[str, int] = {}

    def _shared(self, numbers: Shape) -> Shape:
        """Checked once, and stored once, however many chunks have them."""
        known = self._shapes.get(numbers)
        return self._shapes.setdefault(numbers, naturals(numbers)) if known is None else known

    def add(self, fields: dict[str, Any]) -> None:
        """Take in one metadata file."""
        addresses = self._addresses(fields["storage_data"])
        room = 2 * len(addresses) + limits.RANKS  # Empty chunks are listed but not stored.
        for name, entry in fields["state_dict_metadata"].items():
            name = str.__str__(name)
            if "chunks" in entry.fields:
                room -= len(entry.state["chunks"])
                if room < 0:
                    raise ValueError("it lists far more chunks than it stores")
                self._add_tensor(name, entry.state, addresses)
            elif (name, None) in addresses:
                self._values.setdefault(name, addresses[name, None])
        if isinstance(fields.get("planner_data"), dict):
            self._add_paths(fields["planner_data"])

    def _addresses(self, storage_data: dict[Any, Any]) -> _Addresses:
        addresses: _Addresses = {}
        ends = self.ends
        for index, info in storage_data.items():
            index, info = index.state, info.state
            name, offset, length = info["relative_path"], info["offset"], info["length"]
            if type(offset) is not int or type(length) is not int or offset < 0 or length < 0:
                raise ValueError("an item has no valid offset and length")
            transforms = tuple(info.get("transform_descriptors") or ())
            addresses[index["fqn"], index.get("offset")] = (name, offset, length, transforms)
            if offset + length >= ends.get(name, 0):
                ends[name] = offset + length
        return addresses

    def _add_tensor(self, name: str, entry: dict[str, Any], addresses: _Addresses) -> None:
        properties = entry["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        shape = self._shared(entry["size"])
        known_dtype, known_shape = self._described.setdefault(name, (dtype, shape))
        if (kind_of(known_dtype), known_shape) != (kind_of(dtype), shape):
            raise DamagedError(f"The ranks' metadata files disagree about {name}. They are from different runs.")
        chunks = self._chunks[name]
        for chunk in entry["chunks"]:
            corner, sizes = self._shared(chunk.state["offsets"]), self._shared(chunk.state["sizes"])
            if 0 not in sizes:
                chunks.append((corner, sizes, addresses.get((name, corner))))

    def _add_paths(self, paths: dict[str, Any]) -> None:
        """Only the planner's mapping tells the nesting of the state dict from the dots in a name."""
        for name, path in paths.items():
            if isinstance(path, tuple) and path and all(isinstance(step, str | int) for step in path):
                self._paths.setdefault(name, tuple(Position(step) if isinstance(step, int) else step for step in path))

    def build(self, notes: Notes) -> Checkpoint:
        self._open_files()
        checkpoint = Checkpoint("dcp", files=len(self.ends), ordered=bool(self._paths))
        ranks = [rank for _, rank in self._opened.values() if rank is not None]
        checkpoint.ranks = max(ranks) + 1 if ranks else None
        parents = {f"{dotted(path[:-1])}.": path[:-1] for path in self._paths.values() if len(path) > 1}
        # The planner's mapping keeps the state dict's order; the table of tensors does not.
        for name in dict.fromkeys([*self._paths, *self._described, *self._values]):
            path = self._paths.get(name) or _nested_like_others(name, parents)
            if path in checkpoint.tensors:
                raise ValueError(f"two tensors have the path {dotted(path)}")
            if name in self._described:
                checkpoint.tensors[path] = self._tensor(name)
            elif name in self._values:
                checkpoint.values[path] = Value([partial(self._value, name)])
        for name, (file, _) in self._opened.items():
            if name in self._faults:
                checkpoint.partial_damage.append(self._faults[name])
            elif file and file.size > self.ends[name] and not self._has_safetensors:
                notes.warn(
                    f"{file} is {size(file.size - self.ends[name])} longer than .metadata says; it may be stale."
                )
        return checkpoint

    def _open_files(self) -> None:
        self._opened = {name: (self._files.open(name), rank_of(name)) for name in self.ends}
        absent = [name for name, (file, _) in self._opened.items() if file is None]
        self._faults = dict.fromkeys(absent, self._files.missing(absent))
        for name, (file, _) in self._opened.items():
            if file and file.size < self.ends[name]:
                self._faults[name] = self._files.too_short(file, self.ends[name])

    def _tensor(self, name: str) -> LazyTensor:
        dtype_record, shape = self._described[name]
        try:
            dtype = dtype_named(dtype_record, name)
        except UnsupportedError as error:
            return Unreadable(U8, shape, error)
        pieces = []
        for corner, sizes, address in self._chunks.pop(name, ()):
            if address is None:
                continue
            file_name, offset, length, _ = address
            file, rank = self._opened[file_name]
            if file is None or (file_name in self._faults and offset + length > file.size):
                return Unreadable(dtype, shape, self._faults[file_name])
            pieces.append(Piece(corner, self._chunk(name, dtype, corner, sizes, file, address), rank))
        return assemble(name, dtype, shape, merge_replicas(pieces, shape), _INCOMPLETE)

    def _chunk(self, name: str, dtype: DType, corner: Shape, sizes: Shape, file: File, address: _Address) -> LazyTensor:
        _, offset, length, transforms = address
        chunk = ZipChunk(dtype, sizes, name, file, offset, length, self._headers)
        if transforms:
            limits.enforce(chunk.nbytes // (length + 1), limits.COMPRESSION, "compression", f"{name} in {file}")
            compressed = CompressedChunk(dtype, sizes, name, file, offset, length)
            compressed.transforms = transforms
            return compressed
        if length == chunk.nbytes:  # No room for a zip's headers: the only sign of safetensors serialization.
            raw = SafetensorsChunk(dtype, sizes, name, file, offset, length)
            raw.corner, raw.headers, self._has_safetensors = corner, self._headers, True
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
