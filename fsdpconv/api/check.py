"""check."""

import io
import json
from dataclasses import dataclass, field, replace
from typing import Unpack

from fsdpconv.api.arguments import check_threads
from fsdpconv.checks.finding import Finding, findings_of
from fsdpconv.checks.running.report import RunReport
from fsdpconv.codes import Code, Level
from fsdpconv.errors import AmbiguousError, DamagedError, Error, UnsupportedError, UsageError
from fsdpconv.job import Job, open_job
from fsdpconv.locations import PathLike
from fsdpconv.lora.apply import holds_lora
from fsdpconv.notes import Notes
from fsdpconv.options import ReadOptions, Sources, parse_options
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.pipeline.damage import zeros
from fsdpconv.pipeline.damage.integrity import check_crcs
from fsdpconv.pipeline.dequantizing import values_of
from fsdpconv.pipeline.finish import Goal, finish
from fsdpconv.pipeline.patterns import Patterns
from fsdpconv.pipeline.read import read
from fsdpconv.pipeline.resolve import resolve
from fsdpconv.pipeline.results import Resolved
from fsdpconv.pipeline.stages import prepare
from fsdpconv.pipeline.validate import probe_for_damage, validate
from fsdpconv.pipeline.values import read_through, report_values, watch_values
from fsdpconv.problems import Problem
from fsdpconv.quantization.dequantized import Dequantized
from fsdpconv.readers.wrappers import strip_wrappers
from fsdpconv.storage.base import Place
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.lazy import Tensors, spot_check
from fsdpconv.text import size
from fsdpconv.weights import Kind, Summary, Weights

_MOST_TEXT = 1 << 20
_REFUSALS = (AmbiguousError, DamagedError, UnsupportedError)


@dataclass(frozen=True)
class CheckReport:
    source: str
    format: str
    ok: bool
    """Whether no finding is damage or a refusal. A conversion then accepts it."""
    tensors: int
    bytes: int
    findings: list[Finding]
    not_checked: list[str]
    notes: list[str]
    warnings: list[str]
    verdict: str = ""
    """Which class opens the weights and how that was checked, or that it was not."""
    run: RunReport | None = None
    """None unless the model was asked to run, and did."""
    loads: bool | None = None
    codes: list[str] = field(default_factory=list)
    """Of the problems that a conversion would refuse."""


