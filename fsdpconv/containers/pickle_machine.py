"""An interpreter for the few opcodes that plain objects are pickled with, which a subclass can take short cuts in."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from fsdpconv.containers.hashing import require_small_tuples
from fsdpconv.containers.unpickler import SIZE, Record, record_class

_MOST_CLASSES = 100
_MOST_TUPLE_ITEMS = 256


class Unusual(Exception):
    """The general unpickler must take over."""


class Machine:
    """The opcodes. Each method finds `position` just after its own."""

    def __init__(self, data: bytes, memo: list[Any]) -> None:
        self.data, self.position, self.memo = data, 0, memo
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self._classes: set[type[Record]] = set()

    def run(self) -> Any:
        data, actions = self.data, _ACTIONS
        while (opcode := data[self.position]) != pickle.STOP[0]:
            self.position += 1
            actions[opcode](self)
        if self.marks or len(self.stack) != 1:
            raise Unusual
        return self.stack.pop()

    def take(self, count: int) -> bytes:
        self.position += count
        return self.data[self.position - count : self.position]

    def number(self, count: int, *, signed: bool = False) -> int:
        return int.from_bytes(self.take(count), "little", signed=signed)

    def text(self) -> None:
        self.stack.append(self.take(self.number(1)).decode())

    def recall(self, index: int) -> None:
        """Never what could be changed afterwards, since entries are shared."""
        value = self.memo[index]
        if isinstance(value, list | dict) or (isinstance(value, Record) and value.state is None and not value.args):
            raise Unusual
        self.stack.append(value)

    def pop(self, count: int | None = None) -> list[Any]:
        """Without a count, down to the last mark."""
        first = self.marks.pop() if count is None else len(self.stack) - count
        if first < (self.marks[-1] if self.marks else 0):
            raise Unusual
        items = self.stack[first:]
        del self.stack[first:]
        return items

    def make_tuple(self, count: int | None) -> None:
        made = tuple(self.pop(count))
        if tuple in map(type, made):
            require_small_tuples([made], _MOST_TUPLE_ITEMS)
        self.stack.append(made)

    def name_class(self) -> None:
        module, name = self.pop(2)
        if module in ("builtins", "__builtin__", "collections", "_codecs") or len(self._classes) > _MOST_CLASSES:
            raise Unusual
        self._classes.add(kind := record_class(str.__str__(module), str.__str__(name)))
        self.stack.append(SIZE if (module, name) == ("torch", "Size") else kind)

    def call(self) -> None:
        function, arguments = self.pop(2)
        if type(arguments) is not tuple or not (function is SIZE or isinstance(function, type)):
            raise Unusual
        self.stack.append(function(*arguments))

    def mark(self) -> None:
        self.marks.append(len(self.stack))

    def build(self) -> None:
        record, state = self.pop(2)
        if record.state is not None or record.args:
            raise Unusual
        record.state = state
        self.stack.append(record)

    def set_items(self, count: int | None) -> None:
        items = self.pop(count)
        if not {str}.issuperset(map(type, items[::2])):
            raise Unusual
        dict.update(self.stack[-1], zip(items[::2], items[1::2], strict=True))

    def append(self, count: int | None) -> None:
        items = self.pop(count)
        list.extend(self.stack[-1], items)


_ACTIONS: dict[int, Callable[[Machine], None]] = {
    opcode[0]: action
    for opcode, action in dict[bytes, Callable[[Machine], None]](
        {
            pickle.MEMOIZE: lambda m: m.memo.append(m.stack[-1]),
            pickle.BINGET: lambda m: m.recall(m.number(1)),
            pickle.LONG_BINGET: lambda m: m.recall(m.number(4)),
            pickle.BININT1: lambda m: m.stack.append(m.number(1)),
            pickle.BININT2: lambda m: m.stack.append(m.number(2)),
            pickle.BININT: lambda m: m.stack.append(m.number(4, signed=True)),
            pickle.LONG1: lambda m: m.stack.append(m.number(m.number(1), signed=True)),
            pickle.SHORT_BINUNICODE: lambda m: m.text(),
            pickle.NONE: lambda m: m.stack.append(None),
            pickle.NEWTRUE: lambda m: m.stack.append(True),
            pickle.NEWFALSE: lambda m: m.stack.append(False),
            pickle.EMPTY_TUPLE: lambda m: m.stack.append(()),
            pickle.EMPTY_LIST: lambda m: m.stack.append([]),
            pickle.EMPTY_DICT: lambda m: m.stack.append({}),
            pickle.MARK: lambda m: m.mark(),
            pickle.TUPLE: lambda m: m.make_tuple(None),
            pickle.TUPLE1: lambda m: m.make_tuple(1),
            pickle.TUPLE2: lambda m: m.make_tuple(2),
            pickle.TUPLE3: lambda m: m.make_tuple(3),
            pickle.STACK_GLOBAL: lambda m: m.name_class(),
            pickle.NEWOBJ: lambda m: m.call(),
            pickle.REDUCE: lambda m: m.call(),
            pickle.BUILD: lambda m: m.build(),
            pickle.SETITEM: lambda m: m.set_items(2),
            pickle.SETITEMS: lambda m: m.set_items(None),
            pickle.APPEND: lambda m: m.append(1),
            pickle.APPENDS: lambda m: m.append(None),
        }
    ).items()
}


def value_of(code: bytes, memo: list[Any]) -> Any:
    """What a few opcodes leave on the stack. The memo stays as it was."""
    length = len(memo)
    value = Machine(code + pickle.STOP, memo).run()
    del memo[length:]
    return value
