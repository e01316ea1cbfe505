"""config.json as raw JSON. Saving it through transformers would rewrite fields that other releases need."""

from __future__ import annotations

import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from enum import Enum, auto
from textwrap import shorten
from typing import Any, NamedTuple

from fsdpconv import jsonfile
from fsdpconv.errors import UsageError
from fsdpconv.model import families, rope

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
DTYPE_FIELDS = ("dtype", "torch_dtype")
_FLOATS = {"float64", "float32", "float16", "bfloat16"}
_LONGEST_SHOWN = 100
_DEEPEST = 4
UNSET = "unset"
_TIE = "tie_word_embeddings"
_INHERITED = (_TIE, *DTYPE_FIELDS, "architectures", "transformers_version")

FieldPath = tuple[str, ...]


class Library(Enum):
    """Whose config it is."""

    TRANSFORMERS = auto()
    DIFFUSERS = auto()
    OTHER = auto()


class Change(NamedTuple):
    """The values are JSON, or words such as `unset`."""

    path: FieldPath
    old: str
    new: str
    for_serving: bool = False
    """Whether it is for the sake of other readers than the transformers release that trained the model."""

    def __str__(self) -> str:
        return f"{'.'.join(self.path)}: {shorten(self.old, _LONGEST_SHOWN)} -> {shorten(self.new, _LONGEST_SHOWN)}"


