"""Text for people and JSON for machines. Names from a checkpoint stay inert in both."""

import dataclasses
import json
import logging
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from fsdpconv.regexes import regex

JSON_VERSION = 1
_COLOURS = dict.fromkeys(("error", "damage", "mismatch"), "1;31") | {"warning": "1;33"}
# Our own messages break lines only before an indented list.
_UNSAFE = regex(r"\n(?!  )|[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_styled(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def say(text: str = "", *, label: str = "", stream: TextIO | None = None, wrap: bool = True) -> None:
    """Print a paragraph, wrapped on a terminal only, so that logs stay searchable."""
    stream = stream or sys.stdout
    lines = inert(f"{label}: {text}" if label else text).split("\n")
    if wrap and stream.isatty():
        wrapper = textwrap.TextWrapper(
            shutil.get_terminal_size().columns, break_long_words=False, break_on_hyphens=False
        )
        wrapper.subsequent_indent = " " * (2 + len(text) - len(text.lstrip(" ")))
        lines = [wrapper.fill(line) for line in lines]
    if label in _COLOURS and is_styled(stream):
        lines[0] = f"\x1b[{_COLOURS[label]}m{label}\x1b[0m{lines[0][len(label) :]}"
    print("\n".join(lines), file=stream)


def table(rows: Iterable[Sequence[object]], *, right: Sequence[int] = ()) -> None:
    """Aligned columns. Nothing is cut short, since names get copied into options."""
    cells = [[inert(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row))
        print(f"  {'  '.join(padded)}".rstrip())


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(note, label="note")


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_finite = not isinstance(value, float) or math.isfinite(value)
    return value if is_finite else sys.float_info.max  # JSON has neither infinity nor NaN.


def say_json(result: object) -> None:
    print(json.dumps({"version": JSON_VERSION} | _plain(result), indent=2))


class WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), label="warning", stream=sys.stderr)
