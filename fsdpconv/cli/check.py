from typing import Any

from fsdpconv.api.check import CheckReport, check
from fsdpconv.checks.running.report import RunReport
from fsdpconv.cli.options import JSON, READING, SOURCE, THREADS, Command, Parameter
from fsdpconv.cli.output import say, say_json, say_notes
from fsdpconv.cli.progress import progress_bar
from fsdpconv.text import plural, size, some

_MOST_OF_A_KIND = 3
# What a refusal is called, where the checkpoint itself may be sound.
_MISMATCHES = {"missing", "unexpected", "shape"}
_DAMAGE = {
    "incomplete",
    "unreadable",
    "layout",
    "crc",
    "non-finite",
    "replicas",
    "mixed-saves",
    "master-weights",
    "zero-shard",
    "summon-full-params",
    "loss",
}


def examine(*, json: bool = False, **arguments: Any) -> int:
    """Read the values and report damage. Exits 1 if a conversion would be refused.

    \b
    Examples:
      fsdpconv check checkpoint-500 --model Qwen/Qwen3-8B
      fsdpconv check out --model Qwen/Qwen3-8B --run --prompt "Who are you?"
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
    # Problems that are only warned of have been printed as they arose.
    shown = [finding for finding in report.findings if finding.severity == "damage" or finding.code is None]
    for severity, kind in dict.fromkeys((finding.severity, finding.kind) for finding in shown):
        alike = {
            each.message if each.code else each: each
            for each in shown
            if (each.severity, each.kind) == (severity, kind)
        }
        label = severity if severity == "note" or kind in _DAMAGE else "mismatch" if kind in _MISMATCHES else "error"
        findings = list(alike.values())
        for each in findings[:_MOST_OF_A_KIND]:
            say(f"{each.tensor}: {each.message}" if each.tensor and not each.code else each.message, label=label)
        if rest := findings[_MOST_OF_A_KIND:]:
            say(f"Likewise {some((finding.tensor or finding.message for finding in rest), 8)}.", label=label)
    for item in report.not_checked:
        say(f"Not checked: {item.rstrip('.')}.")
    if report.verdict and report.loads is not None:
        say(report.verdict)
    if report.run:
        _render_run(report.run)
    kinds = {finding.kind for finding in report.findings if finding.severity == "damage"}
    outcome = (
        "Damaged" if kinds & _DAMAGE else "Does not match the model" if kinds & _MISMATCHES else "Would be refused"
    )
    outcome = "No damage found" if report.ok else outcome
    say(f"{outcome}: read {plural(report.tensors, 'tensor')} ({size(report.bytes)}) of {report.source}.")


def _render_run(run: RunReport) -> None:
    base = "" if run.base_loss is None else f", and the base model {run.base_loss:.2f}"
    say(f"Loss {run.loss:.2f} on {plural(run.tokens, 'token')}. Chance gives {run.chance:.2f}{base}.")
    if run.parting_layer:
        say(f"The hidden states first part widely from the base model's at {run.parting_layer}.")
    if run.continuation is not None:
        say(f"{run.prompt!r} is continued with {run.continuation!r}")


_RUNNING = (
    Parameter("run", bool, "Also run the model on a passage, and report its loss."),
    Parameter("text", str, "Run it on this file's text, and not on the built-in passage.", "FILE"),
    Parameter("prompt", str, "Run it, and show how it continues this.", "TEXT"),
)
COMMAND = Command(examine, (SOURCE, *_RUNNING, *READING, THREADS, JSON))
