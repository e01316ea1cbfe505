"""to-safetensors --step all."""

import time
from dataclasses import replace
from functools import partial

from fsdpconv.api.arguments import local_output
from fsdpconv.api.conversion import Conversion, StepOutcome
from fsdpconv.api.writing import WriteOptions, is_remote, refuse_training_state, write
from fsdpconv.codes import Code
from fsdpconv.errors import Error, OutputError, UsageError
from fsdpconv.job import Job, open_step
from fsdpconv.locations import Location
from fsdpconv.notes import LOG, Notes
from fsdpconv.options import Options
from fsdpconv.parallel import ThreadPool
from fsdpconv.pipeline.results import Result
from fsdpconv.pipeline.stages import prepare
from fsdpconv.readers.finding.runs import Entry
from fsdpconv.readers.finding.steps import Condition, Run, State
from fsdpconv.storage.base import Place
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.writers.earlier_result import first_difference
from fsdpconv.writers.layouts.folder import plan_folder
from fsdpconv.writers.layouts.layout import ENTRY_POINTS
from fsdpconv.writers.sinks.local import disk, staging
from fsdpconv.writers.sinks.local.destination import STAGING


def convert_all_steps(sources: list[str], out: Location, options: Options, writing: WriteOptions) -> Conversion:
    started, run = time.monotonic(), Run.at(sources, options.key, out)
    run.require_steps()
    run.tell_of_others(notes := Notes(options.policy))
    notes.enforce()
    batch = _Batch(run, out, options, replace(writing, run_id=run.identity()))
    done = [step for step in run.steps if batch.is_done(step)]
    conditions: dict[Entry, Condition] = {}
    is_newest = True
    for step in reversed(run.steps):  # Only a step that no whole one follows can still be being saved.
        conditions[step] = run.condition(step, is_newest=is_newest)
        is_newest = is_newest and step not in done and conditions[step].state is not State.WHOLE
    if not writing.dry_run:
        batch.tidy([step.name for step in run.steps if step not in done], notes)
    outcomes = [batch.convert_step(step, conditions[step], is_done=step in done) for step in run.steps]
    results = batch.results
    return Conversion(
        source=str(sources[0]),
        format=results[-1].format if results else "",
        key=results[-1].key if results else "",
        output=str(out),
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


def _holds_a_file(place: Place) -> bool:
    folders, names = place.listing()
    return bool(names) or any(_holds_a_file(place / folder) for folder in folders)


class _Batch:
    def __init__(self, run: Run, out: Location, options: Options, writing: WriteOptions) -> None:
        self._run, self._out, self._options, self._writing = run, out, options, writing
        self.results: list[Conversion] = []

    def _output(self, step: Entry) -> Location:
        return self._out.joined(step.name)

    def tidy(self, wanted: list[str], notes: Notes) -> None:
        """A step that a killed job had begun may have been removed by the trainer since, and so never be finished."""
        assert self._writing.run_id is not None
        if not is_remote(self._out):
            staging.discard_abandoned(local_output(self._out), self._writing.run_id, wanted)
            return
        from fsdpconv.writers.sinks.remote.folder import RemoteFolder
        from fsdpconv.writers.sinks.remote.sink import discard_abandoned

        with OpenFiles() as files:
            for name in set(files.place(self._out).listing()[0]) - {step.name for step in self._run.steps}:
                folder = RemoteFolder(self._out.joined(name), files, overwrite=False, is_file=False)
                discard_abandoned(folder, self._writing.run_id, notes)

    def is_done(self, step: Entry) -> bool:
        """A result appears whole or not at all."""
        with OpenFiles() as files:
            place = files.place(self._output(step))
            if any(place.identity() == source.identity() for source in self._run.places(step, files)):
                raise OutputError(f"OUT is {self._out}, which holds the run's own steps. Name a new folder last.")
            folders, names = place.listing() if place.is_dir() else ([], [])
            # Some object stores go on listing a folder after its last file has gone.
            is_staged = STAGING in folders and (not place.remote or _holds_a_file(place / STAGING))
        refuse_training_state(self._output(step), [*folders, *names])
        return not self._writing.overwrite and not is_staged and any(name in ENTRY_POINTS for name in names)

    def convert_step(self, step: Entry, condition: Condition, *, is_done: bool) -> StepOutcome:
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
        return StepOutcome(step.number, source, str(self._output(step)), status, message, code)

    def _open(self, step: Entry, open_files: OpenFiles, notes: Notes) -> tuple[Job, Result]:
        job = open_step(self._run, step, self._options, open_files, notes)
        return job, prepare(replace(job, will_copy=not self._writing.dry_run))

    def _require_current(self, step: Entry) -> None:
        """A restarted job saves a step again, and options change. To replace the result unasked might lose it."""
        assert self._writing.shard_size is not None
        with OpenFiles() as sources, OpenFiles() as results:
            job, result = self._open(step, sources, Notes(self._options.policy, quiet=True))
            job.notes.enforce()
            plan = plan_folder(result, job, self._writing.shard_size, None, ())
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
        if self._writing.fsync and not self._writing.dry_run and not is_remote(self._out):
            # The job that wrote it may not have flushed it, and the user may now delete the step.
            with disk.writing(self._output(step)):
                disk.flush_all(local_output(self._output(step)), plan.names)

    def _convert(self, step: Entry) -> tuple[str, str]:
        # A run that was killed is simply started again, so it must pick up what that left.
        writing = replace(self._writing, resume=not self._writing.overwrite or self._writing.resume)
        result = write(partial(self._open, step), self._output(step), writing, self._options.policy)
        written = [replace(file, name=f"{step.name}/{file.name}") for file in result.files]
        self.results.append(replace(result, files=written))
        return "converted" if result.complete or result.dry_run else "awaited", result.verdict
