from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fsdpconv.api.inspect import inspect
from fsdpconv.api.inspection import Inspection, TensorInfo
from fsdpconv.cli.options import JSON, READING, SOURCE, Command, Parameter
from fsdpconv.cli.output import say, say_json, say_notes, table
from fsdpconv.regexes import regex
from fsdpconv.text import natural, number_ranges, plural, size

_INDEX = regex(r"(?<![^.])([0-9]{1,9})(?![^.])")
_MOST_ROWS = 60


def run(*, tensors: bool = False, json: bool = False, **arguments: Any) -> int:
    """Show what a checkpoint holds, and how to convert it. Reads no weights.

    \b
    Examples:
      fsdpconv inspect checkpoint-500
      fsdpconv inspect ckpt --model gpt2 --save-layout layout.json
    """
    report = inspect(**arguments)
    if json:
        say_json(report)
    elif report.steps:
        _render_steps(report)
    else:
        _render(report, tensors)
    return 0 if report.ok else 1


def _render_steps(report: Inspection) -> None:
    trainer = f", from {report.trainer}" if report.trainer else ""
    say(f"{report.source}: {plural(len(report.steps), 'step')}{trainer}")
    say()
    rows = [
        (
            s.step,
            s.state,
            s.format,
            s.ranks or "",
            *((f"{s.parameters:,}", size(s.bytes)) if s.format else ("", "")),
            s.source,
        )
        for s in report.steps
    ]
    table([("step", "state", "format", "ranks", "parameters", "size", "path"), *rows], right=[0, 3, 4, 5])
    say()
    say_notes(report.notes)
    for step in report.steps:
        if step.problem:
            say(f"Step {step.step}: {step.problem}", label="damage" if step.state == "damaged" else "note")
    if report.command:
        say("To convert:")
        say(f"  {report.command}", wrap=False)


def _render(report: Inspection, every_tensor: bool) -> None:
    ranks = f", {plural(report.ranks, 'rank')}" if report.ranks else ""
    trainer = f", from {report.trainer}" if report.trainer else ""
    say(f"{report.source}: {report.format}{ranks}, {plural(report.files, 'file')}{trainer}")
    say()
    subtrees = [(s.key, f"{s.tensors:,}", size(s.bytes), f"{s.values:,}") for s in report.subtrees]
    table([("key", "tensors", "size", "other values"), *subtrees[:_MOST_ROWS]], right=[1, 2, 3])
    if report.tensors:
        say()
        total = sum(report.dtypes.values()) or 1
        dtypes = ", ".join(f"{name} {count / total:.0%}" for name, count in report.dtypes.items())
        place = f"under '{report.key}'" if report.key else "at the top level"
        units = f" in {plural(len(report.units), 'FSDP unit')}" if report.units else ""
        say(f"Weights {place}: {plural(report.parameters, 'parameter')}{units}, {size(report.bytes)} ({dtypes})")
        if report.quantization:
            say(f"Quantized in {report.quantization}.")
        say()
        rows = sorted(_rows(report.tensors, fold=not every_tensor), key=lambda row: natural(row[0]))
        table(rows if every_tensor else rows[:_MOST_ROWS])
        if len(rows) > _MOST_ROWS and not every_tensor:
            say(f"  ... and {len(rows) - _MOST_ROWS:,} more rows: --tensors lists all.")
    say()
    say_notes(report.notes)
    if report.optimizer:
        can = "can" if report.optimizer.movable else "cannot"
        say(f"to-dcp {can} move its state. {report.optimizer.detail}", label="optimizer")
    for problem in report.problems:
        say(problem, label="damage" if report.damaged else "error")
    for need in report.needs:
        say(need, label="needs")
    if report.ok:
        say("Nothing is missing, going by the metadata.")
    if report.verdict:
        say(report.verdict)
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


COMMAND = Command(
    run,
    (
        SOURCE,
        Parameter("tensors", bool, "List every tensor."),
        Parameter("save_layout", str, "Write the layout as JSON.", "FILE"),
        *READING,
        JSON,
    ),
)
