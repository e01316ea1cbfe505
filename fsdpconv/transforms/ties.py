"""Tied output heads, which trainers store under both names."""

from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.notes import Notes
from fsdpconv.tensors.lazy import Tensors, same_bytes
from fsdpconv.tensors.stored import storage_key


def drop_tied_head(tensors: Tensors, config: Config, notes: Notes) -> tuple[Tensors, Config]:
    """Drop a tied head only if its bytes equal the embedding's. Otherwise untie, or transformers 4 would discard it."""
    heads = [name for name in tensors if "weight" in name and roles.is_head(name)]
    embedding = roles.main_embedding(tensors) if heads and config.ties_head else None
    if embedding is None or len(heads) > 1:
        return tensors, config
    head = heads[0]
    if storage_key(tensors[head]) == storage_key(tensors[embedding]) or same_bytes(tensors[head], tensors[embedding]):
        notes.tell(f"Dropped {head}: it is tied to {embedding}, and equal to it.")
        return {name: tensor for name, tensor in tensors.items() if name != head}, config
    if tensors[head].shape[:1] == tensors[embedding].shape[:1]:
        notes.warn(f"{head} differs from {embedding}, though config.json ties them. Kept both, and untied the config.")
        return tensors, config.untied()
    return tensors, config


def with_head(tensors: Tensors, head: str) -> Tensors:
    """Bring back a tied head that was dropped."""
    embedding = roles.main_embedding(tensors)
    return tensors | {head: tensors[embedding]} if embedding and head not in tensors else tensors
