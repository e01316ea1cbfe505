"""The restricted unpickler. It imports nothing and calls nothing that a pickle names."""

from __future__ import annotations

import gc
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from typing import Any, ClassVar

from fsdpconv import limits
from fsdpconv.containers.hashing import Hasher
from fsdpconv.containers.pickle_guard import disarmed
from fsdpconv.errors import Error, corrupt

_FEW_ITEMS = 16
_SHORT_KEYS = 256


class Record:
    """What a pickle asked to call or build, kept as data. Each name in a pickle gets a subclass of its own."""

    __slots__ = ("args", "contents", "state")
    module: ClassVar[str]
    kind: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    contents: dict[Any, Any] | None
    """The items, if the class was a dict or a list."""

    def __new__(cls, /, *args: Any, **named: Any) -> Record:
        if len(args) + len(named) > limits.ARGUMENTS:
            raise ValueError("a pickle passes more arguments than any class takes")
        record = object.__new__(cls)
        record.args, record.state, record.contents = args, None, None
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def update(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        if self.contents is None:
            self.contents = {}
        self.contents.update(pairs)

    def append(self, value: Any) -> None:
        self.update([(len(self.contents or ()), value)])

    def __call__(self, *args: Any) -> Record:
        Record(*args)  # Only for its limit.
        return self

    @property
    def fields(self) -> dict[str, Any]:
        return fields_of(self.state)


def fields_of(state: Any) -> dict[str, Any]:
    """An object's attributes, from either form that pickle gives its state."""
    if isinstance(state, dict):
        return state
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
        return {**(state[0] if isinstance(state[0], dict) else {}), **state[1]}
    return {}


def kind_of(value: Any) -> str:
    """The unqualified name behind a record or a named global; empty for anything else."""
    named = isinstance(value, Record) or (isinstance(value, type) and issubclass(value, Record))
    return str(value.kind) if named else ""


class StateDict(dict[Any, Any]):
    """An OrderedDict, which in a state dict carries `_metadata`."""

    __slots__ = ("state",)

    def __init__(self) -> None:
        super().__init__()
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _size(numbers: Any) -> tuple[int, ...]:
    if len(numbers) > limits.DIMENSIONS or not {int}.issuperset(map(type, numbers)):
        raise ValueError("torch.Size was given something other than a few integers")
    return tuple(numbers)


class _Function:
    """What a pickle may call. On a plain function, BUILD could set attributes."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, first: Any = (), second: Any = None, /) -> Any:
        return self._function(first, second)

    def __setstate__(self, state: Any) -> None:
        raise ValueError("a pickle changes a function")


# Making a class takes as long as reading a small pickle, and each rank's file names the same ones.
@lru_cache(maxsize=limits.CLASSES)
def record_class(module: str, name: str) -> type[Record]:
    if len(module) + len(name) > limits.NAME_LENGTH:
        raise ValueError("a class has a name past the limit")
    return type("Record", (Record,), {"__slots__": (), "module": module, "kind": name.rpartition(".")[2]})


SIZE = _Function(lambda numbers, _: _size(numbers))


class _Builder:
    """What one pickle's names stand for. It is kept apart from the unpickler, whose memo a cycle would keep alive."""

    def __init__(self, size: int, where: object, storages: list[Any]) -> None:
        self._where, self._storages, self._hasher = where, storages, Hasher(size)
        self._room = size
        self._sets = limits.SETS + size // 64
        self._classes: set[type[Record]] = set()

    def _copied(self, items: Any) -> Any:
        """One large list must not be copied over and over."""
        self._room -= len(items)
        if self._room < 0:
            raise ValueError("a pickle copies more items than it has bytes")
        return items

    def _state_dict(self, pairs: Any, _: Any) -> StateDict:
        pairs, result = pairs.items() if isinstance(pairs, dict) else pairs, StateDict()
        self._hasher.update(result, list(chain.from_iterable((key, value) for key, value in self._copied(pairs))))
        return result

    def _set(self, items: Any, _: Any = None) -> set[Any]:
        self._sets -= 1  # One takes 200 bytes, and can be asked for with one.
        if self._sets < 0:
            raise ValueError("a pickle has far too many sets for its size")
        result: set[Any] = set()
        self._hasher.update(result, list(self._copied(items)))
        return result

    def _frozenset(self, items: Any, _: Any = None) -> frozenset[Any]:
        return frozenset(self._set(items))

    def find_class(self, module: str, name: str) -> Any:
        function: Callable[[Any, Any], Any]
        match module.replace("__builtin__", "builtins") if len(module) < limits.NAME_LENGTH else module, name:
            case "torch", "Size":
                return SIZE
            case "collections", "OrderedDict" | "Counter":
                function = self._state_dict
            case "collections", "defaultdict":
                function = _empty
            case "builtins", "set" | "frozenset":
                function = self._set if name == "set" else self._frozenset
            case "_codecs", "encode":
                function = self._encode
            case "builtins", "getattr":
                function = self._attribute
            case _:
                return self._class(module, name)
        return _Function(function)

    def _encode(self, text: Any, _: Any) -> bytes:
        return str.encode(self._copied(text), "latin1")

    def _attribute(self, owner: Any, name: Any) -> Any:
        return self._class(kind_of(owner), str.__str__(name))

    def _class(self, module: str, name: str) -> Any:
        self._classes.add(kind := record_class(module, name))
        limits.enforce(len(self._classes), limits.CLASSES, "classes in a pickle", self._where)
        return kind

    def persistent_load(self, identifier: Any) -> Any:
        """A storage of torch's, or else the items that pickle_guard.py has sent this way."""
        first, second = identifier[:2]
        if isinstance(first, dict | set | Record):
            self._hasher.update(first, self._copied(second))
            return first
        if second is True:
            return self.persistent_load(({}, first))
        if second is False or second is None:
            return self._set(first) if second is False else self._frozenset(first)
        if first == "module":  # Old files store a module's source code beside its class.
            return second if isinstance(second, type) else None
        self._storages.append(identifier)
        return self._class("fsdpconv", "persistent_id")(*identifier[:6])


def _empty(*_: Any) -> StateDict:
    return StateDict()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, builder: _Builder) -> None:
        self._builder = builder
        super().__init__(io.BytesIO(disarmed(data)), encoding="latin1")

    def find_class(self, module: str, name: str) -> Any:
        return self._builder.find_class(module, name)

    def persistent_load(self, identifier: Any) -> Any:
        """Most calls are for an object's few fields, which need no accounting."""
        try:
            container, items = identifier
            if (
                type(container) is dict
                and len(items) <= _FEW_ITEMS
                and sum(map(str.__len__, keys := items[::2])) < _SHORT_KEYS
            ):
                container.update(zip(keys, items[1::2]))  # noqa: B905 - strict would double the time
                return container
        except (TypeError, ValueError):
            pass
        return self._builder.persistent_load(identifier)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Millions of new objects would otherwise start one futile garbage collection after another."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def load(data: bytes, where: object, storages: list[Any] | None = None) -> Any:
    """The pickle's plain data, with a Record for every other object. Its persistent ids are added to `storages`."""
    try:
        with collector_paused():
            return _Unpickler(data, _Builder(len(data), where, [] if storages is None else storages)).load()
    except (Error, MemoryError):
        raise
    except Exception as error:  # The unpickler raises nearly every class on bad input.
        raise corrupt(where, f"{type(error).__name__}: {str(error)[:200]}") from error
