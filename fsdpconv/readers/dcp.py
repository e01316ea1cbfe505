"""torch.distributed.checkpoint folders, from torch 1.13 on."""

import re
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

from fsdpconv import limits
from fsdpconv.containers import unpickler
from fsdpconv.containers.pickle_guard import Incomplete, vet
from fsdpconv.containers.torch_tensors import dtype_named, naturals
from fsdpconv.containers.unpickler import kind_of
from fsdpconv.errors import DamagedError, Error, UnsupportedError, parsing, truncated
from fsdpconv.notes import Notes
from fsdpconv.readers import dcp_112
from fsdpconv.readers.checkpoint import Candidate, Checkpoint, KeyPath, Position, Value, dotted
from fsdpconv.readers.dcp_chunks import ChunkHeaders, CompressedChunk, SafetensorsChunk, ZipChunk, open_item
from fsdpconv.readers.dcp_files import DcpFiles, rank_of
from fsdpconv.readers.pickle_tree import plain_value
from fsdpconv.storage.base import File, Place
from fsdpconv.tensors.assembled import Piece, assemble
from fsdpconv.tensors.copies import Copies, CopyKind
from fsdpconv.tensors.dtypes import U8, DType
from fsdpconv.tensors.lazy import LazyTensor, Shape, Unreadable
from fsdpconv.text import natural, size, some

_RANK_METADATA = re.compile(r"__[0-9]+\.metadata")
_INCOMPLETE = "The save was incomplete or mixes two runs, and the absent values are lost."
_LARGE_METADATA = 64 << 20
_LARGEST_VALUE = 1 << 30

_Address = tuple[str, int, int, tuple[str, ...]]
"""File name, offset, length and transforms."""


def find(folder: Place, names: list[str]) -> list[Candidate]:
    ours = [
        n for n in names if n.endswith(".distcp") or n in (".metadata", ".metadata.tmp") or _RANK_METADATA.fullmatch(n)
    ]
    return [Candidate(read, "*.distcp", [folder], [folder / n for n in ours], True, whole_folder=True)] if ours else []


def read(candidate: Candidate, notes: Notes) -> Checkpoint:
    files = DcpFiles(candidate)
    per_rank = sorted(filter(_RANK_METADATA.fullmatch, files.places), key=natural)
    names = [".metadata"] if ".metadata" in files.places else per_rank
    if not names:
        raise DamagedError(
            f"{candidate} has .distcp files but no .metadata. That file is hidden, so `cp *`, `scp dir/*` and some "
            "uploads skip it, and only rank 0's node has it: copy it from there. If the job died before writing it, "
            "the tensors' names and positions are lost."
        )
    if leftovers := [name for name in (".metadata.tmp", *per_rank) if name in files.places and name not in names]:
        notes.warn(f"{candidate} also holds {some(leftovers)} from another save, which may have overwritten files.")
    table = _Table(files)
    with unpickler.collector_paused():
        for name in names:
            file = files.open(name)
            assert file is not None
            with parsing(file):
                fields = _load_metadata(file)
                if "storage_data" not in fields:
                    return dcp_112.read(fields, files)
                table.add(fields)
            del fields
        with parsing(f".metadata in {candidate}"):
            checkpoint = table.build(notes)
    if names is per_rank:
        have = {rank_of(name) or 0 for name in per_rank}
        highest = max(rank_of(name) or 0 for name in files.places)
        limits.enforce(highest, limits.RANKS, "ranks", candidate)
        if absent := sorted(set(range(highest + 1)) - have):
            checkpoint.problems.append(files.missing([f"__{rank}.metadata" for rank in absent]))
    elif unused := sorted((n for n in files.places if n.endswith(".distcp") and n not in table.ends), key=natural):
        notes.tell(f"Ignored {some(unused)}, which .metadata does not mention.")
    return checkpoint


def _load_metadata(file: File) -> dict[str, Any]:
    file.refuse_lfs_pointer()
    limits.enforce(file.size, limits.METADATA_BYTES, "metadata size", file)
    if file.read(max(0, file.size - 1), 1) != b".":
        raise truncated(file, "it does not end as a pickle does")
    if file.size > _LARGE_METADATA:  # Do not read gigabytes on the strength of a last byte.
        with suppress(Incomplete):
            vet(file.read(0, 1 << 16))
    fields: dict[str, Any] = unpickler.load(file.read(0, file.size), file).fields
    limits.enforce(len(fields["state_dict_metadata"]), limits.TENSORS, "tensors", file)
    return fields


class _Table:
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
        storages: dict[tuple[str, Shape | None], _Address] = {}
        ends = self.ends
        for index, info in fields["storage_data"].items():
            index, info = index.state, info.state
            name, offset, length = info["relative_path"], info["offset"], info["length"]
            if type(offset) is not int or type(length) is not int or offset < 0 or length < 0:
                raise ValueError("an item has no valid offset and length")
            transforms = tuple(info.get("transform_descriptors") or ())
            storages[index["fqn"], index.get("offset")] = (name, offset, length, transforms)
            if offset + length >= ends.get(name, 0):
                ends[name] = offset + length
        room = 2 * len(storages) + limits.RANKS
        for name, entry in fields["state_dict_metadata"].items():
            name = str.__str__(name)
            if "chunks" not in entry.fields:
                if (name, None) in storages:
                    self._values.setdefault(name, storages[name, None])
                continue
            properties = entry.state["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            shape = self._shared(entry.state["size"])
            known = self._described.setdefault(name, (dtype, shape))
            if (kind_of(known[0]), known[1]) != (kind_of(dtype), shape):
                raise DamagedError(f"The ranks' metadata files disagree about {name}. They are from different runs.")
            chunks = self._chunks[name]
            room -= len(entry.state["chunks"])
            if room < 0:
                raise ValueError("it lists far more chunks than it stores")
            for chunk in entry.state["chunks"]:
                corner, sizes = self._shared(chunk.state["offsets"]), self._shared(chunk.state["sizes"])
                if 0 not in sizes:
                    chunks.append((corner, sizes, storages.get((name, corner))))
        mapping = fields.get("planner_data")
        for name, path in mapping.items() if isinstance(mapping, dict) else ():
            if isinstance(path, tuple) and path and all(isinstance(step, str | int) for step in path):
                self._paths.setdefault(name, tuple(Position(s) if isinstance(s, int) else s for s in path))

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
        pieces: dict[tuple[Shape, Shape], Piece] = {}
        replicas: dict[tuple[Shape, Shape], list[Piece]] = defaultdict(list)
        for corner, sizes, storage in self._chunks.pop(name, ()):
            if storage is None:
                continue
            file, rank = self._opened[storage[0]]
            if file is None or (storage[0] in self._faults and storage[1] + storage[2] > file.size):
                return Unreadable(dtype, shape, self._faults[storage[0]])
            piece = Piece(corner, self._chunk(name, dtype, corner, sizes, file, storage), rank)
            if pieces.setdefault((corner, sizes), piece) is not piece:
                replicas[corner, sizes].append(piece)
        for box, others in replicas.items():
            copies = [(piece.rank or 0, piece.tensor) for piece in (pieces[box], *others)]
            kind = CopyKind.BESIDE_SHARDS if box[1] == shape else CopyKind.REPLICAS
            pieces[box] = pieces[box]._replace(tensor=Copies(copies, kind))
        return assemble(name, dtype, shape, pieces.values(), _INCOMPLETE)

    def _chunk(self, name: str, dtype: DType, corner: Shape, sizes: Shape, file: File, storage: _Address) -> LazyTensor:
        _, offset, length, transforms = storage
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
