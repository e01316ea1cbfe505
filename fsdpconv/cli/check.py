from typing import Any

import typer

from fsdpconv.api.check import CheckReport
from fsdpconv.api.check import check as examine
from fsdpconv.cli.options import Json, Source, Threads, reads_checkpoint
from fsdpconv.cli.output import say, say_json, say_notes
from fsdpconv.cli.progress import progress_bar
from fsdpconv.text import plural, size, some

_MOST_OF_A_KIND = 3


@reads_checkpoint
def check(src: Source, threads: Threads = None, as_json: Json = False, **reading: Any) -> None:
    """Read the values and report damage. Exits 1 if there is any.

    \b
    Example:
      fsdpconv check checkpoint-500 --model Qwen/Qwen3-8B
    """
    with progress_bar("Reading") as progress:
        report = examine(src, threads=threads, progress=progress, **reading)
    if as_json:
        say_json(report)
    else:
        _render(report)
    raise typer.Exit(0 if report.ok else 1)


def _render(report: CheckReport) -> None:
    say_notes(report.notes)
    for severity, kind in dict.fromkeys((finding.severity, finding.kind) for finding in report.findings):
        alike = [finding for finding in report.findings if (finding.severity, finding.kind) == (severity, kind)]
        for finding in alike[:_MOST_OF_A_KIND]:
            say(f"{finding.tensor}: {finding.message}" if finding.tensor else finding.message, label=severity)
        if rest := alike[_MOST_OF_A_KIND:]:
            say(f"Likewise {some((finding.tensor or finding.message for finding in rest), 8)}.", label=severity)
    for item in report.not_checked:
        say(f"Not checked: {item.rstrip('.')}.")
    verdict = "No damage found" if report.ok else "Damaged"
    say(f"{verdict}: read {plural(report.tensors, 'tensor')} ({size(report.bytes)}) of {report.source}.")
