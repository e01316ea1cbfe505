"""Tells whether a set of tensors has some trainer's own names. transformers' names are known to `fit`."""

from collections.abc import Collection

from fsdpconv.model.config import Config
from fsdpconv.names import torchtitan
from fsdpconv.names.naming import PUBLISHED, Naming


def recognise(names: Collection[str], config: Config | None) -> Naming:
    return torchtitan.naming(names, config) if torchtitan.recognises(names) else PUBLISHED
