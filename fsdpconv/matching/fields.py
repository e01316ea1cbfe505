"""A config's fields as transformers would see them: under any of their aliases, and with their defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fsdpconv.matching.formulas import Unknown, evaluate

Sections = Mapping[str, Mapping[str, Any]]
"""By dotted path, "" for the top: `defaults`, `derived` (formulas for fields that are absent or null), `aliases`, and
`unsettled` (fields whose default cannot be given)."""


class Fields:
    def __init__(self, stated: dict[str, Any], sections: Sections) -> None:
        self._stated, self._sections = stated, sections
        self._values: dict[tuple[str, ...], Any] = {}

    def section(self, path: tuple[str, ...]) -> dict[str, Any]:
        fields = self._stated
        for key in path:
            fields = fields[key] if isinstance(fields.get(key), dict) else {}
        return fields

    def value(self, path: tuple[str, ...]) -> Any:
        if path not in self._values:
            self._values[path] = None  # Ends a circle of defaults.
            try:
                self._values[path] = self._find(path[:-1], path[-1])
            except Unknown:
                del self._values[path]
                raise
        return self._values[path]

    def _find(self, path: tuple[str, ...], name: str) -> Any:
        stated, known = self.section(path), self._sections.get(".".join(path), {})
        if name == "num_labels" and isinstance(stated.get("id2label"), dict):
            return len(stated["id2label"])
        aliases = known.get("aliases", {})
        name = aliases.get(name, name)
        spellings = [*(alias for alias, meant in aliases.items() if meant == name), name]
        given = [stated[spelling] for spelling in spellings if spelling in stated]
        if any(value != given[0] for value in given):  # Which of them wins differs from class to class.
            raise Unknown
        if given and given[0] is not None:
            return given[0]
        if name in known.get("derived", {}):
            return evaluate(known["derived"][name], lambda inner: self.value((*path, *inner)))
        if name in known.get("unsettled", ()):
            raise Unknown
        return None if given else known.get("defaults", {}).get(name)
