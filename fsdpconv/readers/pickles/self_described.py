"""Rank files that hold slices of flat parameters together with the metadata to cut them by."""

from fsdpconv.errors import Error, parsing
from fsdpconv.readers.checkpoint import Checkpoint, dotted
from fsdpconv.readers.pickles import fairscale, xla
from fsdpconv.readers.subtrees import weight_groups
from fsdpconv.tensors.copies import mark_as_beside_shards
from fsdpconv.tensors.lazy import Tensors, Unreadable

_METADATA_KEYS = ("shard_metadata", "meta")
# By the field that tells one producer's metadata from the other's.
_PRODUCERS = {"param_metadata": fairscale.restore, "shard_info": xla.restore}


def restore_parameters(checkpoint: Checkpoint) -> None:
    """Put the named parameters in the place of the slices, in each set of weights that has any."""
    for root, paths in weight_groups(checkpoint).items():
        stored = {dotted(path[len(root) :]): checkpoint.tensors[path] for path in paths}
        try:
            restored = _restored(stored, checkpoint)
        except Error as error:
            # The other sub-trees may be sound, so only a job that needs this one is refused.
            restored = {name: Unreadable(tensor.dtype, tensor.shape, error) for name, tensor in stored.items()}
        if restored is not None:
            mark_as_beside_shards(restored.values())
            for path in paths:
                del checkpoint.tensors[path]
            checkpoint.tensors |= {(*root, name): tensor for name, tensor in restored.items()}


def _restored(stored: Tensors, checkpoint: Checkpoint) -> Tensors | None:
    for key in _METADATA_KEYS:
        if (key,) not in checkpoint.values:
            continue
        ranks = [load() for load in checkpoint.values[key,].loaders]
        for field, restore in _PRODUCERS.items():
            if isinstance(ranks[0], dict) and field in ranks[0]:
                with parsing(f"The {key} of {next(iter(checkpoint.rank_files.values()))}"):
                    return restore(stored, ranks, checkpoint)
    if xla.has_shards(stored):
        raise xla.without_metadata()
    return None
