"""Every byte of the output's layout, decided before any weight is read."""

import json
import re
from dataclasses import dataclass, field

from fsdpconv import jsonfile, limits
from fsdpconv.errors import UnsupportedError
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.text import natural

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
ADAPTER = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
_SHARD = re.compile(r"model-[0-9]+-of-[0-9]+\.safetensors")


def is_weight_file(name: str) -> bool:
    """Whether a file belongs to a weight set such as we write. A stale adapter config would be loaded, so it does."""
    return name in (INDEX, SINGLE, ADAPTER, ADAPTER_CONFIG) or _SHARD.fullmatch(name) is not None


@dataclass
class Shard:
    name: str
    header: bytes
    tensors: Tensors
    """In file order."""

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.nbytes for tensor in self.tensors.values())


@dataclass
class Plan:
    shards: list[Shard]
    small_files: dict[str, bytes] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*(shard.name for shard in self.shards), *self.small_files]

    def share(self, part: int, parts: int) -> list[Shard]:
        """The shards of worker `part`, counted from 0. Each shard goes, largest first, to whoever has least."""
        loads, mine = [0] * min(parts, len(self.shards)), set()
        for size, name in sorted(((shard.size, shard.name) for shard in self.shards), reverse=True):
            worker = loads.index(min(loads))
            loads[worker] += size
            if worker == part:
                mine.add(name)
        return [shard for shard in self.shards if shard.name in mine]


def _shard(name: str, tensors: Tensors) -> Shard:
    # Widest elements first, so that every tensor is aligned without a gap, which the format forbids.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.size))
    # transformers 4 refuses a file without this metadata.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position = 0
    for key, tensor in ordered.items():
        if tensor.dtype.safetensors is None or key in header or key.encode(errors="replace").decode() != key:
            raise UnsupportedError(f"safetensors cannot hold {key} ({tensor.dtype}). Use --exclude, or to-torch.")
        offsets = (position, position := position + tensor.nbytes)
        header[key] = {"dtype": tensor.dtype.safetensors, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > limits.JSON_BYTES:
        raise UnsupportedError(f"{name} would have too many tensors for one header. Lower --max-shard-size.")
    return Shard(name, len(text).to_bytes(8, "little") + text, ordered)


def _by_name(tensors: Tensors) -> Tensors:
    """One order whatever the source's format, so that equal weights give equal files."""
    return {name: tensors[name] for name in sorted(tensors, key=natural)}


def _size_of(tensor: LazyTensor) -> int:
    return tensor.nbytes


def plan_model(tensors: Tensors, max_shard_size: int) -> Plan:
    tensors = _by_name(tensors)
    total = sum(map(_size_of, tensors.values()))
    groups = {SINGLE: list(tensors)}
    if total > max_shard_size:
        from huggingface_hub import split_state_dict_into_shards_factory

        groups = split_state_dict_into_shards_factory(
            tensors,
            get_storage_size=_size_of,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=max_shard_size,
        ).filename_to_tensors
    shards = [_shard(file, {name: tensors[name] for name in names}) for file, names in groups.items()]
    homes = {name: file for file, names in groups.items() for name in names}
    index = {
        "metadata": {"total_parameters": sum(tensor.numel for tensor in tensors.values()), "total_size": total},
        "weight_map": {name: homes[name] for name in tensors},
    }
    return Plan(shards, {INDEX: jsonfile.render(index)})


def plan_adapter(tensors: Tensors, config: dict[str, object]) -> Plan:
    """PEFT reads an adapter from one file only."""
    return Plan([_shard(ADAPTER, _by_name(tensors))], {ADAPTER_CONFIG: jsonfile.render(config)})
