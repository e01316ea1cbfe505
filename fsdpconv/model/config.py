"""config.json as raw JSON. Saving it through transformers would rewrite fields that other releases need."""

from __future__ import annotations

import re
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from fsdpconv import jsonfile
from fsdpconv.model import families

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
_DTYPE_FIELDS = ("dtype", "torch_dtype")
_FLOATS = {"float64", "float32", "float16", "bfloat16"}
_TIE = "tie_word_embeddings"

FieldPath = tuple[str, ...]


@dataclass(frozen=True)
class Config:
    """Never changed in place: each patch gives a new one, which lists what has changed."""

    fields: dict[str, Any]
    original: dict[str, Any]
    """The fields as they were read."""
    origin: str
    beside_checkpoint: bool
    changes: tuple[str, ...] = ()

    @property
    def model_type(self) -> str:
        return str(self.fields.get("model_type") or "")

    @property
    def architectures(self) -> list[str]:
        names = self.fields.get("architectures")
        return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []

    @property
    def text_path(self) -> FieldPath:
        """Where the fields of the language model are, which a multimodal config nests."""
        return next(((name,) for name in _TEXT_CONFIGS if isinstance(self.fields.get(name), dict)), ())

    @property
    def text(self) -> dict[str, Any]:
        return _section(self.fields, self.text_path)

    def number(self, *names: str) -> int | None:
        """The first of the language model's named sizes that the config states."""
        return next((self.text[name] for name in names if type(self.text.get(name)) is int), None)

    @property
    def ties_head(self) -> bool:
        stated = self.fields.get(_TIE, self.text.get(_TIE))
        return families.is_tied_by_default(self.model_type) if stated is None else bool(stated)

    @property
    def stamp(self) -> tuple[int, ...] | None:
        """The transformers release that wrote the config. A development version sorts just before its release."""
        match = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(.*)", str(self.fields.get("transformers_version")))
        return (*map(int, match.groups()[:3]), -1 if match[4] else 0) if match else None

    def with_field(self, path: FieldPath, value: Any) -> Config:
        *parents, name = path
        if _section(self.fields, tuple(parents)).get(name) == value:
            return self
        fields = deepcopy(self.fields)
        section = _section(fields, tuple(parents))
        old = jsonfile.inline(section[name]) if name in section else "unset"
        section[name] = value
        change = f"{'.'.join(path)}: {old} -> {jsonfile.inline(value)}"
        return replace(self, fields=fields, changes=(*self.changes, change))

    def without_fsdp_prefix(self) -> Config:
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
                for name in _DTYPE_FIELDS:
                    config = config.with_field((*path, name), dtype)
        return config


def _section(fields: dict[str, Any], path: FieldPath) -> dict[str, Any]:
    for key in path:
        fields = fields[key]
    return fields


def _states_another_dtype(section: dict[str, Any], dtype: str) -> bool:
    stated = {str(section[name]) for name in _DTYPE_FIELDS if section.get(name)}
    return bool(stated - {dtype}) and stated <= _FLOATS
