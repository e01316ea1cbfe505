"""The restricted unpickler. It imports nothing and calls nothing that a pickle names."""

from __future__ import annotations

import gc
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from fsdpconv import limits
from fsdpconv.containers.pickle_guard import vet
from fsdpconv.errors import Error, corrupt, parsing


class Record:
    """What a pickle asked to call or build, kept as data. Each name in a pickle gets a subclass of its own."""

    __slots__ = ("args", "contents", "state")
    module: ClassVar[str]
    kind: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    contents: dict[Any, Any] | None
    """The items, if the class was a dict or a list."""

    def __new__(cls, /, *args: Any, **_: Any) -> Record:
        record = object.__new__(cls)
        record.args, record.state, record.contents = args, None, None
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.contents is None:
            self.contents = {}
        self.contents[key] = value

    def append(self, value: Any) -> None:
        self[len(self.contents or ())] = value

    add = append

    def __call__(self, *args: Any) -> Record:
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

    def __init__(self, pairs: Iterable[Any] = ()) -> None:
        super().__init__(pairs)
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _size(numbers: Any) -> tuple[int, ...]:
    if len(numbers) > limits.DIMENSIONS or not {int}.issuperset(map(type, numbers)):
        raise ValueError("torch.Size was given something other than a few integers")
    return tuple(numbers)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, where: object, storages: list[Any]) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self._where, self._storages = where, storages
        self._room = len(data)
        self._classes: dict[tuple[str, str], type[Record]] = {}

    def _copying(self, build: Callable[[Any], Any]) -> Callable[..., Any]:
        """A constructor that cannot be made to copy one large list over and over."""

        def construct(items: Any = (), *_: Any) -> Any:
            self._room -= len(items)
            if self._room < 0:
                raise ValueError("a pickle copies more items than it has bytes")
            return build(items)

        return construct

    def find_class(self, module: str, name: str) -> Any:
        # Functions are made anew for each pickle, since BUILD can set attributes on them.
        match module.replace("__builtin__", "builtins"), name:
            case "torch", "Size":
                return lambda numbers: _size(numbers)
            case "collections", "OrderedDict" | "Counter":
                return self._copying(StateDict)
            case "collections", "defaultdict":
                return lambda *_: StateDict()
            case "builtins", "set" | "frozenset":
                return self._copying(set)
            case "_codecs", "encode":
                return self._copying(lambda text: str.encode(text, "latin1"))
            case "builtins", "getattr":
                return lambda owner, attribute: self._named(kind_of(owner), str.__str__(attribute))
        return self._named(module, name)

    def _named(self, module: str, name: str) -> type[Record]:
        if (module, name) not in self._classes:
            limits.enforce(len(self._classes), limits.CLASSES, "classes in a pickle", self._where)
            members = {"__slots__": (), "module": module, "kind": name.rpartition(".")[2]}
            self._classes[module, name] = type("Record", (Record,), members)
        return self._classes[module, name]

    def persistent_load(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # Old files store a module's source code beside its class.
            return identifier[1] if isinstance(identifier[1], type) else None
        self._storages.append(identifier)
        return self._named("fsdpconv", "persistent_id")(*identifier[:6])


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
    with parsing(where):
        vet(data)
    try:
        with collector_paused():
            return _Unpickler(data, where, [] if storages is None else storages).load()
    except Error:
        raise
    except Exception as error:  # The unpickler raises nearly every class on bad input.
        raise corrupt(where, f"{type(error).__name__}: {str(error)[:200]}") from error
