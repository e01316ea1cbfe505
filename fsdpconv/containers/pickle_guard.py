"""Looks over a pickle's opcodes before Python's unpickler runs them.

That unpickler trusts lengths and memo indices, so a few bytes can make it allocate gigabytes. It also hashes
tuples recursively, so a deep one overflows the C stack and a much-shared one never finishes.
"""

import re
from functools import cache

_SIMULATED_OPCODES = 40_000
_MOST_HASHING = 1 << 27
_SMALL_MEMO = 1 << 20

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

# Opcode -> values popped, and whether it then pushes one. Any other opcode just pushes.
_EFFECTS = {
    **dict.fromkeys(b"0ab", (1, False)),
    **dict.fromkeys(b"\x80\x95", (0, False)),
    **dict.fromkeys(b"R\x81\x93", (2, True)),
    ord("Q"): (1, True),
    0x92: (3, True),
}
_MARK, _STOP, _DUP, _SETITEM, _FRAME, _MEMOIZE = b"(.2s\x95\x94"
_GETS, _PUTS, _SHORT_TUPLES = frozenset(b"hjg"), frozenset(b"qrp"), frozenset(b"\x85\x86\x87")
_TO_MARK, _HASHING = frozenset(b"t1eu\x90\x91dloi"), frozenset(b"u\x90\x91d")
_CHECKED = _GETS | _PUTS | {_FRAME}


class Incomplete(ValueError):
    """The data ends before the pickle does."""


@cache
def _harmless_run() -> re.Pattern[bytes]:
    """Matches opcodes that can allocate little, many times faster than a Python loop."""

    def having(width: int) -> bytes:
        return b"[%s]" % re.escape(bytes(op for op, n in _FIXED.items() if n == width and op not in b".r"))

    def counted(gap: bytes) -> bytes:
        return b"(?:%s)" % b"|".join(b"\\x%02x%s.{%d}" % (n, gap, n) for n in range(128))

    branches = [having(width) + b"." * width for width in (1, 2, 4, 8)]
    branches += [b"\x8c" + counted(b""), b"r..[\\x00-\\x0f]\\x00", b"X" + counted(b"\\x00{3}")]
    return re.compile(b"(?:%s*+(?:%s))*+%s*+" % (having(0), b"|".join(branches), having(0)), re.DOTALL)


def _argument(data: bytes, opcode: int, start: int) -> tuple[int, int]:
    """Where an opcode's argument ends, and its value if that is a memo index."""
    if opcode in _COUNTED:
        stop = start + _COUNTED[opcode]
        return stop + int.from_bytes(data[start:stop], "little"), 0
    if opcode in _FIXED:
        stop = start + _FIXED[opcode]
        value = int.from_bytes(data[start:stop], "little")
    elif opcode in _LINES:
        stop = start
        for _ in range(_LINES[opcode]):
            stop = data.find(b"\n", stop) + 1 or len(data)
        value = int(data[start:stop][:30]) if opcode in _CHECKED else 0
    else:
        raise ValueError(f"byte {opcode:#04x} at {start - 1:,} is no pickle opcode that torch writes")
    if opcode in _PUTS and value > max(stop, _SMALL_MEMO):
        raise ValueError("a pickle claims more objects than it has bytes")
    return (len(data) if opcode == _FRAME and stop + value > len(data) else stop), value


class _Weights:
    """The unpickler's stack and memo, with a weight in the place of each object.

    Only a tuple has weight: its length plus twice its items' weights. That bounds its depth and the cost of hashing it.
    """

    def __init__(self) -> None:
        self._stack: list[int] = []
        self._marks: list[int] = []
        self._memo: dict[int, int] = {}
        self._hashed = 0

    def run(self, opcode: int, index: int) -> None:
        stack = self._stack
        if opcode == _MEMOIZE:
            self._memo[len(self._memo)] = stack[-1]
        elif opcode in _GETS:
            stack.append(self._memo[index])
        elif opcode in _EFFECTS:
            popped, pushes = _EFFECTS[opcode]
            stack[len(stack) - popped :] = (0,) if pushes else ()
        elif opcode in _PUTS:
            self._memo[index] = stack[-1]
        elif opcode == _MARK:
            self._marks.append(len(stack))
        elif opcode in _SHORT_TUPLES or opcode in _TO_MARK or opcode == _SETITEM:
            self._collect(opcode)
        else:
            stack.append(stack[-1] if opcode == _DUP else 0)

    def _collect(self, opcode: int) -> None:
        first = self._marks.pop() if opcode in _TO_MARK else -2 if opcode == _SETITEM else 0x84 - opcode
        items = self._stack[first:]
        weight = len(items) + 2 * sum(items)
        is_tuple = opcode in _SHORT_TUPLES or opcode in b"t\x91"
        self._stack[first:] = (weight,) if is_tuple else (0,) if opcode in b"dloi" else ()
        if opcode in _HASHING or opcode == _SETITEM:
            self._hashed += weight
        if weight + self._hashed > _MOST_HASHING:
            raise ValueError("its tuples are nested past the limit")


def _simulate(data: bytes, position: int) -> int:
    """Run the first opcodes on weights, and return where that stopped."""
    weights, index = _Weights(), 0
    for _ in range(_SIMULATED_OPCODES):
        if position >= len(data) or (opcode := data[position]) == _STOP:
            break
        width = _FIXED.get(opcode, -1)
        if width == 0 or (width > 0 and opcode not in _CHECKED):
            position += 1 + width
        else:
            position, index = _argument(data, opcode, position + 1)
        if position < len(data):
            weights.run(opcode, index)
    return position


def vet(data: bytes, position: int = 0) -> int:
    """The end of the pickle that starts at `position`. Raises ValueError or LookupError if it is unsafe to load."""
    position = _simulate(data, position)
    while position < len(data):
        if data[position] == _STOP:
            return position + 1
        position, _ = _argument(data, data[position], position + 1)
        if run := _harmless_run().match(data, position):
            position = run.end()
    raise Incomplete("it ends in the middle of a pickle")
