"""A state dict as torch.distributed.checkpoint stores it: data files, and a `.metadata` as torch 2.3 writes it."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from fsdpconv.readers.checkpoint import KeyPath, dotted
from fsdpconv.readers.dcp.format import METADATA
from fsdpconv.tensors.boxes import row_major_strides
from fsdpconv.tensors.gathering import distance
from fsdpconv.tensors.lazy import WHOLE, LazyTensor, Shape, Tensors
from fsdpconv.tensors.stored import storage_key
from fsdpconv.tensors.views import Slice
from fsdpconv.writers.layouts.pickling import Opcodes, call, dumps, instance, torch_save
from fsdpconv.writers.layouts.zip_archive import ALIGNMENT
from fsdpconv.writers.plan import PlannedFile, length_of

# A rank reads all of each chunk that it needs any of.
_CHUNK_BYTES = 32 << 20
_DCP = "torch.distributed.checkpoint"


class _Chunk(NamedTuple):
    corner: Shape
    shape: Shape
    place: Opcodes


@dataclass
class _DataFile:
    name: str
    segments: list[bytes | LazyTensor] = field(default_factory=list)
    cuts: list[int] = field(default_factory=list)
    tensors: Tensors = field(default_factory=dict)
    size: int = 0
    in_order: bool = False


class _DataFiles:
    def __init__(self, most: int) -> None:
        self._most = most
        self.files: list[_DataFile] = []

    def add(self, value: object) -> Opcodes:
        """Stores one item, which is a whole torch.save file, and gives its place."""
        segments = torch_save(value)
        length = length_of(segments)
        if not self.files or self.files[-1].size + ALIGNMENT + length > self._most:
            self.files.append(_DataFile(f"fsdpconv-{len(self.files) + 1:05}.distcp"))
        file = self.files[-1]
        gap = -file.size % ALIGNMENT
        file.segments += [bytes(gap), *segments]
        file.cuts.append(offset := file.size + gap)
        file.size = offset + length
        file.in_order |= isinstance(value, LazyTensor) and value.block_hint() == WHOLE
        fields = {"relative_path": file.name, "offset": offset, "length": length}
        return instance(f"{_DCP}.filesystem._StorageInfo", fields)

    def add_tensor(self, name: str, tensor: LazyTensor) -> list[_Chunk]:
        chunks = [_Chunk(corner, part.shape, self.add(part)) for corner, part in _cut(tensor)]
        self.files[-1].tensors[name] = tensor
        return chunks


def _cut(tensor: LazyTensor) -> Iterator[tuple[Shape, LazyTensor]]:
    """Along the first axis; or along a later one, where one slice of those before it is too large."""
    shape, most = tensor.shape, _CHUNK_BYTES // tensor.dtype.size
    if tensor.numel <= most:
        yield (0,) * len(shape), tensor
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    inner, strides = shape[axis + 1 :], row_major_strides(shape)
    step = most // math.prod(inner)
    for *outer, first in product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        corner, sizes = (*outer, first, *[0] * len(inner)), (*[1] * axis, min(step, shape[axis] - first), *inner)
        yield corner, Slice(tensor, distance(corner, strides), sizes)


def dcp_files(folder: str, state: Mapping[KeyPath, object], max_shard_size: int) -> list[PlannedFile]:
    """`folder` is empty, or ends in a slash. A tensor that has several names is stored once."""
    data, stored = _DataFiles(max_shard_size), dict[Hashable, list[_Chunk]]()
    described, places = {}, {}
    for path, value in state.items():
        name = dotted(path)
        if not isinstance(value, LazyTensor):
            described[name] = instance(f"{_DCP}.metadata.BytesStorageMetadata", {})
            places[instance(f"{_DCP}.metadata.MetadataIndex", {"fqn": name, "index": None})] = data.add(value)
            continue
        if (key := storage_key(value)) not in stored:
            stored[key] = data.add_tensor(name, value)
        described[name] = _description(value, stored[key])
        for number, chunk in enumerate(stored[key]):
            index = {"fqn": name, "offset": _size(chunk.corner), "index": number}
            places[instance(f"{_DCP}.metadata.MetadataIndex", index)] = chunk.place
    paths = {dotted(path): path for path in state}
    fields = {"state_dict_metadata": described, "planner_data": paths, "storage_data": places}
    return [
        *(PlannedFile(folder + f.name, f.segments, f.tensors, in_order=f.in_order, cuts=f.cuts) for f in data.files),
        PlannedFile(folder + METADATA, [dumps(instance(f"{_DCP}.metadata.Metadata", fields))]),
    ]


def _size(shape: Shape) -> Opcodes:
    return call("torch.Size", shape)


def _description(tensor: LazyTensor, chunks: list[_Chunk]) -> Opcodes:
    layout, contiguous = (
        call("torch.serialization._get_layout", "torch.strided"),
        call(f"{_DCP}.metadata._MEM_FORMAT_ENCODING", 0),
    )
    fields = {
        "properties": instance(f"{_DCP}.metadata.TensorProperties", (tensor.dtype, layout, False, contiguous, False)),
        "size": _size(tensor.shape),
        "chunks": [
            instance(f"{_DCP}.metadata.ChunkStorageMetadata", {"offsets": _size(corner), "sizes": _size(shape)})
            for corner, shape, _ in chunks
        ],
    }
    return instance(f"{_DCP}.metadata.TensorStorageMetadata", fields)
