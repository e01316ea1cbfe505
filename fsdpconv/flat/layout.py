"""A layout: the names, shapes and order of a model's tensors, and its JSON form."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from fsdpconv import jsonfile
from fsdpconv.containers.torch_tensors import naturals
from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.matching.architecture import Architecture
from fsdpconv.readers.wrappers import strip_wrappers
from fsdpconv.tensors.lazy import Shape

FORMAT_VERSION = 1


class Entry(NamedTuple):
    name: str
    shape: Shape
    buffer: bool = False
    tied_to: str | None = None
    """An earlier name of the same parameter."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


@dataclass
class FlatLayout:
    entries: list[Entry]
    origin: str
    architecture: Architecture | None = None
    """For a layout that transformers built."""

    @classmethod
    def of_module(cls, module: Any, origin: str) -> FlatLayout:
        """From a torch module, whose state dict lists parameters in the order in which FSDP flattens them."""
        parameters = {id(parameter) for parameter in module.parameters()}
        first_names: dict[int, str] = {}
        entries = []
        for key, tensor in module.state_dict(keep_vars=True).items():
            if hasattr(tensor, "shape"):
                name, is_buffer = strip_wrappers(key), id(tensor) not in parameters
                first = first_names.setdefault(id(tensor), name)
                entries.append(Entry(name, tuple(tensor.shape), is_buffer, None if first == name else first))
        return cls(entries, origin)

    @classmethod
    def from_json(cls, document: dict[str, Any], origin: str) -> FlatLayout:
        if type(document.get("version")) is int and document["version"] > FORMAT_VERSION:
            raise UnsupportedError(
                f"{origin} is a layout of version {document['version']!r}. Upgrade fsdpconv to read it."
            )
        if document.get("version") != FORMAT_VERSION or not isinstance(document.get("tensors"), list):
            raise DamagedError(
                f'{origin} is no layout, which has "version": 1 and a list "tensors". '
                "`inspect --save-layout` writes one for --layout."
            )
        entries: dict[str, Entry] = {}
        for number, row in enumerate(document["tensors"], 1):
            try:
                entry = _entry(row)
                if entry.name in entries:
                    raise ValueError(f"{entry.name} is listed twice")
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                reason = f"{error} is missing" if isinstance(error, KeyError) else error
                raise DamagedError(f"Entry {number} of the layout {origin} is wrong: {reason}.") from error
            entries[entry.name] = entry
        for entry in entries.values():
            target = entries.get(entry.tied_to or entry.name)
            if target is None or target.shape != entry.shape or (entry.tied_to and target.tied_to):
                raise DamagedError(f"In the layout {origin}, {entry.name} is not tied to an untied entry of its shape.")
        return cls(list(entries.values()), origin)

    def to_json(self) -> bytes:
        """One tensor a line, so that the order is easy to edit."""
        rows = []
        for name, shape, is_buffer, tied_to in self.entries:
            extras: dict[str, Any] = ({"buffer": True} if is_buffer else {}) | ({"tied_to": tied_to} if tied_to else {})
            rows.append(f"    {jsonfile.inline({'name': name, 'shape': shape} | extras)}")
        body = ",\n".join(rows)
        return f'{{\n  "version": {FORMAT_VERSION},\n  "tensors": [\n{body}\n  ]\n}}\n'.encode()


def _entry(row: dict[str, Any]) -> Entry:
    if unknown := row.keys() - {"name", "shape", "buffer", "tied_to"}:
        raise ValueError(f"{sorted(unknown)[0]!r} is no field of a layout")
    name, is_buffer, tied_to = row["name"], row.get("buffer") or False, row.get("tied_to")
    if not (isinstance(name, str) and isinstance(is_buffer, bool) and isinstance(tied_to, str | None)):
        raise ValueError("name and tied_to must be text, and buffer true or false")
    if not isinstance(row["shape"], list):
        raise ValueError("shape must be a list of whole numbers")
    return Entry(name, naturals(row["shape"]), is_buffer, tied_to)