def check(
    src: Sources,
    *,
    run: bool = False,
    text: PathLike | None = None,
    prompt: str | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> CheckReport:
    """Read every stored value and report damage, as `fsdpconv check` does.

    With `run`, the file `text` or a `prompt`, the model is also run. Raises if nothing can be read at all, or if
    `strict` refuses a warning.
    """
    options = parse_options(reading)
    notes = Notes(options.policy, unspoken=(Code.NO_CONFIG, Code.NO_TOKENIZER))
    check_threads(threads)
    with OpenFiles() as open_files:
        passage = None if text is None else _read_text(open_files.place(text))
        job = replace(open_job(src, options, open_files, notes), probes_everywhere=True)
        examination = _Examination(job, ThreadPool(threads, progress, remote=open_files.has_remote))
        examination.run()
        ran = examination.try_out(passage, prompt) if run or text is not None or prompt is not None else None
        open_files.require_unchanged()
    decision = notes.decision
    if all(problem.code.level is Level.WARNING for problem in decision.refused):
        notes.enforce()  # What --strict alone refuses is no damage.
    return CheckReport(
        source=str(job.candidate),
        format=job.checkpoint.format,
        ok=not decision.refused,
        tensors=len(examination.tensors),
        bytes=sum(tensor.nbytes for tensor in examination.tensors.values()),
        findings=list(findings_of(notes, examination.kinds)),
        not_checked=examination.not_checked,
        notes=notes.decisions,
        warnings=notes.warnings,
        verdict=str(examination.summary),
        run=ran,
        loads=decision.loads(examination.summary.loads),
        codes=decision.codes,
    )


def _read_text(place: Place) -> str:
    """Without a byte order mark, and with Windows' line ends as any others."""
    data = place.open().read(0, _MOST_TEXT)
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()


class _Examination:
    """Takes a conversion's stages, but records what would stop one and goes on as far as it can."""

    def __init__(self, job: Job, pool: ThreadPool) -> None:
        self._job, self._pool = job, pool
        self.kinds: dict[Problem, str] = {}
        """What to call the finding of each error."""
        self.tensors: Tensors = {}
        """The stored tensors that were read."""
        self.not_checked: list[str] = []
        self.summary = Summary()

    def run(self) -> None:
        job = self._job
        for fault in job.checkpoint.problems:
            self._record(fault, "incomplete")
        if job.checkpoint.problems:
            return
        try:
            stored = read(job)
        except _REFUSALS as error:
            if not job.flat_units:
                raise
            self._record(error, "layout")  # The values of flat parameters can be checked without a layout.
            self._read_as_stored({name: unit.flat for name, unit in job.flat_units.items()})
            return
        try:
            weights, resolved = resolve(stored, job)
            summary = validate(weights, resolved, job)
            result = finish(weights, resolved, summary, job)
        except _REFUSALS as error:
            if not (selected := Patterns(job.options).selected(stored.tensors)):
                raise
            self._read_as_stored(selected, error)
            return
        self.summary = summary
        if summary.loads is None and summary.detail:
            self.not_checked.append(f"names and shapes against the model: {summary.detail}")

        origins = {origin for name in result.tensors for origin in result.origins_of(name)}
        is_whole = result.kind is Kind.MODEL and not job.options.selects  # Then the tied copies count too.
        self.tensors = {name: tensor for name, tensor in stored.tensors.items() if is_whole or name in origins}
        if (modules := resolved.modules) and modules.encoder.home.beside_checkpoint:  # They have files of their own.
            self.tensors |= {name: tensor for name, tensor in modules.tensors.items() if name not in modules.origins}
        if (values := values_of(result)) is not result.tensors:
            # What the codes stand for takes the place of those and of their scales.
            made: Tensors = {name: t for name, t in values.items() if isinstance(t, Dequantized)}
            used = {part for t in made.values() for part in t.inputs()}
            watched = watch_values(replace(result, tensors=made)).tensors
            result = replace(result, tensors={n: t for n, t in result.tensors.items() if t not in used} | watched)
        self._read(result, resolved)

    def _record(self, error: Error, kind: str, tensor: str | None = None) -> None:
        problem = Problem.of(error)
        if all(known[:2] != problem[:2] for known in self.kinds):
            problem = problem._replace(tensors=(tensor,) if tensor else ())
            is_known_by_stage = isinstance(error, DamagedError) and (kind != "shape" or error.code is Code.DAMAGED)
            self.kinds[problem] = kind if is_known_by_stage else ""
            self._job.notes.add([problem])

    def _read_as_stored(self, tensors: Tensors, refusal: Error | None = None) -> None:
        """Where a conversion would stop: those of the tensors that can be read, with no model to compare them with."""
        self.not_checked.append("names and shapes against the model")
        for name, tensor in tensors.items():
            try:
                spot_check([tensor])
                zeros.watch_shards(name, tensor)
                self.tensors[name] = tensor
            except (DamagedError, UnsupportedError) as error:
                self._record(error, "unreadable", name)
        if refusal:
            self._record(refusal, "shape")
        probe_for_damage(self.tensors, None, self._job)
        self._read(watch_values(Weights(self.tensors, Kind.MODEL, (), stored=(self.tensors,))), Resolved())

    def _read(self, weights: Weights, resolved: Resolved) -> None:
        """What a conversion would, and then the rest of what the CRCs cover: tied copies, and replicas."""
        job, crcs = self._job, self._job.open_files.crcs
        if not job.options.no_crc:
            crcs.begin(raises=False)
        read_through(weights.tensors, self._pool)
        if not job.options.no_crc:
            crcs.finish()
            job.notes.add(_under_own_name(each, self.tensors) for each in check_crcs(self.tensors, crcs, self._pool))
        if crcs.bytes_without_crc:
            self.not_checked.append(f"the CRCs of {size(crcs.bytes_without_crc)}, since none were saved")
        report_values(weights, resolved, job, job.notes, by_name_too=True)

    def try_out(self, text: str | None, prompt: str | None) -> RunReport | None:
        """Runs what a conversion would write, with any LoRA merged."""
        job = replace(self._job, notes=Notes(quiet=True), probes_everywhere=False)
        try:
            if holds_lora(job.stored_tensors):
                job = replace(job, options=replace(job.options, lora="merge"))
            weights = prepare(job, Goal.STATE_DICT)
            from fsdpconv.checks.running.trial import run_trial

            return run_trial(weights, replace(job, notes=self._job.notes), text, prompt)
        except UsageError:
            raise
        except Error as error:
            self._job.notes.report(Code.NOT_RUN, f"The model was not run: {str(error).rstrip('.')}.")
            self.not_checked.append("the model's output, since it could not be run")
            return None


def _under_own_name(problem: Problem, tensors: Tensors) -> Problem:
    """A storage knows its tensor by the whole path in the checkpoint."""
    parts = strip_wrappers(problem.tensors[0]).split(".")
    endings = (".".join(parts[first:]) for first in range(len(parts)))
    name = next((name for name in endings if name in tensors), problem.tensors[0])
    return problem._replace(message=f"{name} is damaged. {problem.message}", tensors=(name,))
