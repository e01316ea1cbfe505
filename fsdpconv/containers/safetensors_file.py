"""The header of a safetensors file."""

from dataclasses import dataclass
from typing import Any

from fsdpconv import jsonfile, limits
from fsdpconv.containers.torch_tensors import naturals
from fsdpconv.errors import UnsupportedError, corrupt, parsing, truncated
from fsdpconv.storage.base import File
from fsdpconv.tensors.dtypes import BY_SAFETENSORS, U8
from fsdpconv.tensors.lazy import Shape, Tensors, Unreadable
from fsdpconv.tensors.stored import Blob, Stored


@dataclass
class SafetensorsFile:
    tensors: Tensors
    shard_offsets: dict[str, Shape]
    """Where each tensor lies in a larger one, if torch.distributed.checkpoint wrote the file."""
    metadata: dict[str, Any]


def has_safetensors_magic(file: File, start: int = 0) -> bool:
    head = file.read(start, 9)
    return head[4:] == b"\0\0\0\0{"


def _read_header(file: File, start: int) -> tuple[dict[str, Any], int]:
    """The header, and where the data begins."""
    if not has_safetensors_magic(file, start):
        file.refuse_lfs_pointer()
        if file.size < start + 9:
            raise truncated(file, f"it has only {file.size} bytes")
        raise corrupt(file, "it does not start as a safetensors file does")
    length = int.from_bytes(file.read(start, 8), "little")
    limits.enforce(length, limits.JSON_BYTES, "header size", file)
    data_start = start + 8 + length
    if data_start > file.size:
        raise truncated(file, "it ends inside its header")
    return jsonfile.parse_object(file.read(start + 8, length), file), data_start


def open_safetensors(file: File, start: int = 0) -> SafetensorsFile:
    """Read the header at `start`, and prove that its tensors fill the rest of the file without a gap."""
    header, data_start = _read_header(file, start)
    tensors: Tensors = {}
    position = 0
    with parsing(file):
        metadata = header.pop("__metadata__", None) or {}
        sharding = metadata.get("DCP_SHARDING_INFO", "{}")
        shards = jsonfile.parse_object(sharding.encode(), file)
        shard_offsets = {name: naturals(shard["saved_offsets"]) for name, shard in shards.items()}
        for name, entry in sorted(header.items(), key=lambda item: naturals(item[1]["data_offsets"])):
            first, stop = entry["data_offsets"]
            shape, dtype = naturals(entry["shape"]), BY_SAFETENSORS.get(entry["dtype"])
            if dtype is None:
                error = UnsupportedError(f"{name} in {file} has the dtype {entry['dtype']}, which is not supported.")
                tensors[name] = Unreadable(U8, shape, error)
            else:
                shape = (*shape[:-1], shape[-1] // dtype.packs) if dtype.packs > 1 else shape
                tensors[name] = Stored(dtype, shape, Blob(file, data_start + first, stop - first))
            if first != position or stop < first or (dtype and tensors[name].nbytes != stop - first):
                raise corrupt(file, f"the offsets of {name} do not fit its shape and its neighbours")
            position = stop
    if data_start + position > file.size:
        raise truncated(file, f"it has {file.size:,} bytes of {data_start + position:,}")
    if data_start + position < file.size:
        raise corrupt(file, "it has bytes after its last tensor")
    return SafetensorsFile(tensors, shard_offsets, metadata)
