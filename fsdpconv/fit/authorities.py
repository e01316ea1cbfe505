"""Who can say what a class is made of: the built-in table, an installed library, or a base model's headers."""

from __future__ import annotations

import importlib.util
from typing import Any, Protocol

from fsdpconv.errors import UnsupportedError
from fsdpconv.fit import table
from fsdpconv.fit.architecture import Architecture, Parameter, Size
from fsdpconv.fit.expansion import describe
from fsdpconv.model import roles
from fsdpconv.model.config import Config, Library
from fsdpconv.model.side_files import Folder
from fsdpconv.tensors.lazy import Shape, Tensors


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


def is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ValueError:  # Its entry in sys.modules has been blanked, to keep it from being imported.
        return False


class InstalledTransformers:
    """Importing it takes seconds and some hundred MB."""

    def __init__(self, home: Folder | None, *, trust_remote_code: bool) -> None:
        self._home, self._trusts = home, trust_remote_code

    def classes(self, config: Config) -> list[str]:
        if config.library is not Library.TRANSFORMERS or not is_installed("transformers"):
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


class InstalledDiffusers:
    def classes(self, config: Config) -> list[str]:
        return [config.class_name] if is_installed("diffusers") else []

    def describe(self, name: str, config: Config) -> Architecture | None:
        import diffusers

        from fsdpconv.fit.observation import parameters_of, state_of
        from fsdpconv.model.meta import build_diffusers_model

        model = build_diffusers_model(name, config)
        source = f"diffusers {diffusers.__version__}"
        return None if model is None else Architecture(name, source, parameters_of(model, state_of(model)))


class BaseHeaders:
    """For a class that nothing else knows: it has what its base model has."""

    def __init__(self, tensors: Tensors, label: str, fields: dict[str, Any]) -> None:
        """`fields` are those of the base model's own config."""
        self._tensors, self._label = tensors, label
        self._config = Config(fields, fields, label, beside_checkpoint=False)

    def classes(self, config: Config) -> list[str]:
        return [config.class_name or "The base model's class"]

    def describe(self, name: str, config: Config) -> Architecture | None:
        parameters = {}
        for key, tensor in self._tensors.items():
            is_buffer = roles.is_buffer(key)  # Old releases saved some that today's compute.
            parameters[key] = Parameter(
                self._sizes(tensor.shape, config), is_buffer, needed_with=key if is_buffer else None
            )
        embedding = roles.main_embedding(self._tensors) if config.library is not Library.DIFFUSERS else None
        head, ties = next(filter(roles.is_head, parameters), None) if embedding else None, {}
        if embedding and not head:
            head = "lm_head.weight"
            parameters[head] = parameters[embedding]._replace(needed_with=head)
        if embedding and head and config.ties_head:
            ties[head] = embedding
        return Architecture(
            name, f"the weights of {self._label}", parameters, ties=ties, embedding=embedding, head=head
        )

    def _sizes(self, shape: Shape, config: Config) -> tuple[Size, ...]:
        """A size that equals a field of the base model's config may follow that field to a new value."""
        vocabulary = config.number("vocab_size")
        if vocabulary and shape[:1] == (self._config.number("vocab_size"),):
            shape = (vocabulary, *shape[1:])
        pairs = ((old, config.fields.get(key)) for key, old in self._config.fields.items() if key != "vocab_size")
        changes = {old: new for old, new in pairs if type(old) is type(new) is int and old != new}
        return tuple((size, changes[size]) if size in changes else size for size in shape)
