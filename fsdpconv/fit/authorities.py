"""Who can say what a class is made of: the built-in table, the installed transformers, or a base model's headers."""

from __future__ import annotations

import importlib.util
from typing import Protocol

from fsdpconv.errors import UnsupportedError
from fsdpconv.fit import table
from fsdpconv.fit.architecture import Architecture, Parameter
from fsdpconv.fit.expansion import describe
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.model.side_files import Folder
from fsdpconv.tensors.lazy import Tensors


class Authority(Protocol):
    def classes(self, config: Config) -> list[str]:
        """The classes that it knows of the config's model type."""

    def describe(self, name: str, config: Config) -> Architecture | None:
        """None if it cannot tell."""


class BuiltInTable:
    def classes(self, config: Config) -> list[str]:
        entry = table.entry(config.model_type)
        return list(entry["classes"]) if entry else []

    def describe(self, name: str, config: Config) -> Architecture | None:
        entry = table.entry(config.model_type)
        return describe(entry, name, config.fields) if entry and name in entry["classes"] else None


def is_transformers_installed() -> bool:
    try:
        return importlib.util.find_spec("transformers") is not None
    except ValueError:  # Its entry in sys.modules has been blanked, to keep it from being imported.
        return False


class InstalledTransformers:
    """Importing it takes seconds and some hundred MB."""

    def __init__(self, home: Folder | None, *, trust_remote_code: bool) -> None:
        self._home, self._trusts = home, trust_remote_code

    def classes(self, config: Config) -> list[str]:
        if not is_transformers_installed():
            return []
        if config.has_own_code:
            return [config.class_name] if self._trusts else []
        from fsdpconv.model.classes import classes_of

        return classes_of(config.model_type)

    def describe(self, name: str, config: Config) -> Architecture | None:
        import transformers

        from fsdpconv.fit.observation import observe
        from fsdpconv.model.meta import build_model, quietly

        try:
            model = build_model(name, config, self._home, trust_remote_code=self._trusts)
        except UnsupportedError:
            return None
        with quietly():
            return observe(model, f"transformers {transformers.__version__}")


class BaseHeaders:
    """For a class that nothing else knows: it has what its base model has."""

    def __init__(self, tensors: Tensors, label: str, config: Config) -> None:
        self._tensors, self._label, self._vocabulary = tensors, label, config.number("vocab_size")

    def classes(self, config: Config) -> list[str]:
        return [config.class_name or "The base model's class"]

    def describe(self, name: str, config: Config) -> Architecture | None:
        embedding, vocabulary = roles.main_embedding(self._tensors), config.number("vocab_size")
        parameters = {}
        for key, tensor in self._tensors.items():
            shape = tensor.shape
            if vocabulary and shape[:1] == (self._vocabulary,):
                shape = (vocabulary, *shape[1:])
            is_buffer = roles.is_buffer(key)  # Old releases saved some that today's compute.
            parameters[key] = Parameter(shape, is_buffer, needed_with=key if is_buffer else None)
        head, ties = next(filter(roles.is_head, parameters), None), {}
        if embedding and not head:
            head = "lm_head.weight"
            parameters[head] = parameters[embedding]._replace(needed_with=head)
        if embedding and head and config.ties_head:
            ties[head] = embedding
        return Architecture(
            name, f"the weights of {self._label}", parameters, ties=ties, embedding=embedding, head=head
        )
