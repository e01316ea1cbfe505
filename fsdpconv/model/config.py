"""config.json as raw JSON. Saving it through transformers would rewrite fields that other releases need."""

import re
from copy import deepcopy
from typing import Any

from fsdpconv import jsonfile
from fsdpconv.model import families

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
_DTYPE_FIELDS = ("dtype", "torch_dtype")
_TIE = "tie_word_embeddings"


class Config:
    def __init__(self, fields: dict[str, Any], origin: str, *, beside_checkpoint: bool) -> None:
        self.original, self.fields = fields, deepcopy(fields)
        self.origin, self.beside_checkpoint = origin, beside_checkpoint
        self.changes: list[str] = []

    @property
    def model_type(self) -> str:
        return str(self.fields.get("model_type") or "")

    @property
    def architectures(self) -> list[str]:
        names = self.fields.get("architectures")
        return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []

    @property
    def text(self) -> dict[str, Any]:
        """The fields of the language model, which a multimodal config nests."""
        nested = (self.fields.get(name) for name in _TEXT_CONFIGS)
        return next((fields for fields in nested if isinstance(fields, dict)), self.fields)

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

    def _set(self, fields: dict[str, Any], name: str, value: Any) -> None:
        if fields.get(name) != value:
            owner = "".join(f"{key}." for key, nested in self.fields.items() if nested is fields)
            old = jsonfile.inline(fields[name]) if name in fields else "unset"
            self.changes.append(f"{owner}{name}: {old} -> {jsonfile.inline(value)}")
            fields[name] = value

    def strip_fsdp_prefix(self) -> None:
        if any(name.startswith("FSDP") for name in self.architectures):
            self._set(self.fields, "architectures", [name.removeprefix("FSDP") for name in self.architectures])

    def untie(self) -> None:
        self._set(self.fields, _TIE, False)
        self._set(self.text, _TIE, False)

    def set_vocabulary(self, size: int) -> None:
        self._set(self.text, "vocab_size", size)
        if "vocab_size" in self.fields:
            self._set(self.fields, "vocab_size", size)

    def set_dtype(self, dtype: str, *, requested: bool) -> None:
        """transformers 4.46 knows only `torch_dtype`, later ones prefer `dtype`, and vLLM reads nested configs."""
        for fields in (self.fields, *(value for key, value in self.fields.items() if key.endswith("_config"))):
            stated = {str(fields[n]) for n in _DTYPE_FIELDS if fields.get(n)} if isinstance(fields, dict) else set()
            stale = stated and stated != {dtype} and stated <= {"float64", "float32", "float16", "bfloat16"}
            if (requested and fields is self.fields) or (stale and (requested or fields in (self.fields, self.text))):
                for name in _DTYPE_FIELDS:
                    self._set(fields, name, dtype)
