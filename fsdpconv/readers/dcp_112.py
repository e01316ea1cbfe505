"""torch 1.12's first DCP layout: one torch.save file for each shard."""

from typing import Any

from fsdpconv.containers.torch_file import open_torch_file
from fsdpconv.containers.torch_tensors import dtype_named, naturals
from fsdpconv.errors import DamagedError, Error
from fsdpconv.readers.checkpoint import Checkpoint, Value
from fsdpconv.readers.dcp_chunks import tensor_in
from fsdpconv.readers.dcp_files import DcpFiles
from fsdpconv.readers.pickle_tree import plain_value
from fsdpconv.tensors.assembled import Piece, assemble
from fsdpconv.tensors.dtypes import U8
from fsdpconv.tensors.lazy import LazyTensor, Unreadable


def read(metadata: dict[str, Any], files: DcpFiles) -> Checkpoint:
    checkpoint = Checkpoint("dcp")

    def item(key: str) -> Any:
        file = files.open(key)
        if file is None:
            raise files.missing([key])
        checkpoint.files += 1
        return open_torch_file(file)

    def sharded(name: str, fields: dict[str, Any]) -> LazyTensor:
        whole = fields["tensor_metadata"].fields
        dtype, shape = dtype_named(whole["tensor_properties"].state[0], name), naturals(whole["size"])
        pieces = []
        for stored in fields["storage_metadata"]:
            shard = stored.fields["shard_metadata"].fields
            rank = shard["placement"].fields["_rank"] or 0
            checkpoint.ranks = max(checkpoint.ranks or 0, rank + 1)
            try:
                tensor = tensor_in(item(stored.fields["storage_key"]), name)
            except Error as error:
                return Unreadable(dtype, shape, error)
            if tensor.shape != naturals(shard["shard_sizes"]) and tensor.numel:
                return Unreadable(dtype, shape, DamagedError(f"{tensor.blob.file} is stale: it is no shard of {name}."))
            pieces.append(Piece(naturals(shard["shard_offsets"]), tensor, rank))
        return assemble(name, dtype, shape, pieces, "The save was incomplete, and the absent values are lost.")

    def value(name: str, key: str) -> Value:
        return Value([lambda: plain_value((opened := item(key)).root, opened, name)])

    for name, entry in metadata["state_dict_metadata"].items():
        path = (str.__str__(name),)
        if entry.kind == "ShardedTensorStorageMetadata":
            checkpoint.tensors[path] = sharded(name, entry.fields)
        elif entry.kind == "BytesStorageMetadata":
            checkpoint.values[path] = value(name, entry.fields["storage_key"])
        else:
            try:
                checkpoint.tensors[path] = tensor_in(item(entry.fields["storage_key"]), name)
            except Error as error:
                checkpoint.tensors[path] = Unreadable(U8, naturals(entry.fields.get("size", ())), error)
    return checkpoint
