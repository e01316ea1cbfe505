"""A config that lies inside the checkpoint, as Composer's HuggingFaceModel stores it."""

import json
from typing import Any

from fsdpconv.errors import parsing
from fsdpconv.model.config import Config
from fsdpconv.readers.checkpoint import Checkpoint, nested

_COMPOSER = ("state", "integrations", "huggingface", "model", "config", "content")


def embedded_config(checkpoint: Checkpoint, where: str) -> Config | None:
    """DCP stores each field as an item of its own, and torch.save the whole of `integrations` as one."""
    paths = [path for path in checkpoint.values if len(path) > 1 and path[: len(_COMPOSER)] == _COMPOSER[: len(path)]]
    node: Any = nested({path: checkpoint.values[path].load() for path in paths})
    for step in _COMPOSER:
        node = node.get(step) if isinstance(node, dict) else None
    if not isinstance(node, dict):
        return None
    with parsing(f"The config in {where}"):
        fields = json.loads(json.dumps(node, default=_as_text))
    return Config(fields, fields, where, beside_checkpoint=True, is_embedded=True)


def _as_text(value: object) -> str:
    """A dtype is the one object that a config holds."""
    return str(getattr(value, "kind", value))
