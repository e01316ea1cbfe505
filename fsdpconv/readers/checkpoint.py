"""What every reader returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fsdpconv.errors import DamagedError, Error
from fsdpconv.tensors.lazy import LazyTensor

KeyPath = tuple[str | int, ...]


class Position(int):
    """A step of a path that indexes a list, where a plain int is the key of a dict."""


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


@dataclass
class Value:
    """Something other than a tensor, as each rank stored it. It is not opened until it is asked for."""

    loaders: list[Callable[[], Any]]
    hides_tensors: bool = False

    def load(self) -> Any:
        return self.loaders[0]()


@dataclass
class Checkpoint:
    format: str
    tensors: dict[KeyPath, LazyTensor] = field(default_factory=dict)
    values: dict[KeyPath, Value] = field(default_factory=dict)
    files: int = 0
    ranks: int | None = None
    rank_files: dict[int, str] = field(default_factory=dict)
    """For numbered files, the file behind each rank number in `Copies`."""
    problems: list[Error] = field(default_factory=list)
    """Faults that put every tensor in doubt. A fault of one tensor is in that tensor, as an Unreadable."""
    partial_damage: list[Error] = field(default_factory=list)
    """Faults of files, which refuse only the jobs that need the lost bytes."""
    module_order: dict[KeyPath, list[str]] = field(default_factory=dict)
    """The module paths in each state dict's `_metadata`."""
    ordered: bool = True
    """Whether `tensors` is in the order in which the model listed them."""
    shapes_inferred: bool = False
    """Whether global shapes were added up from the shards, so that a lost last rank would not show."""
    doubts: list[str] = field(default_factory=list)
    """What may be missing without a trace. These are warned of unless a known model shows that nothing is."""
    published: bool = False
    """Whether the files are of the kind that save_pretrained writes, so that their names are taken to be final."""


def contained(name: object, where: object) -> str:
    """A file name from metadata, once it is known not to lead out of the checkpoint's folder."""
    parts = name.replace("\\", "/").split("/") if isinstance(name, str) else [""]
    if not isinstance(name, str) or not name.isprintable() or ":" in name or any(part in ("", "..") for part in parts):
        raise DamagedError(f"{where} names the file {str(name)[:200]!r}, which is outside its folder. It was not read.")
    return name


def nested(leaves: dict[KeyPath, Any]) -> Any:
    """The dicts and lists that the paths lead through."""
    if () in leaves:
        return leaves[()]
    root: dict[Any, Any] = {}
    for path, leaf in leaves.items():
        node = root
        for step in path[:-1]:
            node = node.setdefault(step, {})
        node[path[-1]] = leaf
    return _with_lists(root)


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(isinstance(key, Position) for key in node):
        return [_with_lists(node[key]) for key in sorted(node)]
    return {int(key) if isinstance(key, Position) else key: _with_lists(item) for key, item in node.items()}
