"""The files and keys that a run has left, which tell its trainer and hold its settings."""

import re
from contextlib import suppress
from typing import Any

from fsdpconv import limits
from fsdpconv.errors import DamagedError
from fsdpconv.model.folders import Folder
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.subtrees import top_keys

_MOST_YAML_BYTES = 4 << 20
_YAML_WORDS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "~": None, "": None}


class SavedFiles:
    def __init__(self, candidate: Candidate, checkpoint: Checkpoint, folders: list[Folder]) -> None:
        self.checkpoint, self.folders = checkpoint, [folder for folder in folders if folder.beside_checkpoint]
        self.keys = set(top_keys(checkpoint))
        around = [name for folder in self.folders for name in (*folder.names, *folder.subfolders)]
        # Another single file in the folder says nothing of this one.
        around = [name for name in around if not name.endswith(".pth")]
        self._names = [candidate.place.name, *(file.name for file in candidate.files[:1]), *around]

    def has(self, pattern: str) -> bool:
        """Whether the checkpoint, or a file or folder beside it, has such a name."""
        return any(map(re.compile(pattern).fullmatch, self._names))

    def json(self, name: str) -> dict[str, Any]:
        return next((folder.read_json(name) for folder in self.folders if name in folder.names), {})

    def yaml(self, name: str, section: str | None = None) -> dict[str, Any]:
        """One section of a YAML file, or its top if it has no such section: plain values, and tables of those."""
        place = next((folder.place / name for folder in self.folders if folder.has(name)), None)
        if place is None:
            return {}
        import yaml

        file = place.open()
        limits.enforce(file.size, _MOST_YAML_BYTES, "the size of a YAML file", place)
        try:  # BaseLoader builds nothing that a tag names, and leaves every value as text.
            document = yaml.load(file.read(0, file.size), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            detail = " ".join(str(error).split())[:200]
            raise DamagedError(f"{place} is not valid YAML: {detail}. Correct it, or copy it again.") from error
        top = _with_merged_keys(document)
        fields = _with_merged_keys(top[section]) if section and isinstance(top.get(section), dict) else top
        tables = {name: _with_merged_keys(value) for name, value in fields.items() if isinstance(value, dict)}
        return _plain_values(fields) | {name: _plain_values(table) for name, table in tables.items()}


def _plain_values(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: _typed(value) for name, value in fields.items() if is_plain(value)}


def is_plain(value: Any) -> bool:
    """Whether it is safe to show: a pickle can nest lists so that printing one never ends."""
    items = value[:1000] if isinstance(value, list | tuple) else [value]
    return len(items) < 1000 and all(isinstance(item, int | float | str | None) for item in items)


def _with_merged_keys(node: Any) -> dict[str, Any]:
    """A mapping with the keys that `<<: *anchor` gives it. The nearest value of each counts."""
    merged: dict[str, Any] = {}
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if id(node) not in seen and isinstance(node, dict):
            merged = node | merged
            pending.append(node.get("<<"))
        elif id(node) not in seen and isinstance(node, list):
            pending += reversed(node)
        seen.add(id(node))
    return merged


def _typed(value: str | list[str]) -> Any:
    if isinstance(value, list):
        return [_typed(item) for item in value]
    for parse in (int, float):
        with suppress(ValueError):
            return parse(value)
    return _YAML_WORDS.get(value.lower(), value)


def dict_at(node: Any, key: str) -> dict[str, Any]:
    inner = node.get(key) if isinstance(node, dict) else None
    return inner if isinstance(inner, dict) else {}
