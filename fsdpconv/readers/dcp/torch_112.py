"""torch 1.12's first DCP layout: one torch.save file for each shard."""

from functools import partial
from typing import Any

from fsdpconv.containers.torch_file import open_torch_file
from fsdpconv.containers.torch_tensors import dtype_named, naturals
from fsdpconv.errors import DamagedError, Error
from fsdpconv.readers.checkpoint import Checkpoint, Value
from fsdpconv.readers.dcp.chunks import tensor_in
from fsdpconv.readers.dcp.files import DcpFiles
from fsdpconv.readers.pickles.tree import plain_value
from fsdpconv.tensors.assembled import Piece, assemble
from fsdpconv.tensors.dtypes import U8
from fsdpconv.tensors.lazy import LazyTensor, Unreadable


def read(metadata: dict[str, Any], files: DcpFiles) -> Checkpoint:
    checkpoint = Checkpoint("dcp")
    for name, entry in metadata["state_dict_metadata"].items():
        name, fields = str.__str__(name), entry.fields
        if entry.kind == "ShardedTensorStorageMetadata":
            checkpoint.tensors[name,] = _sharded(name, fields, files)
            checkpoint.files += len(fields["storage_metadata"])
            for stored in fields["storage_metadata"]:
                checkpoint.ranks = max(checkpoint.ranks or 0, _rank(stored.fields) + 1)
        elif entry.kind == "BytesStorageMetadata":
            checkpoint.values[name,] = Value([partial(_value, name, fields["storage_key"], files)])
        else:
            checkpoint.tensors[name,] = _whole(name, fields, files)
            checkpoint.files += 1
    return checkpoint


def _rank(stored: dict[str, Any]) -> int:
    rank: int = stored["shard_metadata"].fields["placement"].fields["_rank"] or 0
    return rank


def _value(name: str, key: str, files: DcpFiles) -> Any:
    item = open_torch_file(files.require(key))
    return plain_value(item.root, item, name)


def _whole(name: str, fields: dict[str, Any], files: DcpFiles) -> LazyTensor:
    try:
        return tensor_in(open_torch_file(files.require(fields["storage_key"])), name)
    except Error as error:
        return Unreadable(U8, naturals(fields.get("size", ())), error)


def _sharded(name: str, fields: dict[str, Any], files: DcpFiles) -> LazyTensor:
    whole = fields["tensor_metadata"].fields
    dtype, shape = dtype_named(whole["tensor_properties"].state[0], name), naturals(whole["size"])
    pieces = []
    for stored in fields["storage_metadata"]:
        shard = stored.fields["shard_metadata"].fields
        try:
            tensor = tensor_in(open_torch_file(files.require(stored.fields["storage_key"])), name)
        except Error as error:
            return Unreadable(dtype, shape, error)
        if tensor.shape != naturals(shard["shard_sizes"]) and tensor.numel:
            return Unreadable(dtype, shape, DamagedError(f"{tensor.blob.file} is stale: it is no shard of {name}."))
        pieces.append(Piece(naturals(shard["shard_offsets"]), tensor, _rank(stored.fields)))
    return assemble(name, dtype, shape, pieces, "The save was incomplete, and the absent values are lost.")
