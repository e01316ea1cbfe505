"""to-safetensors --step all."""

import time
from dataclasses import replace

from fsdpconv.api.conversion import Conversion, StepOutcome
from fsdpconv.api.writing import Writing, refuse_training_state, write
from fsdpconv.errors import Error, OutputError, UsageError
from fsdpconv.notes import LOG, Notes
from fsdpconv.pipeline import steps
from fsdpconv.pipeline.job import Job, open_job_at, refuse_warnings
from fsdpconv.pipeline.options import Options
from fsdpconv.pipeline.runs import Condition, Run, State
from fsdpconv.pipeline.weights import Weights
from fsdpconv.readers.finding.runs import Entry
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.writers.layouts.layout import ENTRY_POINTS
from fsdpconv.writers.sinks.local.destination import STAGING


def convert_all_steps(sources: list[str], out: str, options: Options, writing: Writing) -> Conversion:
    started, run = time.monotonic(), Run.at(sources, options.key, out)
    run.require_steps()
    run.tell_of_others(notes := Notes())
    refuse_warnings(options, notes)
    batch = _Batch(run, out, options, writing)
    done = [step for step in run.steps if batch.is_done(step)]
    conditions: dict[Entry, Condition] = {}
    for step in reversed(run.steps):  # Only a step that no whole one follows can still be being saved.
        is_newest = all(each.state is not State.WHOLE for each in conditions.values())
        conditions[step] = Condition(State.WHOLE) if step in done else run.condition(step, is_newest=is_newest)
    outcomes = [batch.settle(step, None if step in done else conditions[step]) for step in run.steps]
    results = batch.results
    return Conversion(
        source=sources[0],
        format=results[-1].format if results else "",
        key=results[-1].key if results else "",
        output=out,
        complete=not writing.dry_run and all(each.status not in ("failed", "awaited") for each in outcomes),
        dry_run=writing.dry_run,
        tensors=sum(result.tensors for result in results),
        parameters=sum(result.parameters for result in results),
        bytes=sum(result.bytes for result in results),
        files=[file for result in results for file in result.files],
        config_changes=list(dict.fromkeys(change for result in results for change in result.config_changes)),
        notes=list(dict.fromkeys([*notes.decisions, *(note for result in results for note in result.notes)])),
        warnings=list(
            dict.fromkeys([*notes.warnings, *(warning for result in results for warning in result.warnings)])
        ),
        seconds=round(time.monotonic() - started, 3),
        steps=outcomes,
    )


class _Batch:
    def __init__(self, run: Run, out: str, options: Options, writing: Writing) -> None:
        self._run, self._out, self._options, self._writing = run, out, options, writing
        self.results: list[Conversion] = []

    def _output(self, step: Entry) -> str:
        folder, chained, rest = self._out.partition("::") if "://" in self._out else (self._out, "", "")
        return f"{folder.rstrip('/')}/{step.name}{chained}{rest}"

    def is_done(self, step: Entry) -> bool:
        """A result appears whole or not at all, so its values need not be looked at."""
        with OpenFiles() as files:
            place = files.place(self._output(step))
            if any(place.identity() == source.identity() for source in self._run.places(step, files)):
                raise OutputError(f"OUT is {self._out}, which holds the run's own steps. Name a new folder last.")
            folders, names = place.listing() if place.is_dir() else ([], [])
        refuse_training_state(self._output(step), [*folders, *names])
        return not self._writing.overwrite and STAGING not in folders and any(name in ENTRY_POINTS for name in names)

    def settle(self, step: Entry, condition: Condition | None) -> StepOutcome:
        """`condition` is None for a step that is done."""
        with OpenFiles() as files:
            source = str(self._run.places(step, files)[0])
        if condition is None:
            status, message = "skipped", "It was converted before. --overwrite converts it again."
        elif condition.state is State.UNFINISHED:
            status, message = "unfinished", f"It is still being saved, or its job died. {condition.reason}"
        else:  # Damage may be confined to an optimizer's state, so the conversion has the last word.
            status, message = self._convert(step)
        if status == "failed":
            LOG.warning("%s was not converted. %s", step.name, message)
        return StepOutcome(step.number, source, self._output(step), status, message)

    def _convert(self, step: Entry) -> tuple[str, str]:
        def source(open_files: OpenFiles, notes: Notes) -> tuple[Job, Weights]:
            job = open_job_at(self._run.places(step, open_files), self._options, open_files, notes)
            return job, steps.run(replace(job, will_copy=not self._writing.dry_run))

        try:
            # A run that was killed is simply started again, so it must pick up what that left.
            result = write(
                source,
                self._output(step),
                replace(self._writing, resume=not self._writing.overwrite or self._writing.resume),
            )
        except UsageError:
            raise
        except Error as error:
            with OpenFiles() as files:
                if not any(place.is_dir() or place.is_file() for place in self._run.places(step, files)):
                    return "skipped", "The trainer has removed it meanwhile."
            return "failed", str(error)
        written = [replace(file, name=f"{step.name}/{file.name}") for file in result.files]
        self.results.append(replace(result, files=written))
        return "converted" if result.complete or result.dry_run else "awaited", result.verdict
