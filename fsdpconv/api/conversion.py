"""The result of a job that writes."""

import time
from dataclasses import dataclass, field

from fsdpconv.job import Job
from fsdpconv.locations import Location, PathLike
from fsdpconv.model.folders import CONFIG
from fsdpconv.pipeline.results import Result
from fsdpconv.writers.plan import Plan
from fsdpconv.writers.sinks.sink import Outcome


@dataclass(frozen=True)
class WrittenFile:
    name: str
    bytes: int
    tensors: int = 0
    origin: str | None = None
    """The folder or Hub id that a config or tokenizer file was copied from."""


@dataclass(frozen=True)
class StepOutcome:
    step: int
    source: str
    output: str
    status: str
    """`converted`, `skipped` as done before, `unfinished` by the trainer, `awaited` from other workers, or `failed`."""
    message: str
    """The summary, or why it was not converted."""
    code: str | None = None
    """Of the refusal, for a step that has failed."""


@dataclass(frozen=True)
class Conversion:
    """What a conversion wrote, or with `dry_run` would write."""

    source: str
    format: str
    key: str
    output: str
    complete: bool
    """Whether the output is in place. False for a dry run, and for a worker that was not the last to finish."""
    dry_run: bool
    tensors: int
    parameters: int
    bytes: int
    files: list[WrittenFile]
    config_changes: list[str]
    notes: list[str]
    warnings: list[str]
    seconds: float
    awaited_parts: list[int] = field(default_factory=list)
    """For a worker that was not the last: the parts that had not finished when it did."""
    verdict: str = ""
    """Which class opens the result and how that was checked, or that it was not."""
    steps: list[StepOutcome] = field(default_factory=list)
    """For `step="all"`, where the counts are the totals of the steps that were converted."""
    loads: bool | None = None
    """True if the result was checked and opens whole, False if it is known not to, and None if it was not checked."""


def summarise(
    job: Job, result: Result, plan: Plan, out: PathLike, outcome: Outcome | None, started: float
) -> Conversion:
    """`outcome` is None for a dry run."""
    tensors = result.tensors.values()
    job.open_files.crcs.tell(job.notes)
    return Conversion(
        source=str(job.candidate),
        format=job.checkpoint.format,
        key=job.selection.key,
        output=str(Location(out)),
        complete=outcome is not None and outcome.complete,
        dry_run=outcome is None,
        tensors=len(tensors),
        parameters=sum(tensor.numel for tensor in tensors),
        bytes=sum(tensor.nbytes for tensor in tensors),
        files=[WrittenFile(file.name, file.size, len(file.tensors), file.origin) for file in plan.files],
        config_changes=list(map(str, result.config.changes)) if result.config and CONFIG in plan.names else [],
        notes=job.notes.decisions,
        warnings=job.notes.warnings,
        seconds=round(time.monotonic() - started, 3),
        awaited_parts=list(outcome.awaited) if outcome else [],
        verdict=str(result.summary),
        loads=job.notes.decision.loads(result.summary.loads),
    )