@dataclass(frozen=True)
class Config:
    """Never changed in place: each patch gives a new one, which lists what has changed."""

    fields: dict[str, Any]
    original: dict[str, Any]
    """The fields as they were read."""
    origin: str
    beside_checkpoint: bool
    is_embedded: bool = False
    """Whether it was inside the checkpoint, and is no file."""
    changes: tuple[Change, ...] = ()

    @property
    def library(self) -> Library:
        if "_class_name" in self.fields and ("_diffusers_version" in self.fields or "model_type" not in self.fields):
            return Library.DIFFUSERS
        return Library.TRANSFORMERS if {"model_type", "architectures"} & self.fields.keys() else Library.OTHER

    @property
    def model_type(self) -> str:
        return str(self.fields.get("model_type") or "")

    @property
    def architectures(self) -> list[str]:
        names = self.fields.get("architectures")
        return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []

    @property
    def class_name(self) -> str:
        """FSDP2 puts `FSDP` before the name of the class that it shards."""
        if self.library is Library.DIFFUSERS:
            return str(self.fields["_class_name"]).removeprefix("FSDP")
        return self.architectures[0].removeprefix("FSDP") if self.architectures else ""

    @property
    def has_own_code(self) -> bool:
        """Whether `auto_map` says that the class is defined beside the config."""
        targets = self.fields.get("auto_map")
        return isinstance(targets, dict) and any(str(each).endswith(f".{self.class_name}") for each in targets.values())

    @property
    def label_count(self) -> int:
        labels, stated = self.fields.get("id2label"), self.fields.get("num_labels")
        return len(labels) if isinstance(labels, dict) else stated if type(stated) is int else 2

    @property
    def text_path(self) -> FieldPath:
        """Where the fields of the language model are, which a multimodal config nests."""
        return next(((name,) for name in _TEXT_CONFIGS if isinstance(self.fields.get(name), dict)), ())

    @property
    def text(self) -> dict[str, Any]:
        return _section(self.fields, self.text_path)

    def section(self, path: FieldPath) -> dict[str, Any]:
        return _section(self.fields, path)

    def sections(self, path: FieldPath = ()) -> Iterator[tuple[FieldPath, dict[str, Any]]]:
        """The config itself, and that of each model inside it."""
        yield path, (section := self.section(path))
        for key, value in section.items():
            if isinstance(value, dict) and ("model_type" in value or key.endswith("_config")) and len(path) < _DEEPEST:
                yield from self.sections((*path, key))

    def rope(self, path: FieldPath) -> dict[str, dict[str, Any]]:
        """For each kind of layer. Where the config's two forms differ, the release that saved it has trained it."""
        return rope.settings(self.section(path), by_4=self.is_saved_by_4)

    def number(self, *names: str) -> int | None:
        """The first of the language model's named sizes that the config states."""
        return next((self.text[name] for name in names if type(self.text.get(name)) is int), None)

    @property
    def states_untied(self) -> bool:
        return self.fields.get(_TIE, self.text.get(_TIE)) is False

    @property
    def ties_head(self) -> bool:
        stated = self.fields.get(_TIE, self.text.get(_TIE))
        return families.is_tied_by_default(self.model_type) if stated is None else bool(stated)

    @property
    def stamp(self) -> tuple[int, ...] | None:
        """The transformers release that wrote the config. A development version sorts just before its release."""
        match = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(.*)", str(self.fields.get("transformers_version")))
        return (*map(int, match.groups()[:3]), -1 if match[4] else 0) if match else None

    @property
    def is_saved_by_4(self) -> bool:
        return self.stamp is not None and self.stamp[0] < 5

    def with_field(self, path: FieldPath, value: Any, *, for_serving: bool = False) -> Config:
        """None removes the field."""
        *parents, name = path
        fields = section = deepcopy(self.fields)
        for key in parents:
            if not isinstance(section.setdefault(key, {}), dict):
                raise UsageError(f"{'.'.join(path)} cannot be set: {key} in config.json has no fields.")
            section = section[key]
        old, new = jsonfile.inline(section[name]) if name in section else UNSET, jsonfile.inline(value)
        if value is None:
            section.pop(name, None)
            new = UNSET
        else:
            section[name] = value
        if old == new:
            return self
        return replace(self, fields=fields, changes=(*self.changes, Change(path, old, new, for_serving)))

    def has_changed(self, *names: str) -> bool:
        """Whether a field with one of these names has been patched, in any section."""
        return any(change.path[-1] in names for change in self.changes)

    def parts(self) -> list[Config]:
        """Each nested model's config, as one of its own."""
        parts = []
        for key, section in self.fields.items():
            if isinstance(section, dict) and isinstance(section.get("model_type"), str):
                inherited = {name: self.fields[name] for name in _INHERITED if self.fields.get(name) is not None}
                changes = (*self.changes, Change((key,), "nested", "the whole config"))
                parts.append(replace(self, fields=inherited | section, changes=changes))
        return parts

    def without_quantization(self) -> Config:
        config = self
        for path in self._quantized_sections():
            config = config.with_field((*path, "quantization_config"), None)
        return config

    @property
    def states_quantization(self) -> bool:
        return bool(self._quantized_sections())

    @property
    def quantization(self) -> dict[str, Any] | None:
        """Multimodal Kimi has it under `text_config`."""
        stated = (self.section(path)["quantization_config"] for path in self._quantized_sections())
        return next((settings for settings in stated if isinstance(settings, dict)), None)

    def with_quantization(self, settings: dict[str, Any], like: Config | None = None) -> Config:
        """In the sections where `like` has its own, or else at the top."""
        paths = like._quantized_sections() if like else []
        paths = [path for path in paths if not path or isinstance(self.fields.get(path[0]), dict)] or [()]
        config = self if set(self._quantized_sections()) <= set(paths) else self.without_quantization()
        for path in paths:
            config = config.with_field((*path, "quantization_config"), settings)
        return config

    def _quantized_sections(self) -> list[FieldPath]:
        nested = [(key,) for key, value in self.fields.items() if isinstance(value, dict)]
        return [path for path in ((), *nested) if "quantization_config" in _section(self.fields, path)]

    def with_labels(self, count: int) -> Config:
        """The names are transformers' defaults, since the trained ones are in no tensor."""
        labels = {str(number): f"LABEL_{number}" for number in range(count)}
        config = self.with_field(("id2label",), labels)
        config = config.with_field(("label2id",), {label: int(number) for number, label in labels.items()})
        for name in {"num_labels", "_num_labels"} & self.fields.keys():
            config = config.with_field((name,), count)
        # It was chosen for the old labels, and transformers refuses some pairs of the two.
        return config.with_field(("problem_type",), None) if self.fields.get("problem_type") else config

    def without_fsdp_prefix(self) -> Config:
        if self.library is Library.DIFFUSERS:
            return self.with_field(("_class_name",), self.class_name)
        if not any(name.startswith("FSDP") for name in self.architectures):
            return self
        return self.with_field(("architectures",), [name.removeprefix("FSDP") for name in self.architectures])

    def untied(self) -> Config:
        return self.with_field((_TIE,), False).with_field((*self.text_path, _TIE), False)

    def with_vocabulary(self, size: int) -> Config:
        config = self.with_field((*self.text_path, "vocab_size"), size)
        return config.with_field(("vocab_size",), size) if "vocab_size" in self.fields else config

    def with_dtype(self, dtype: str, *, requested: bool) -> Config:
        """transformers 4.46 knows only `torch_dtype`, later ones prefer `dtype`, and vLLM reads nested configs.

        Without a cast, only the fields of the language model are corrected: a tower may well have another dtype.
        """
        nested = [(key,) for key, value in self.fields.items() if key.endswith("_config") and isinstance(value, dict)]
        sections: list[FieldPath] = [(), *nested] if requested else [(), self.text_path]
        config = self
        for path in sections:
            if (requested and not path) or _states_another_dtype(_section(config.fields, path), dtype):
                for name in DTYPE_FIELDS:
                    config = config.with_field((*path, name), dtype)
        return config


def _section(fields: dict[str, Any], path: FieldPath) -> dict[str, Any]:
    for key in path:
        fields = fields[key]
    return fields


def _states_another_dtype(section: dict[str, Any], dtype: str) -> bool:
    stated = {str(section[name]) for name in DTYPE_FIELDS if section.get(name)}
    return bool(stated - {dtype}) and stated <= _FLOATS
