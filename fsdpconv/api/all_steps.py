"""to-safetensors --step all."""

import time
from dataclasses import replace
from functools import partial

from fsdpconv.api.conversion import Conversion, StepOutcome
from fsdpconv.api.writing import Writing, refuse_training_state, write
from fsdpconv.codes import Code
from fsdpconv.errors import Error, OutputError, UsageError
from fsdpconv.notes import LOG, Notes
from fsdpconv.parallel import ThreadPool
from fsdpconv.pipeline import steps
from fsdpconv.pipeline.job import Job, open_step
from fsdpconv.pipeline.options import Options
from fsdpconv.pipeline.runs import Condition, Run, State
from fsdpconv.pipeline.weights import Weights
from fsdpconv.readers.finding.runs import Entry
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.writers.earlier_result import first_difference
from fsdpconv.writers.layouts.folder import plan_folder
from fsdpconv.writers.layouts.layout import ENTRY_POINTS
from fsdpconv.writers.sinks.local.destination import STAGING


def convert_all_steps(sources: list[str], out: str, options: Options, writing: Writing) -> Conversion:
    started, run = time.monotonic(), Run.at(sources, options.key, out)
    run.require_steps()
    run.tell_of_others(notes := Notes(options.policy))
    notes.enforce()
    batch = _Batch(run, out, options, writing)
    done = [step for step in run.steps if batch.is_done(step)]
    conditions: dict[Entry, Condition] = {}
    is_newest = True
    for step in reversed(run.steps):  # Only a step that no whole one follows can still be being saved.
        conditions[step] = run.condition(step, is_newest=is_newest)
        is_newest = is_newest and step not in done and conditions[step].state is not State.WHOLE
    outcomes = [batch.settle(step, conditions[step], is_done=step in done) for step in run.steps]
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
        loads=next((loads for loads in (False, None, True) if any(each.loads is loads for each in results)), None),
    )


class _Batch:
    def __init__(self, run: Run, out: str, options: Options, writing: Writing) -> None:
        self._run, self._out, self._options, self._writing = run, out, options, writing
        self.results: list[Conversion] = []

    def _output(self, step: Entry) -> str:
        folder, chained, rest = self._out.partition("::") if "://" in self._out else (self._out, "", "")
        return f"{folder.rstrip('/')}/{step.name}{chained}{rest}"

    def is_done(self, step: Entry) -> bool:
        """A result appears whole or not at all."""
        with OpenFiles() as files:
            place = files.place(self._output(step))
            if any(place.identity() == source.identity() for source in self._run.places(step, files)):
                raise OutputError(f"OUT is {self._out}, which holds the run's own steps. Name a new folder last.")
            folders, names = place.listing() if place.is_dir() else ([], [])
        refuse_training_state(self._output(step), [*folders, *names])
        return not self._writing.overwrite and STAGING not in folders and any(name in ENTRY_POINTS for name in names)

    def settle(self, step: Entry, condition: Condition, *, is_done: bool) -> StepOutcome:
        with OpenFiles() as files:
            source = str(self._run.places(step, files)[0])
        code = None
        try:
            if is_done:
                if condition.state is State.WHOLE:  # Otherwise the result is all that is left of the step.
                    self._require_current(step)
                status, message = "skipped", "It was converted before. --overwrite converts it again."
            elif condition.state is State.UNFINISHED:
                status, message = "unfinished", f"It is still being saved, or its job died. {condition.reason}"
            else:  # Damage may be confined to an optimizer's state, so the conversion has the last word.
                status, message = self._convert(step)
        except UsageError:
            raise
        except Error as error:
            with OpenFiles() as files:
                is_gone = not any(place.is_dir() or place.is_file() for place in self._run.places(step, files))
            if is_gone:
                status, message = "skipped", "The trainer has removed it meanwhile."
            else:
                status, message, code = "failed", str(error), error.code.value
                LOG.warning("%s was not converted. %s", step.name, message)
        return StepOutcome(step.number, source, self._output(step), status, message, code)

    def _open(self, step: Entry, open_files: OpenFiles, notes: Notes) -> tuple[Job, Weights]:
        job = open_step(self._run, step, self._options, open_files, notes)
        return job, steps.run(replace(job, will_copy=not self._writing.dry_run))

    def _require_current(self, step: Entry) -> None:
        """A restarted job saves a step again, and options change. To replace the result unasked might lose it."""
        assert self._writing.shard_size is not None
        with OpenFiles() as sources, OpenFiles() as results:
            job, weights = self._open(step, sources, Notes(self._options.policy, quiet=True))
            job.notes.enforce()
            plan = plan_folder(weights, job, self._writing.shard_size, None, ())
            # A file that is moved into place keeps its date, but not the time of its last change.
            times = [status.st_ctime for status in sources.local_statuses()]
            times += [file.written_at for file in sources.files if file.written_at]
            pool = ThreadPool(self._writing.threads, remote=sources.has_remote)
            if name := first_difference(results.place(self._output(step)), plan, max(times, default=0), pool):
                raise OutputError(
                    f"{self._output(step)} holds another result: its {name} is not what the step and these options "
                    "give now. Pass --overwrite to convert the steps again, or name a new OUT.",
                    Code.OCCUPIED,
                )

    def _convert(self, step: Entry) -> tuple[str, str]:
        # A run that was killed is simply started again, so it must pick up what that left.
        writing = replace(self._writing, resume=not self._writing.overwrite or self._writing.resume)
        result = write(partial(self._open, step), self._output(step), writing, self._options.policy)
        written = [replace(file, name=f"{step.name}/{file.name}") for file in result.files]
        self.results.append(replace(result, files=written))
        return "converted" if result.complete or result.dry_run else "awaited", result.verdict
