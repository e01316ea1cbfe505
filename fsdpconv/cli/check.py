from typing import Any

from fsdpconv.api.check import CheckReport, check
from fsdpconv.cli.options import JSON, READING, SOURCE, THREADS, Command
from fsdpconv.cli.output import say, say_json, say_notes
from fsdpconv.cli.progress import progress_bar
from fsdpconv.text import plural, size, some

_MOST_OF_A_KIND = 3


def run(*, json: bool = False, **arguments: Any) -> int:
    """Read the values and report damage. Exits 1 if there is any.

    \b
    Example:
      fsdpconv check checkpoint-500 --model Qwen/Qwen3-8B
    """
    with progress_bar("Reading") as progress:
        report = check(progress=progress, **arguments)
    if json:
        say_json(report)
    else:
        _render(report)
    return 0 if report.ok else 1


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
    if report.verdict and not report.verdict.startswith("Not checked"):
        say(report.verdict)
    verdict = "No damage found" if report.ok else "Damaged"
    say(f"{verdict}: read {plural(report.tensors, 'tensor')} ({size(report.bytes)}) of {report.source}.")


COMMAND = Command(run, (SOURCE, *READING, THREADS, JSON))
