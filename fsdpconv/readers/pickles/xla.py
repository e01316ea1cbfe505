"""torch_xla's FSDP shards, whose `shard_metadata` names and shapes them."""

import math
from typing import Any

from fsdpconv.codes import Code
from fsdpconv.containers.torch_tensors import naturals
from fsdpconv.errors import DamagedError
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.slices import cut_in_order, module_path
from fsdpconv.readers.wrappers import strip_wrappers
from fsdpconv.tensors.assembled import concatenate
from fsdpconv.tensors.copies import copies_of
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.tensors.views import Slice
from fsdpconv.text import rank_list

_XLA_MULTIPLE = 128


def has_shards(tensors: Tensors) -> bool:
    return any("_FSDP_SHARD_SEPARATOR_" in name for name in tensors)


def without_metadata() -> DamagedError:
    return DamagedError(
        "These are torch_xla shards without their shard_metadata, so their shapes are unknown. "
        "Save {'model': model.state_dict(), 'shard_metadata': model.get_shard_metadata()} on every rank."
    )


def restore(tensors: Tensors, ranks: list[dict[str, Any]], checkpoint: Checkpoint) -> Tensors:
    """`ranks` holds each file's metadata."""
    tensors = dict(tensors)
    (world,), numbers = naturals([ranks[0]["world_size"]]), [rank["rank"] for rank in ranks]
    if any(rank["world_size"] != world for rank in ranks) or len(set(numbers)) < len(numbers):
        raise DamagedError("The rank files disagree about the world size or repeat a rank: they are of different runs.")
    if absent := set(range(min(world, len(ranks) + 4096))) - set(numbers):
        raise DamagedError(
            f"The checkpoint is incomplete: {len(ranks)} of {world} rank files found; missing: {rank_list(absent)}. "
            "Copy them from their hosts; without them, those slices are lost.",
            Code.INCOMPLETE,
        )
    result: Tensors = {}
    for prefix, shards in ranks[0]["shard_info"].items():
        for key, info in shards.items():
            copies = [tensor for _, tensor in copies_of(tensors.pop(module_path(prefix, key)))]
            by_rank = dict(zip(numbers, copies, strict=True))
            name, shape = module_path(prefix, info["_orig_name"]), naturals(info["_orig_size"])
            flat = concatenate(name, [(rank, by_rank[rank]) for rank in range(world)])
            # With shard_param_on_dim_0, rows are sharded and padded in place of elements: the same bytes.
            spare = flat.numel - math.prod(shape)
            if not 0 <= spare < _XLA_MULTIPLE * world * math.prod(flat.shape[1:]):
                raise DamagedError(f"The slices of {name} do not add up to its shape: the files are of different runs.")
            if name in ranks[0]["flatten_info"]:
                names, shapes, _ = ranks[0]["flatten_info"][name]
                result |= cut_in_order(flat, name.rpartition(".")[0], names, shapes)
            else:
                result[strip_wrappers(name)] = Slice(flat, 0, shape)
    return tensors | result
