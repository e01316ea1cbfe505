"""Tells which naming a set of tensors has."""

import re
from collections.abc import Collection

from fsdpconv.errors import UnsupportedError
from fsdpconv.model import families
from fsdpconv.model.config import Config
from fsdpconv.names import torchtitan, transformers5
from fsdpconv.names.naming import PUBLISHED, Naming

_IN_MEMORY = "transformers 5"
_FUSED = re.compile(r".*\.experts\.(gate_up_proj|down_proj)(.*)")
_ONLY_5 = "only transformers 5 may load the result"


def recognise(names: Collection[str], config: Config | None, *, saved_by_transformers: bool = False) -> Naming:
    if torchtitan.recognises(names):
        return torchtitan.naming(config).as_spelled_in(names)
    fused = [match for name in names if ".experts." in name and (match := _FUSED.match(name))]
    if config is None:
        if not fused:
            return PUBLISHED
        caveat = f"The experts are fused and there is no config to unfuse them by, so {_ONLY_5}. Pass --model."
        return Naming(_IN_MEMORY, caveat=caveat)
    if config.model_type not in transformers5.MODEL_TYPES:
        if saved_by_transformers or not families.is_renamed(config.model_type):
            return PUBLISHED
        caveat = (
            f"transformers 5 renames {config.model_type} weights in memory, and the names stay as stored here. "
            f"If it trained this model, {_ONLY_5}: load it there, and call save_pretrained."
        )
        return Naming(_IN_MEMORY, caveat=caveat)
    if companions := [match[0] for match in fused if match[2]]:
        message = f"{companions[0]} belongs to fused experts, and cannot be split among them. Use --names stored."
        return Naming(_IN_MEMORY, obstacle=UnsupportedError(message))
    naming = in_memory(config)
    return naming.as_spelled_in(names) if naming.applies_to(names) else PUBLISHED


def in_memory(config: Config | None) -> Naming:
    """The naming of a model that transformers 5 has built."""
    return Naming(_IN_MEMORY, tuple(transformers5.rules_for(config))) if config else PUBLISHED
