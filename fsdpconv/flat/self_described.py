"""Shards that carry their own layout: fairscale's (and so metaseq's) and torch_xla's."""

import math
from collections.abc import Iterable
from typing import Any

from fsdpconv.containers.torch_tensors import naturals
from fsdpconv.errors import DamagedError, UnsupportedError, parsing
from fsdpconv.flat.units import SAVE_PROPERLY, join_slices
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.wrappers import strip_wrappers
from fsdpconv.tensors.assembled import concatenate
from fsdpconv.tensors.copies import copies_of
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.views import Slice
from fsdpconv.text import rank_list

_XLA_MULTIPLE = 128


def restore(tensors: Tensors, checkpoint: Checkpoint) -> Tensors | None:
    """The named parameters, or None if the checkpoint has no such metadata. `tensors` have their stored names."""
    for path in (("shard_metadata",), ("meta",)):
        if path in checkpoint.values and not checkpoint.format.startswith("dcp"):
            ranks = [load() for load in checkpoint.values[path].loaders]
            with parsing(f"The {path[0]} of {next(iter(checkpoint.rank_files.values()))}"):
                if isinstance(ranks[0], dict) and "param_metadata" in ranks[0]:
                    return _fairscale(dict(tensors), ranks, checkpoint)
                if isinstance(ranks[0], dict) and "shard_info" in ranks[0]:
                    return _xla(dict(tensors), ranks)
    if any("_FSDP_SHARD_SEPARATOR_" in name for name in tensors):
        raise DamagedError(
            "These are torch_xla shards without their shard_metadata, so their shapes are unknown. "
            "Save {'model': model.state_dict(), 'shard_metadata': model.get_shard_metadata()} on every rank."
        )
    return None


def _joined(*steps: str) -> str:
    return ".".join(step for step in steps if step)


def _split(flat: LazyTensor, prefix: str, names: Iterable[str], shapes: Iterable[Any]) -> Tensors:
    tensors: Tensors = {}
    position = 0
    for name, shape in zip(names, shapes, strict=True):
        tensors[strip_wrappers(_joined(prefix, name))] = tensor = Slice(flat, position, naturals(shape))
        position += tensor.numel
    return tensors


def _fairscale(tensors: Tensors, ranks: list[dict[str, Any]], checkpoint: Checkpoint) -> Tensors:
    result: Tensors = {}
    tensors = {strip_wrappers(name): tensor for name, tensor in tensors.items()}
    for number, unit in enumerate(ranks[0]["param_metadata"]):
        path = strip_wrappers(unit["fsdp_path"])
        if unit.get("no_broadcast_optim_state"):
            raise UnsupportedError(
                f"'{path}' holds expert parameters, which differ on each rank and have no global names."
            )
        for key, contents in unit["params"].items():
            name = strip_wrappers(_joined(path, key))
            flat = join_slices(name, tensors.pop(name), checkpoint)
            total, length = sum(math.prod(naturals(shape)) for shape in contents["shapes"]), flat.numel // len(ranks)
            if flat.numel < total:
                world = -(-total // length)
                raise DamagedError(
                    f"The checkpoint is incomplete: {len(ranks)} of {world} shard files found, and the others are "
                    f"missing. Copy them from their nodes; without them, those slices are lost. {SAVE_PROPERLY}"
                )
            # Each rank recorded its own padding, which shows a surplus file or a wrong order.
            recorded = [rank["param_metadata"][number]["params"][key]["padding"] for rank in ranks]
            if recorded != [min(length, max(0, (n + 1) * length - total)) for n in range(len(ranks))]:
                raise DamagedError(
                    f"The padding of {name} does not fit: the files are misnumbered, or of different runs."
                )
            if length != -(-total // len(ranks)):
                raise DamagedError(f"There are more slices of {name} than it has: the files are of different runs.")
            result |= _split(flat, path, contents["names"], contents["shapes"])
    for unit in ranks[0]["param_metadata"]:
        for pair in unit["shared_param_info"]:
            kept, alias = (strip_wrappers(_joined(unit["fsdp_path"], name)) for name in pair)
            result[alias] = result[kept]
    return tensors | result


def _xla(tensors: Tensors, ranks: list[dict[str, Any]]) -> Tensors:
    (world,), numbers = naturals([ranks[0]["world_size"]]), [rank["rank"] for rank in ranks]
    if any(rank["world_size"] != world for rank in ranks) or len(set(numbers)) < len(numbers):
        raise DamagedError("The rank files disagree about the world size or repeat a rank: they are of different runs.")
    if absent := set(range(min(world, len(ranks) + 4096))) - set(numbers):
        raise DamagedError(
            f"The checkpoint is incomplete: {len(ranks)} of {world} rank files found; missing: {rank_list(absent)}. "
            "Copy them from their hosts; without them, those slices are lost."
        )
    result: Tensors = {}
    for prefix, shards in ranks[0]["shard_info"].items():
        for key, info in shards.items():
            copies = [tensor for _, tensor in copies_of(tensors.pop(_joined(prefix, key)))]
            by_rank = dict(zip(numbers, copies, strict=True))
            name, shape = _joined(prefix, info["_orig_name"]), naturals(info["_orig_size"])
            flat = concatenate(name, [(rank, by_rank[rank]) for rank in range(world)])
            # With shard_param_on_dim_0, rows are sharded and padded in place of elements: the same bytes.
            spare = flat.numel - math.prod(shape)
            if not 0 <= spare < _XLA_MULTIPLE * world * math.prod(flat.shape[1:]):
                raise DamagedError(f"The slices of {name} do not add up to its shape: the files are of different runs.")
            if name in ranks[0]["flatten_info"]:
                names, shapes, _ = ranks[0]["flatten_info"][name]
                result |= _split(flat, name.rpartition(".")[0], names, shapes)
            else:
                result[strip_wrappers(name)] = Slice(flat, 0, shape)
    return tensors | result
