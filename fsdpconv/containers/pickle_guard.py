"""Looks over a pickle's opcodes before Python's unpickler runs them.

That unpickler trusts lengths and memo indices, so a few bytes can make it allocate gigabytes. It also hashes
tuples recursively, so a deep one overflows the C stack and a much-shared one never finishes.
"""

import re
from functools import cache

from fsdpconv import limits

_SIMULATED_OPCODES = 200_000
_HEAVIEST_TUPLE = 1 << 22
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

# Opcode -> values popped, for those that push nothing and those that push a non-tuple.
_CONSUMERS = {ord("0"): 1, ord("a"): 1, ord("b"): 1, ord("s"): 2, 0x80: 0, 0x95: 0}
_PRODUCERS = {ord("Q"): 1, 0x81: 2, 0x92: 3, 0x93: 2}
_MARK, _STOP, _DUP, _REDUCE, _TUPLE, _MEMOIZE, _FROZENSET = b"(.2Rt\x94\x91"
_ATOM = (0, 1)


class Incomplete(ValueError):
    """The data ends before the pickle does."""


class _Stack:
    """The unpickler's stack and memo, holding only each value's depth and weight as a tuple."""

    def __init__(self) -> None:
        self.values: list[tuple[int, int]] = []
        self.marks: list[int] = []
        self.memo: dict[int, tuple[int, int]] = {}

    def take(self, start: int) -> list[tuple[int, int]]:
        taken = self.values[start:]
        del self.values[start:]
        return taken

    def run(self, opcode: int, index: int) -> None:
        values = self.values
        if opcode == _MEMOIZE:
            self.memo[len(self.memo)] = values[-1]
        elif opcode in b"qrp":
            self.memo[index] = values[-1]
        elif opcode in b"hjg":
            values.append(self.memo[index])
        elif opcode == _MARK:
            self.marks.append(len(values))
        elif opcode in b"t\x85\x86\x87\x91":
            parts = self.take(self.marks.pop() if opcode in (_TUPLE, _FROZENSET) else 0x84 - opcode)
            depth, weight = 1 + max(parts, default=_ATOM)[0], 1 + sum([part[1] for part in parts])
            if depth > limits.NESTING or weight > _HEAVIEST_TUPLE:
                raise ValueError("its tuples are nested past the limit")
            values.append((depth, weight))
        elif opcode == _REDUCE:
            # torch.Size hands back its argument.
            depth, weight = self.take(-2)[1]
            values.append((depth - 1, weight) if depth <= 2 else _ATOM)
        elif opcode in b"1eu\x90dloi":
            self.take(self.marks.pop())
            values.extend([_ATOM] if opcode in b"dloi" else [])
        elif opcode in _CONSUMERS:
            self.take(len(values) - _CONSUMERS[opcode])
        elif opcode == _DUP:
            values.append(values[-1])
        else:
            self.take(len(values) - _PRODUCERS.get(opcode, 0))
            values.append(_ATOM)


@cache
def _harmless_run() -> re.Pattern[bytes]:
    """Matches opcodes that can allocate little, many times faster than a Python loop."""

    def having(width: int) -> bytes:
        return b"[%s]" % re.escape(bytes(op for op, n in _FIXED.items() if n == width and op not in b".r"))

    def counted(gap: bytes) -> bytes:
        return b"(?:%s)" % b"|".join(b"\\x%02x%s.{%d}" % (n, gap, n) for n in range(128))

    branches = [having(0) + b"++", *(having(width) + b"." * width for width in (1, 2, 4, 8))]
    branches += [b"\x8c" + counted(b""), b"r..[\\x00-\\x0f]\\x00", b"X" + counted(b"\\x00{3}")]
    return re.compile(b"(?:%s)*+" % b"|".join(branches), re.DOTALL)


def vet(data: bytes, position: int = 0) -> int:
    """The end of the pickle that starts at `position`. Raises ValueError or LookupError if it is unsafe to load."""
    stack, budget = _Stack(), _SIMULATED_OPCODES
    while True:
        if budget <= 0 and (run := _harmless_run().match(data, position)):
            position = run.end()
        if position >= len(data):
            raise Incomplete("it ends in the middle of a pickle")
        opcode, start = data[position], position + 1
        if opcode == _STOP:
            return start
        index = 0
        if opcode in _FIXED:
            position = start + _FIXED[opcode]
            index = int.from_bytes(data[start:position], "little") if position > start else 0
        elif opcode in _COUNTED:
            position = start + _COUNTED[opcode]
            position += int.from_bytes(data[start:position], "little")
        elif opcode in _LINES:
            for _ in range(_LINES[opcode]):
                position = data.find(b"\n", position + 1) + 1 or len(data)
            index = int(data[start:position][:30]) if opcode in b"gp" else 0
        else:
            raise ValueError(f"byte {opcode:#04x} at {position:,} is no pickle opcode that torch writes")
        if opcode in b"rp" and index > max(position, _SMALL_MEMO):
            raise ValueError("a pickle claims more objects than it has bytes")
        if opcode == 0x95 and position + index > len(data):
            raise Incomplete("it ends in the middle of a pickle")
        if budget > 0 and position < len(data):
            budget -= 1
            stack.run(opcode, index)
