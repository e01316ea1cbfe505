"""Sizes, counts and lists as people write them."""

import re
from collections.abc import Collection, Iterable

from fsdpconv.regexes import regex

_DIGITS = regex(r"([0-9][0-9]*)")  # re finds a plain first character twice as fast as a repeat.
_SIZE = regex(r"([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def natural(name: str) -> str:
    """A sort key that puts `rank2` before `rank10`."""
    parts = _DIGITS.split(name)
    parts[1::2] = [number.zfill(20) for number in parts[1::2]]
    return "\0".join([*parts, "", name])


def parse_size(text: str) -> int | None:
    """Bytes in `5GB`, `500 MiB` or `2g`; None if it is no size."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        return None
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    unit: int = (1024 if binary else 1000) ** power
    return round(float(number) * unit)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.0f} B" if unit == "B" else f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(items: Iterable[object], most: int = 4) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def number_ranges(numbers: Iterable[int]) -> str:
    """`1, 4-7`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return some((first if first == last else f"{first}-{last}" for first, last in runs), 12)


def rank_list(ranks: Collection[int]) -> str:
    return f"rank{'' if len(ranks) == 1 else 's'} {number_ranges(ranks)}"
