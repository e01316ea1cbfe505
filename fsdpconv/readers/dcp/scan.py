"""A quicker and leaner way through a large `.metadata` than the general unpickler, which it gives way to when in doubt.

It interprets the few opcodes that torch's metadata has, and makes the same records. It saves time in two ways.
Tensors that are cut alike have entries of the same bytes, and so share one record. And regular expressions match the
usual paths and the items of `storage_data`, which go straight into columns, thousands at a time.
"""

from __future__ import annotations

import io
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby, repeat
from typing import Any, Literal, NamedTuple

from fsdpconv.containers.pickle_machine import Machine, Unusual, value_of
from fsdpconv.containers.torch_tensors import naturals
from fsdpconv.containers.unpickler import Record, kind_of
from fsdpconv.readers.dcp.items import Items
from fsdpconv.regexes import regex
from fsdpconv.storage.base import File

_BATCH_BYTES = 1 << 16
_LITTLE: Literal["little"] = "little"
_KEY_BYTES = 44
_MOST_ENTRIES_A_KEY = 16
_NOT_KEPT: list[Any] = []
"""In the memo, where the general unpickler would have an object. Like every list, it cannot be recalled."""

# The parts of one item, which is a MetadataIndex and its _StorageInfo.
_RECALL = rb"(?:h.|j....)"
_NUMBER = (
    rb"(?:[KMJ]|\x8a[\x05\x06])((?<=K).|(?<=M)..|(?<=J)...[\0-\x7f]|(?<=\x05)....[\0-\x7f]|(?<=\x06).....[\0-\x7f])"
)
_NAME = rb"\x8c.[^\x94]*+\x94"
_CORNER = rb"%s\(?(?:K.|M..|J....)++[\x85-\x87t]\x94\x85\x94R\x94" % _RECALL
_OBJECT = rb"\)\x81\x94\}\x94\("
_ITEM = rb"(?:u\()?+%s" + _OBJECT + rb"%s(%s)%s(?:K.|M..|J....|N)%s(%s)ub%s" + _OBJECT + rb"%s(%s)%s%s%s%sub"
_PATH = regex(rb"(%s|%s)(%s)(%s)\x86\x94" % (_RECALL, _NAME, _RECALL, _NAME), re.DOTALL)
_LABELS = ("MetadataIndex", "fqn", "index", "offset", "_StorageInfo", "relative_path", "offset", "length")


class _Entry(NamedTuple):
    """Some opcodes, and what they have left on the stack and in the memo."""

    code: bytes
    record: Record
    memo: list[Any]


