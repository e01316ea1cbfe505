"""OLMo's local checkpointer, which stores each rank's flat parameters with FSDP's own records of what lies in them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fsdpconv.containers.torch_tensors import naturals
from fsdpconv.readers.checkpoint import Checkpoint, KeyPath
from fsdpconv.readers.slices import module_path
from fsdpconv.readers.wrappers import strip_wrappers
from fsdpconv.tensors import views
from fsdpconv.tensors.assembled import Piece, assemble
from fsdpconv.tensors.copies import copies_of, merge_replicas
from fsdpconv.tensors.lazy import MetaTensor

_DATA = "flat_param.data"
_ADVICE = "Every rank's file is needed. If each node saved to its own disk, pass every node's folder as SRC."


def restore(checkpoint: Checkpoint) -> None:
    """Put the named parameters in the place of the records, if there are such."""
    handles = [path[:-1] for path in checkpoint.tensors if path[:1] == ("modules",) and path[-1] == _DATA]
    if not handles:
        return
    meta_tensors: dict[str, MetaTensor] = {}
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for handle in handles:
        module = checkpoint.values[(*handle[:2], "name")].load()
        for file, (rank, flat) in enumerate(copies_of(checkpoint.tensors.pop((*handle, _DATA)))):
            for name, shape, position, first, last in _stretches(_records(checkpoint, handle, file)):
                name = strip_wrappers(module_path(module, name))
                meta_tensors[name] = MetaTensor(flat.dtype, naturals(shape))
                if last >= first:
                    position, first, count = naturals([position, first, last - first + 1])
                    pieces[name].append(Piece((first,), views.Slice(flat, position, (count,)), rank))
    for name, meta_tensor in meta_tensors.items():
        whole = assemble(name, meta_tensor.dtype, (meta_tensor.numel,), merge_replicas(pieces[name]), _ADVICE)
        checkpoint.tensors[name,] = views.Slice(whole, 0, meta_tensor.shape)


def _records(checkpoint: Checkpoint, handle: KeyPath, file: int) -> dict[str, Any]:
    fields = ("_fqns", "_shapes", "_shard_param_infos", "_shard_indices", "_shard_param_offsets")
    paths = {field: (*handle, f"flat_param.{field}") for field in fields}
    return {
        field: checkpoint.values[path].loaders[file]() for field, path in paths.items() if path in checkpoint.values
    }


def _stretches(records: dict[str, Any]) -> Iterator[tuple[str, Any, int, int, int]]:
    """For each parameter: its name and shape, where this rank's part starts, and the first and last element of that."""
    named = list(zip(records["_fqns"], records["_shapes"], strict=True))
    held = {}
    if "_shard_indices" in records:  # Up to torch 2.0.
        position = 0
        for number, (first, last) in enumerate(records["_shard_param_offsets"], records["_shard_indices"][0]):
            held[number] = position, first, last
            position += last - first + 1
    else:
        infos = (info.args for info in records["_shard_param_infos"])
        held = {number: (at, first, last) for number, (is_here, at, _, first, last) in enumerate(infos) if is_here}
    for number, (name, shape) in enumerate(named):
        yield name, shape, *held.get(number, (0, 0, -1))
