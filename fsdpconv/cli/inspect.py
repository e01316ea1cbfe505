import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from fsdpconv.api.inspect import Inspection, TensorInfo
from fsdpconv.api.inspect import inspect as describe
from fsdpconv.cli.options import Json, Source, reads_checkpoint
from fsdpconv.cli.output import say, say_json, say_notes, table
from fsdpconv.text import natural, number_ranges, plural, size

_INDEX = re.compile(r"(?<![^.])([0-9]{1,9})(?![^.])")
_MOST_ROWS = 60


@reads_checkpoint
def inspect(
    src: Source,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    save_layout: Annotated[str | None, typer.Option(metavar="FILE", help="Write the layout as JSON.")] = None,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Show what a checkpoint holds and how to convert it. Reads no weights.

    \b
    Examples:
      fsdpconv inspect checkpoint-500
      fsdpconv inspect ckpt --model gpt2 --save-layout layout.json
    """
    report = describe(src, save_layout=save_layout, **reading)
    if as_json:
        say_json(report)
    else:
        _render(report, tensors)
    raise typer.Exit(0 if report.ok else 1)


def _render(report: Inspection, every_tensor: bool) -> None:
    ranks = f", {plural(report.ranks, 'rank')}" if report.ranks else ""
    say(f"{report.source}: {report.format}{ranks}, {plural(report.files, 'file')}")
    say()
    subtrees = [(s.key, f"{s.tensors:,}", size(s.bytes), f"{s.values:,}") for s in report.subtrees]
    table([("key", "tensors", "size", "other values"), *subtrees[:_MOST_ROWS]], right=[1, 2, 3])
    if report.tensors:
        say()
        dtypes = ", ".join(f"{name} {count / max(report.parameters, 1):.0%}" for name, count in report.dtypes.items())
        place = f"under '{report.key}'" if report.key else "at the top level"
        units = f" in {plural(len(report.units), 'FSDP unit')}" if report.units else ""
        say(f"Weights {place}: {plural(report.parameters, 'parameter')}{units}, {size(report.bytes)} ({dtypes})")
        say()
        rows = sorted(_rows(report.tensors, fold=not every_tensor), key=lambda row: natural(row[0]))
        table(rows if every_tensor else rows[:_MOST_ROWS])
        if len(rows) > _MOST_ROWS and not every_tensor:
            say(f"  ... and {len(rows) - _MOST_ROWS:,} more rows: --tensors lists all.")
    say()
    say_notes(report.notes)
    for problem in report.problems:
        say(problem, label="damage")
    for need in report.needs:
        say(need, label="needs")
    if report.ok:
        say("Nothing is missing, going by the metadata.")
    say(f"Not checked: {'; '.join(report.not_checked)}.")
    if report.command:
        say("To convert:")
        say(f"  {report.command}", wrap=False)


def _rows(tensors: list[TensorInfo], *, fold: bool) -> Iterator[tuple[str, str, str, str]]:
    """Tensors that differ only in the numbers in their names share a row."""
    groups = defaultdict(list)
    for tensor in tensors:
        parts = _INDEX.split(tensor.name) if fold else [tensor.name]
        groups[tuple(parts[::2]), tensor.dtype, tensor.shape, tensor.readable].append(parts[1::2])
    for (texts, dtype, shape, readable), members in groups.items():
        spans = [number_ranges({int(n) for n in column}) for column in zip(*members, strict=True)]
        folded = [span if span.isdigit() else f"{{{span}}}" for span in spans]
        name = "".join(text + span for text, span in zip(texts, [*folded, ""], strict=True))
        yield name, dtype, str(list(shape)), "" if readable else "unreadable"
