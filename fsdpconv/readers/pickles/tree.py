"""Walks what torch.save stored: dicts, lists and whole modules, down to tensors and other values."""

import struct
from collections.abc import Iterator
from typing import Any

from fsdpconv import limits
from fsdpconv.containers.torch_file import TorchFile
from fsdpconv.containers.torch_tensors import is_tensor, plain_tensor
from fsdpconv.containers.unpickler import Record, StateDict, fields_of
from fsdpconv.errors import parsing
from fsdpconv.readers.checkpoint import KeyPath, Position

_NUMPY_SCALARS = {"f8": "<d", "f4": "<f", "i8": "<q", "i4": "<i", "b1": "?"}


class _Budget:
    """Shared or circular references must not make a small pickle into an endless tree."""

    def __init__(self, source: TorchFile) -> None:
        self._file, self._most = source.file, min(source.pickle_size + 1000, limits.TENSORS)
        self._spent = 0
        self._characters = limits.NAME_LENGTH * 256 + limits.NESTING * source.pickle_size

    def spend(self, depth: int) -> None:
        self._spent += 1
        limits.enforce(depth, limits.NESTING, "nesting", self._file)
        limits.enforce(self._spent, self._most, "entries for its size", self._file)

    def spend_on_name(self, path: KeyPath) -> None:
        """A long key near the root is part of every name below it."""
        self._characters -= sum(len(step) if isinstance(step, str) else 20 for step in path)
        if self._characters < 0:
            raise ValueError("its names are far longer than it is")


def _children(node: Any) -> Iterator[tuple[Any, Any]] | None:
    if isinstance(node, Record):
        # EasyDict and its kin keep their items as attributes.
        is_namespace = node.kind in ("Namespace", "SimpleNamespace") or "Dict" in node.kind
        node = node.contents or (node.fields if is_namespace else None)
    if isinstance(node, dict):
        return iter(node.items())
    if isinstance(node, list | tuple):
        return ((Position(index), item) for index, item in enumerate(node))
    return None


def _is_module(node: Any) -> bool:
    return isinstance(node, Record) and "_parameters" in node.fields and "_modules" in node.fields


class Tree:
    """The leaves of one file. A part that holds no tensor is one leaf."""

    def __init__(self, source: TorchFile) -> None:
        self.tensors: dict[KeyPath, Record] = {}
        self.values: dict[KeyPath, Any] = {}
        self.module_order: dict[KeyPath, list[str]] = {}
        self._budget = _Budget(source)
        self._holds: dict[int, bool] = {}
        self._walk(source.root, ())

    def holds_tensor(self, node: Any, depth: int = 0) -> bool:
        if not isinstance(node, Record | dict | list | tuple):
            return False
        if id(node) not in self._holds:
            self._holds[id(node)] = is_tensor(node) or _is_module(node)
            if not self._holds[id(node)]:
                self._budget.spend(depth // 4)  # An object is several levels: itself, its state, its attributes.
                parts: Any = (node.args, node.state, node.contents) if isinstance(node, Record) else node
                parts = parts.values() if isinstance(parts, dict) else parts
                self._holds[id(node)] = any(self.holds_tensor(part, depth + 1) for part in parts)
        return self._holds[id(node)]

    def _walk(self, node: Any, path: KeyPath) -> None:
        self._budget.spend(len(path))
        self._budget.spend_on_name(path)
        if is_tensor(node):
            self.tensors[path or ("tensor",)] = node
        elif _is_module(node):
            self._walk_module(node, path, "", len(path))
        elif (self.holds_tensor(node) or not path) and (children := _children(node)) is not None:
            if isinstance(node, StateDict) and isinstance(order := fields_of(node.state).get("_metadata"), dict):
                self.module_order[path] = [name for name in order if isinstance(name, str)]
            for key, child in children:
                self._walk(child, (*path, key if isinstance(key, str | int) else _key_text(key)))
        else:
            self.values[path] = node

    def _walk_module(self, module: Record, path: KeyPath, prefix: str, depth: int) -> None:
        """Yield what `state_dict()` would: other attributes can point into freed storage."""
        fields = module.fields
        self.module_order.setdefault(path, []).append(prefix.rstrip("."))
        hidden = fields.get("_non_persistent_buffers_set", ())
        for name, tensor in (*fields["_parameters"].items(), *fields.get("_buffers", {}).items()):
            self._budget.spend(depth)
            self._budget.spend_on_name((*path, prefix, name))
            if is_tensor(tensor) and name not in hidden:
                self.tensors[(*path, prefix + name)] = tensor
        for name, child in fields["_modules"].items():
            self._budget.spend(depth)
            self._budget.spend_on_name((*path, prefix, name))
            if child is not None:
                self._walk_module(child, path, f"{prefix}{name}.", depth + 1)


def _key_text(key: Any) -> str:
    return f"<{key.kind} {id(key)}>" if isinstance(key, Record) else str(key)


def plain_value(root: Any, source: TorchFile, name: str) -> Any:
    """Built-in containers with lazy tensors inside. Objects of other classes stay Records."""
    budget = _Budget(source)

    def convert(node: Any, depth: int) -> Any:
        budget.spend(depth)
        if is_tensor(node):
            return plain_tensor(node, source, name)
        if isinstance(node, dict):
            return {key: convert(item, depth + 1) for key, item in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(convert(item, depth + 1) for item in node)
        # Schedulers often leave the learning rate as a numpy scalar.
        if isinstance(node, Record) and node.kind == "scalar" and node.module.startswith("numpy"):
            layout = _NUMPY_SCALARS.get(str.__str__(node.args[0].args[0]))
            if layout and len(node.args[1]) == struct.calcsize(layout):
                return struct.unpack(layout, node.args[1])[0]
        return node

    with parsing(source.file):
        return convert(root, 0)
