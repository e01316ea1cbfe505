"""Tensors as one safetensors file, or as shards with an index."""

import json
import math
from functools import partial
from pathlib import Path

from fsdpconv import jsonfile, limits
from fsdpconv.errors import OutputError, UnsupportedError
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.text import natural
from fsdpconv.writers.plan import PlannedFile


def one_file(name: str, tensors: Tensors, metadata: dict[str, str] | None = None) -> PlannedFile:
    return _file(name, _by_name(tensors), metadata)


def _file(name: str, tensors: Tensors, metadata: dict[str, str] | None = None) -> PlannedFile:
    # Widest elements first, so that every tensor is aligned without a gap, which the format forbids.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.size))
    # Scales that are made together with their codes go after those, if that leaves them aligned.
    late = {key: tensor for key, tensor in ordered.items() if tensor.is_by_product and tensor.dtype.size > 1}
    if late and sum(tensor.nbytes for key, tensor in ordered.items() if key not in late) % 4 == 0:
        ordered = {key: tensor for key, tensor in ordered.items() if key not in late} | late
    # transformers 4 refuses a file without this metadata.
    header: dict[str, object] = {"__metadata__": {"format": "pt"} | (metadata or {})}
    position = 0
    for key, tensor in ordered.items():
        is_valid_text = key.encode(errors="replace").decode() == key
        if tensor.dtype.safetensors is None or key in header or not is_valid_text:
            raise UnsupportedError(f"safetensors cannot hold {key} ({tensor.dtype}). Use --exclude, or to-torch.")
        offsets = (position, position + tensor.nbytes)
        packs = tensor.dtype.packs
        shape = tensor.shape if packs == 1 else (*tensor.shape[:-1], math.prod(tensor.shape[-1:]) * packs)
        header[key] = {"dtype": tensor.dtype.safetensors, "shape": shape, "data_offsets": offsets}
        position += tensor.nbytes
    text = json.dumps(header, separators=(",", ":"), check_circular=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > limits.JSON_BYTES:
        raise UnsupportedError(f"{name} would have too many tensors for one header. Lower --max-shard-size.")
    segments: list[bytes | LazyTensor] = [len(text).to_bytes(8, "little") + text, *ordered.values()]
    # Asking the library costs an import of numpy, and it is only the newer dtypes that its releases differ in.
    is_usual = all(tensor.dtype.storage and tensor.dtype.safetensors != "C64" for tensor in ordered.values())
    return PlannedFile(
        name, segments, ordered, validate=None if is_usual else partial(_open_with_library, name, len(ordered))
    )


def shards_and_index(stem: str, tensors: Tensors, max_shard_size: int) -> list[PlannedFile]:
    """The files that Hugging Face's libraries would name after `stem`. The index is last."""
    tensors = _by_name(tensors)
    total = sum(tensor.nbytes for tensor in tensors.values())
    groups = {f"{stem}.safetensors": list(tensors)}
    if total > max_shard_size:
        from huggingface_hub import split_state_dict_into_shards_factory

        groups = split_state_dict_into_shards_factory(
            tensors,
            get_storage_size=lambda tensor: tensor.nbytes,
            filename_pattern=f"{stem}{{suffix}}.safetensors",
            max_shard_size=max_shard_size,
        ).filename_to_tensors
    shards = [_file(file, {name: tensors[name] for name in names}) for file, names in groups.items()]
    homes = {name: file for file, names in groups.items() for name in names}
    index = {
        "metadata": {"total_parameters": sum(tensor.numel for tensor in tensors.values()), "total_size": total},
        "weight_map": {name: homes[name] for name in tensors},
    }
    return [*shards, PlannedFile(f"{stem}.safetensors.index.json", [jsonfile.render(index)])]


def _by_name(tensors: Tensors) -> Tensors:
    """One order whatever the source's format, so that equal weights give equal files."""
    return {name: tensors[name] for name in sorted(tensors, key=natural)}


def _open_with_library(name: str, count: int, path: Path) -> None:
    """The reader that users will use has the last word on the header."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as opened:
            found = len(opened.keys())
    except SafetensorError as error:
        raise OutputError(f"safetensors cannot open the {name} just written ({error}). Is it up to date?") from error
    except (MemoryError, OSError):  # It maps the file, which a FUSE mount or an address-space limit may forbid.
        return
    if found != count:
        raise OutputError(f"safetensors finds other tensors in {name} than were written.")
