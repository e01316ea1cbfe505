"""Tied output heads, which trainers store under both names."""

from fsdpconv.model import roles
from fsdpconv.tensors.lazy import Tensors


def with_head(tensors: Tensors, head: str) -> Tensors:
    """Bring back a tied head that was dropped."""
    embedding = roles.main_embedding(tensors)
    return tensors | {head: tensors[embedding]} if embedding and head not in tensors else tensors
