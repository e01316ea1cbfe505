"""Looks over a pickle's opcodes, and rewrites those that Python's unpickler cannot be trusted with.

That unpickler believes lengths and memo indices, so a few bytes can make it allocate gigabytes. It also hashes whatever
it is given as a key, and a deep tuple overflows the C stack. So each opcode that hashes is replaced by some that hand
the container and its new items to `persistent_load`, which looks at them first.
"""

import pickle
import re
from collections.abc import Iterator
from functools import cache

_SMALL_MEMO = 1 << 20
# Compiling the regular expression takes as long as looking at this many opcodes one by one.
_FEW_OPCODES = 10_000
_opcodes_seen = 0

# Opcode -> bytes of fixed argument.
_FIXED = (
    dict.fromkeys(b"(.012NQRabd}el]ost)u\x81\x85\x86\x87\x88\x89\x8f\x90\x91\x92\x93\x94", 0)
    | dict.fromkeys(b"Khq\x80", 1)
    | dict.fromkeys(b"M", 2)
    | dict.fromkeys(b"Jjr", 4)
    | dict.fromkeys(b"G\x95", 8)
)
# Opcode -> bytes that state the argument's length.
_COUNTED = dict.fromkeys(b"UC\x8a\x8c", 1) | dict.fromkeys(b"TXB\x8b", 4) | dict.fromkeys(b"\x8d\x8e\x96", 8)
# Opcode -> lines of text argument.
_LINES = dict.fromkeys(b"FILPSVgp", 1) | dict.fromkeys(b"ci", 2)
_STOP, _FRAME, _EMPTY_SET, _LONG_PUT, _PUT = b".\x95\x8frp"

# These hand over `(container, items)`, or the items and True, False or None for a new dict, set or frozenset.
_HAND_OVER = pickle.TUPLE2 + pickle.BINPERSID
_REPLACEMENTS = {
    pickle.SETITEM[0]: pickle.TUPLE2 + _HAND_OVER,
    pickle.SETITEMS[0]: pickle.TUPLE + _HAND_OVER,
    pickle.ADDITEMS[0]: pickle.TUPLE + _HAND_OVER,
    pickle.DICT[0]: pickle.TUPLE + pickle.NEWTRUE + _HAND_OVER,
    pickle.FROZENSET[0]: pickle.TUPLE + pickle.NONE + _HAND_OVER,
    _EMPTY_SET: pickle.EMPTY_TUPLE + pickle.NEWFALSE + _HAND_OVER,
    _FRAME: b"",
}


class Incomplete(ValueError):
    """The data ends before the pickle does."""


@cache
def _harmless_run() -> re.Pattern[bytes]:
    """Matches opcodes that hash nothing and can allocate little, many times faster than a Python loop."""

    def having(width: int) -> bytes:
        opcodes = (op for op, n in _FIXED.items() if n == width and op not in (_STOP, _LONG_PUT, *_REPLACEMENTS))
        return b"[%s]" % re.escape(bytes(opcodes))

    def counted(gap: bytes) -> bytes:
        return b"(?:%s)" % b"|".join(b"\\x%02x%s.{%d}" % (n, gap, n) for n in range(128))

    branches = [having(1) + b".", b"r..[\\x00-\\x0f]\\x00", *(having(width) + b"." * width for width in (2, 4, 8))]
    branches += [b"\x8c" + counted(b""), b"X" + counted(b"\\x00{3}")]
    return re.compile(b"(?:%s*+(?:%s))*+%s*+" % (having(0), b"|".join(branches), having(0)), re.DOTALL)


def _end_of_argument(data: bytes, opcode: int, start: int) -> int:
    if opcode in _COUNTED:
        stop = start + _COUNTED[opcode]
        return stop + int.from_bytes(data[start:stop], "little")
    if opcode in _FIXED:
        stop = start + _FIXED[opcode]
        index = int.from_bytes(data[start:stop], "little") if opcode == _LONG_PUT else 0
    elif opcode in _LINES:
        stop = start
        for _ in range(_LINES[opcode]):
            stop = data.find(b"\n", stop) + 1 or len(data)
        index = int(data[start:stop][:30]) if opcode == _PUT else 0
    else:
        raise ValueError(f"byte {opcode:#04x} at {start - 1:,} is no pickle opcode that torch writes")
    if index > max(stop, _SMALL_MEMO):
        raise ValueError("a pickle claims more objects than it has bytes")
    return stop


def _stops(data: bytes, position: int) -> Iterator[tuple[int, int, int]]:
    """Each opcode that is to be replaced, and at last STOP, with where it starts and ends."""
    global _opcodes_seen
    while position < len(data):
        opcode, start = data[position], position
        position = start + 1 if _FIXED.get(opcode) == 0 else _end_of_argument(data, opcode, start + 1)
        if opcode in _REPLACEMENTS or opcode == _STOP:
            yield opcode, start, position
            if opcode == _STOP:
                return
        if _opcodes_seen < _FEW_OPCODES:
            _opcodes_seen += 1
        elif position < len(data) and (run := _harmless_run().match(data, position)):
            position = run.end()
    raise Incomplete("it ends in the middle of a pickle")


def end_of(data: bytes, position: int = 0) -> int:
    """Of the pickle that starts at `position`. Raises ValueError if it is none."""
    return max(stop for _, _, stop in _stops(data, position))


def disarmed(data: bytes) -> bytearray:
    """The same pickle with those opcodes replaced, and as one frame, which is the quickest to read."""
    result, done = bytearray(pickle.FRAME + bytes(8)), 0
    for opcode, start, stop in _stops(data, 0):
        result += data[done:start]
        result += _REPLACEMENTS.get(opcode, pickle.STOP)
        done = stop
    result[1:9] = (len(result) - 9).to_bytes(8, "little")
    return result