def scan(file: File) -> dict[str, Any] | None:
    """The fields of the metadata, with Items for `storage_data`. None if the file is in any way unusual."""
    try:
        return _Scanner(_unframed(file)).fields()
    except (Unusual, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None


def _unframed(file: File) -> bytes:
    """Frames cut through records. Their heads are taken out in place, as copies would cost more than the reading."""
    if file.read(0, 3) not in (b"\x80\x04\x95", b"\x80\x05\x95"):
        raise Unusual
    result = io.BytesIO(bytes(file.size))
    with result.getbuffer() as data:
        file.read_into(0, data)
        position, kept = 2, 0
        while position < len(data):
            start, stop = position, len(data)
            if data[position] == pickle.FRAME[0]:
                start = position + 9
                stop = start + int.from_bytes(data[position + 1 : start], "little")
            if stop > len(data):
                raise Unusual
            data[kept : kept + stop - start] = data[start:stop]
            position, kept = stop, kept + stop - start
    result.truncate(kept)
    return result.getvalue()


@cache
def _item_pattern(labels: tuple[bytes, ...], name: bytes, corner: bytes) -> re.Pattern[bytes]:
    """`labels` are the opcodes that recall the classes and the fields. At a mismatch, it matches all that is left."""
    index, fqn, number, offset, info, path, start, length = (re.escape(label) for label in labels)
    item = _ITEM % (index, fqn, name, number, offset, corner, info, path, _RECALL, start, _NUMBER, length, _NUMBER)
    return re.compile(item + rb"|(.+)", re.DOTALL)


@cache
def _any_item() -> re.Pattern[bytes]:
    label, name, corner = b"(%s)" % _RECALL, b"%s|%s" % (_NAME, _RECALL), b"%s|%s" % (_CORNER, _RECALL)
    item = _ITEM % (label, label, name, label, label, corner, label, label, _RECALL, label, _NUMBER, label, _NUMBER)
    return re.compile(item, re.DOTALL)


def _numbers(codes: Sequence[bytes]) -> list[int]:
    return list(map(int.from_bytes, codes, repeat(_LITTLE)))


def _text(memo: list[Any], code: bytes) -> str:
    """Of what `_NAME` or `_RECALL` has matched."""
    if code[0] != pickle.SHORT_BINUNICODE[0]:
        return str.__str__(memo[int.from_bytes(code[1:], "little")])
    if code[1] != len(code) - 3:
        raise Unusual
    return code[2:-1].decode()


class _Decoded(dict[bytes, Any]):
    def __init__(self, decode: Callable[[bytes], Any]) -> None:
        self._decode = decode

    def __missing__(self, code: bytes) -> Any:
        value = self[code] = self._decode(code)
        return value


class _Scanner(Machine):
    """Takes the short cuts, wherever it stands between two items of one of the two large dicts."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data, [])
        self._items = Items()
        self._storage_data: Any = None
        self._entries: dict[bytes, list[_Entry]] = defaultdict(list)
        self._new_entry: tuple[int, int] | None = None
        """Where the entry that is being interpreted began, in the data and in the memo."""
        memo = self.memo  # The functions must not refer to this object, or it would outlive its use.
        self._texts = _Decoded(partial(_text, memo))
        self._corners = _Decoded(lambda code: naturals(value_of(code, memo)))

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = self.run().state
        if fields["storage_data"] is not self._storage_data or self._storage_data:
            raise Unusual
        return fields | {"storage_data": self._items}

    def mark(self) -> None:
        super().mark()
        self._new_entry = None if len(self.marks) == 2 else self._new_entry
        self._take_short_cut()

    def build(self) -> None:
        super().build()
        self._take_short_cut()

    def set_items(self, count: int | None) -> None:
        is_outer = len(self.marks) == (2 if count is None else 1)
        first = self.marks[-1] if count is None else len(self.stack) - count
        if is_outer and self.stack[first - 2] == "storage_data":
            self._keep_items(first)
        super().set_items(count and len(self.stack) - first)

    def make_tuple(self, count: int | None) -> None:
        """After a path that was not matched, the next ones may be."""
        super().make_tuple(count)
        is_path = len(self.marks) == 2 and self.stack[self.marks[1] - 2] == "planner_data"
        if is_path and self.data[self.position] == pickle.MEMOIZE[0]:
            self.memo.append(self.stack[-1])
            self.position += 1
            self._take_short_cut()

    def _take_short_cut(self) -> None:
        if len(self.marks) == 2 and (len(self.stack) - self.marks[1]) % 2 == 0:
            field = self.stack[self.marks[1] - 2]
            if field == "state_dict_metadata":
                self._repeat_entries()
            elif field == "storage_data":
                self._keep_items(self.marks[1])
                while self._match_items():
                    pass
            elif field == "planner_data":
                self._match_paths()

    def _match_paths(self) -> None:
        """Those that lead through one dict, such as `model`, to a tensor."""
        memo = self.memo
        while match := _PATH.match(self.data, self.position):
            name, outer, inner = _text(memo, match[1]), self._texts[match[2]], _text(memo, match[3])
            self.stack += name, (path := (outer, inner))
            memo += (name, inner, path) if match[1][0] == pickle.SHORT_BINUNICODE[0] else (inner, path)
            self.position = match.end()

    def _repeat_entries(self) -> None:
        data = self.data
        if self._new_entry:
            start, first = self._new_entry
            known = self._entries[data[start : start + _KEY_BYTES]]
            known[_MOST_ENTRIES_A_KEY:] = []
            known.insert(0, _Entry(data[start : self.position], self.stack[-1], self.memo[first:]))
            self._new_entry = None
        while data[self.position] == pickle.SHORT_BINUNICODE[0]:
            start = self.position + 3 + data[self.position + 1]
            if data[start - 1] != pickle.MEMOIZE[0]:
                return
            name, self.position = data[self.position + 2 : start - 1].decode(), start
            self.stack.append(name)
            self.memo.append(name)
            for entry in self._entries.get(data[start : start + _KEY_BYTES], ()):
                if data.startswith(entry.code, start):
                    break
            else:
                self._new_entry = start, len(self.memo)
                return
            self.stack.append(entry.record)
            self.memo += entry.memo
            self.position += len(entry.code)

    def _keep_items(self, first: int) -> None:
        """Those that were interpreted, and are on the stack."""
        if self._storage_data is None:
            self._storage_data = self.stack[first - 1]
        if self._storage_data is not self.stack[first - 1]:
            raise Unusual
        for index, info in zip(self.stack[first::2], self.stack[first + 1 :: 2], strict=True):
            self._items.add(index, info)
        del self.stack[first:]

    def _match_items(self) -> bool:
        """A run of items that are spelled like the next one. False if that is not spelled in a known way."""
        sample = _any_item().match(self.data, self.position)
        if sample is None:
            return False
        labels = sample.group(1, 2, 4, 5, 7, 8, 10, 12)
        recalled = [value_of(label, self.memo) for label in labels]
        if tuple(kind_of(each) if isinstance(each, type) else each for each in recalled) != _LABELS:
            return False
        has_name, has_corner = sample[3].startswith(pickle.SHORT_BINUNICODE), len(sample[6]) > len(b"j....")
        pattern = _item_pattern(labels, _NAME if has_name else _RECALL, _CORNER if has_corner else _RECALL)
        stop = min(self.position + _BATCH_BYTES, len(self.data))
        matches = pattern.findall(self.data, self.position, stop)
        self.position = stop - len(matches.pop()[-1]) if matches[-1][-1] else stop
        self._take_items(*zip(*matches, strict=True), has_name=has_name, has_corner=has_corner)
        return True

    def _take_items(self, *columns: Sequence[bytes], has_name: bool, has_corner: bool) -> None:
        # Each item adds to the memo: its index and that one's fields, any new name and corner, and two objects more.
        first, width = len(self.memo), 4 + has_name + 3 * has_corner
        self.memo += [_NOT_KEPT] * (width * len(columns[0]))
        names = list(map(self._texts.__getitem__, columns[0])) if has_name else []
        corners = list(map(self._corners.__getitem__, columns[1])) if has_corner else []
        if has_name:
            self.memo[first + 2 :: width] = names
        if has_corner:
            self.memo[first + 4 + has_name :: width] = corners
        self._items.extend(
            names or map(self._texts.__getitem__, columns[0]),
            corners or map(self._corners.__getitem__, columns[1]),
            [(self._texts[code], len(list(run))) for code, run in groupby(columns[2])],
            _numbers(columns[3]),
            _numbers(columns[4]),
        )
