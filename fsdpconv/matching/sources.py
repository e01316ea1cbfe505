"""Who can say what a class is made of: the built-in table, a library, or a base model's headers."""

from __future__ import annotations

import importlib.util
import json
from dataclasses import replace
from functools import lru_cache
from typing import Any, Protocol

from fsdpconv.matching import table
from fsdpconv.matching.architecture import Architecture, Parameter
from fsdpconv.matching.corrections import corrected
from fsdpconv.matching.expansion import describe
from fsdpconv.matching.tried import was_tried
from fsdpconv.model import roles
from fsdpconv.model.classes import classes_of, find_class_name
from fsdpconv.model.config import Config, Library
from fsdpconv.model.folders import Folder
from fsdpconv.model.meta import BuildError, build_diffusers_model, build_model, inert, quietly
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import Tensors

# The numbers in a config that training changes, and that add or remove no layer.
_NOT_STRUCTURAL = regex(r"token_id|vocab_size|max_|length|num_labels")


class ArchitectureSource(Protocol):
    def classes(self, config: Config) -> list[str]:
        """The classes that it knows of the config's model type."""

    def describe(self, name: str, config: Config) -> Architecture | None:
        """None if it cannot tell."""


class BuiltInTable:
    """A cache of what transformers builds. It is silent on any config that it does not know for certain."""

    def classes(self, config: Config) -> list[str]:
        entry = table.entry(config.model_type)
        is_known = entry and was_tried(entry, config.fields)
        # Code beside the config may be an older version of a class of the library, but only under that one's name.
        if not entry or not is_known or (config.has_own_code and config.class_name not in entry["classes"]):
            return []
        return list(entry["classes"])

    def describe(self, name: str, config: Config) -> Architecture | None:
        entry = table.entry(config.model_type)
        described = describe(entry, name, config.fields) if entry and name in self.classes(config) else None
        return described and corrected(described)


class InstalledTransformers:
    """Importing it takes seconds and some hundred MB."""

    def __init__(self, home: Folder | None, *, trust_remote_code: bool) -> None:
        self._home, self._trusts = home, trust_remote_code

    def runs_own_code(self, config: Config) -> bool:
        return config.has_own_code and self._trusts

    def classes(self, config: Config) -> list[str]:
        if config.library is not Library.TRANSFORMERS:
            return []
        if self.runs_own_code(config):
            return [config.class_name]
        classes = classes_of(config.model_type)
        if config.class_name in classes or (classes and not config.has_own_code):
            return classes
        # Kimi K2 has a model type of its own, and DeepSeek's class.
        return [config.class_name] if find_class_name(config.class_name) else []

    def describe(self, name: str, config: Config) -> Architecture | None:
        built = self._built(name, config)
        return built if isinstance(built, Architecture) else None

    def rejection(self, config: Config) -> str | None:
        """Why transformers does not build the config's class, if the config is to blame."""
        classes = self.classes(config)
        if not classes or config.has_own_code:  # That code may take what the library's does not.
            return None
        for name in [config.class_name] if config.class_name in classes else classes:
            built = self._built(name, config)
            if not isinstance(built, BuildError) or not built.is_the_configs_fault:
                return None
        return built.reason if isinstance(built, BuildError) else None

    def _built(self, name: str, config: Config) -> Architecture | BuildError:
        if self.runs_own_code(config):
            return _observed(name, config, self._home)
        built = _library_class(find_class_name(name) or name, json.dumps(inert(config.fields)), config.origin)
        return replace(built, name=name) if isinstance(built, Architecture) else built


@lru_cache(maxsize=16)
def _library_class(name: str, text: str, origin: str) -> Architecture | BuildError:
    """A job asks several times, and so does each step of a run."""
    fields = json.loads(text)
    return _observed(name, Config(fields, fields, origin, beside_checkpoint=False), None)


def _observed(name: str, config: Config, home: Folder | None) -> Architecture | BuildError:
    """`home` has the config's own code, which is run."""
    import transformers

    from fsdpconv.matching.observation import observe

    try:
        model = build_model(name, config, home, trust_remote_code=True)
    except BuildError as error:
        return error
    with quietly():
        return corrected(observe(model, f"transformers {transformers.__version__}"))


class InstalledDiffusers:
    def classes(self, config: Config) -> list[str]:
        try:
            return [config.class_name] if importlib.util.find_spec("diffusers") else []
        except ValueError:  # Its entry in sys.modules has been blanked, to keep it from being imported.
            return []

    def describe(self, name: str, config: Config) -> Architecture | None:
        import diffusers

        from fsdpconv.matching.observation import parameters_of, state_of

        model = build_diffusers_model(name, config)
        source = f"diffusers {diffusers.__version__}"
        return None if model is None else Architecture(name, source, parameters_of(model, state_of(model)))


class BaseHeaders:
    """For a class that nothing else knows: it has what its base model has."""

    def __init__(self, tensors: Tensors, label: str, config: Config | None) -> None:
        """`config` is the base model's own."""
        self._tensors, self._label, self._config = tensors, label, config

    def classes(self, config: Config) -> list[str]:
        return [config.class_name or "The base model's class"]

    def is_of(self, config: Config) -> bool:
        """Whether the base model has the sizes of this config, so that a difference from it is a fault."""
        return self._config is None or _has_same_sizes(self._config.fields, config.fields)

    def describe(self, name: str, config: Config) -> Architecture | None:
        before, now = self._config and self._config.number("vocab_size"), config.number("vocab_size")
        parameters = {}
        for key, tensor in self._tensors.items():
            is_by_token = now and tensor.shape[:1] == (before,) and roles.layer_of(key) is None
            shape = (now, *tensor.shape[1:]) if now and is_by_token else tensor.shape
            is_buffer = roles.is_buffer(key)  # Old releases saved some that today's compute.
            parameters[key] = Parameter(shape, is_buffer, is_optional=is_buffer and not roles.is_statistic(key))
        embedding = roles.main_embedding(self._tensors) if config.library is not Library.DIFFUSERS else None
        head, ties = next(filter(roles.is_head, parameters), None) if embedding else None, {}
        if embedding and not head:
            head = "lm_head.weight"
            parameters[head] = parameters[embedding]._replace(is_optional=True)
        if embedding and head and config.ties_head:
            ties[head] = embedding
        return Architecture(
            name, f"the weights of {self._label}", parameters, ties=ties, embedding=embedding, head=head
        )


def _has_same_sizes(first: dict[str, Any], second: dict[str, Any]) -> bool:
    for name in first.keys() & second.keys():
        one, other = first[name], second[name]
        if isinstance(one, dict) and isinstance(other, dict) and not _has_same_sizes(one, other):
            return False
        if type(one) is int and one != other and not _NOT_STRUCTURAL.search(name):
            return False
    return True
