"""check."""

from dataclasses import dataclass, replace
from typing import Unpack

from fsdpconv.api.arguments import check_threads
from fsdpconv.checks import integrity
from fsdpconv.checks.finding import Finding
from fsdpconv.checks.fragments import refuse_fragments
from fsdpconv.checks.structure import LayoutAuthority, check_structure
from fsdpconv.errors import AmbiguousError, DamagedError, Error, UnsupportedError, UsageError, missing_extra
from fsdpconv.fit import verdict
from fsdpconv.fit.authorities import is_installed
from fsdpconv.fit.fit import Circumstances
from fsdpconv.fit.search import Search
from fsdpconv.model.config import Config
from fsdpconv.model.quantization import quantized
from fsdpconv.notes import Notes
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.pipeline import steps
from fsdpconv.pipeline.adapter import hold_adapter_against_model
from fsdpconv.pipeline.edits import edit_published
from fsdpconv.pipeline.fitting import hold_against_model, is_quantized, with_final_fit
from fsdpconv.pipeline.flat import cut_flat_parameters, model_layout
from fsdpconv.pipeline.job import Job, open_job
from fsdpconv.pipeline.options import ReadOptions, Sources, parse_options
from fsdpconv.pipeline.stored import find_config
from fsdpconv.pipeline.weights import Kind, Weights
from fsdpconv.readers.wrappers import strip_wrappers
from fsdpconv.running.report import RunReport
from fsdpconv.storage.open_files import OpenFiles, PathLike
from fsdpconv.tensors.fetching import map_fetching, whole
from fsdpconv.tensors.lazy import LazyTensor, Tensors, spot_check
from fsdpconv.text import size
from fsdpconv.transforms.lora.methods import has_adapters

_MOST_TEXT = 1 << 20


@dataclass(frozen=True)
class CheckReport:
    source: str
    format: str
    ok: bool
    """Whether no finding is damage."""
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
    """Read every stored value and report damage, as `fsdpconv check` does. Raises if nothing can be read at all.

    With `run`, the file `text` or a `prompt`, the model is also run.
    """
    options, notes = parse_options(reading), Notes()
    check_threads(threads)
    with OpenFiles() as open_files:
        passage = None if text is None else open_files.place(text).open().read(0, _MOST_TEXT).decode(errors="replace")
        job = open_job(src, options, open_files, notes)
        examination = _Examination(job, ThreadPool(threads, progress, remote=open_files.has_remote))
        examination.run()
        ran = examination.try_out(passage, prompt) if run or text is not None or prompt is not None else None
        findings = list(dict.fromkeys(examination.findings))
        open_files.require_unchanged()
        job.refuse_warnings()
    return CheckReport(
        source=str(job.candidate),
        format=job.checkpoint.format,
        ok=all(finding.severity != "damage" for finding in findings),
        tensors=len(examination.tensors),
        bytes=sum(tensor.nbytes for tensor in examination.tensors.values()),
        findings=sorted(findings, key=lambda finding: finding.severity),
        not_checked=examination.not_checked,
        notes=notes.decisions,
        warnings=notes.warnings,
        verdict=examination.verdict,
        run=ran,
    )


class _Examination:
    """Takes a conversion's steps, but records what would stop one and goes on as far as it can."""

    def __init__(self, job: Job, pool: ThreadPool) -> None:
        # An adapter that is taken out would leave the rest of the checkpoint unread.
        lora = "merge" if job.options.lora == "merge" else "auto"
        self._job, self._pool = replace(job, options=replace(job.options, lora=lora)), pool
        self.findings: list[Finding] = []
        self.tensors: Tensors = {}
        """The stored tensors that were read."""
        self.not_checked: list[str] = []
        self.verdict = ""

    def run(self) -> None:
        job = self._job
        if job.checkpoint.problems:
            self.findings += [Finding("damage", "incomplete", None, str(fault)) for fault in job.checkpoint.problems]
            return
        if warning := integrity.stale_metadata(job.candidate):
            job.notes.warn(warning)
        uncut = steps.run(job, through=find_config)
        stored = self._cut(uncut)
        if stored is None:  # The values of flat parameters can be checked without a layout.
            self._keep_readable({name: unit.flat for name, unit in uncut.units.items()})
            self._check_values(uncut, [])
            return
        result = self._result(stored)
        wanted = {origin for name in result.tensors for origin in result.origins_of(name)}
        tensors = {name: t for name, t in stored.tensors.items() if name in wanted or not job.options.selects}
        if result.embedding and result.embedding.embedder.home.beside_checkpoint:  # Modules with files of their own.
            tensors |= {name: t for name, t in result.embedding.tensors.items() if name not in result.embedding.origins}
        self._keep_readable(tensors)
        self._check_values(stored, self._check_structure(result, stored))

    def try_out(self, text: str | None, prompt: str | None) -> RunReport | None:
        """Runs what a conversion would write, with any LoRA merged."""
        job = replace(self._job, notes=Notes(quiet=True))
        try:
            if not is_installed("transformers"):
                raise missing_extra("transformers", "that")
            stored = steps.run(job, through=find_config)
            if has_adapters(stored.tensors):
                job = replace(job, options=replace(job.options, lora="merge"))
            weights = steps.advance(stored, job, skip=steps.KEEPING_TIES)
            from fsdpconv.running.trial import run_trial

            report, findings = run_trial(weights, replace(job, notes=self._job.notes), text, prompt)
        except UsageError:
            raise
        except Error as error:
            self._job.notes.warn(f"The model was not run: {str(error).rstrip('.')}.")
            self.not_checked.append("the model's output, since it could not be run")
            return None
        self.findings += findings
        return report

    def _cut(self, weights: Weights) -> Weights | None:
        try:
            return steps.advance(weights, self._job, through=cut_flat_parameters)
        except DamagedError as error:
            self.findings.append(Finding("damage", "layout", None, str(error)))
        except (AmbiguousError, UnsupportedError):
            self.not_checked.append("names and shapes, for want of a settled layout (--model or --layout)")
        return None

    def _result(self, stored: Weights) -> Weights:
        """What a conversion would write. Where that is refused, the same selection of the tensors as stored."""
        try:
            return steps.advance(stored, self._job, through=edit_published)
        except DamagedError as error:
            self.findings.append(Finding("damage", "shape", None, str(error)))
        except UnsupportedError as error:
            self.not_checked.append(f"names and shapes against the model: {error}")
        return steps.advance(replace(stored, kind=Kind.PEFT_STATE), self._job, through=edit_published)

    def _keep_readable(self, tensors: Tensors) -> None:
        faults: dict[str, str] = {}
        for name, tensor in tensors.items():
            if fault := _fault_of(tensor):
                faults.setdefault(fault, name)
            else:
                self.tensors[name] = tensor
        self.findings += [Finding("damage", "unreadable", name, fault) for fault, name in faults.items()]
        if not faults and self._job.checkpoint.partial_damage:
            self.findings.append(Finding("note", "incomplete", None, str(self._job.checkpoint.partial_damage[0])))

    def _check_structure(self, result: Weights, stored: Weights) -> list[str]:
        """Returns the stored names in the model's own order, if that is known."""
        if result.kind is Kind.TRAINING_STATE:
            return []
        try:
            refuse_fragments(self.tensors)
            if result.kind is Kind.ADAPTER:
                self._compare_adapter(result)
            if result.kind is Kind.MODEL:
                return self._compare_with_model(with_final_fit(result, self._job), stored)
        except DamagedError as error:
            self.findings.append(Finding("damage", "shape", None, str(error)))
        return []

    def _compare_adapter(self, result: Weights) -> None:
        try:
            self.verdict = hold_adapter_against_model(result, self._job).verdict
        except UnsupportedError as error:
            self.findings.append(Finding("damage", "shape", None, str(error)))
        if self.verdict.startswith(verdict.NOT_CHECKED):
            self.not_checked.append(f"the adapter's names and shapes: {self.verdict.partition(': ')[2]}")

    def _compare_with_model(self, result: Weights, stored: Weights) -> list[str]:
        job = self._job
        if result.fit is None and job.options.layout:
            authority = LayoutAuthority(stored.layout or model_layout(stored, job))
            config = Config({}, {}, job.options.layout, beside_checkpoint=False)
            search = Search(result.tensors, config, Circumstances(left_out=result.left_out), {})
            result = replace(result, fit=search.as_named(authority, authority.classes(config)[0]))
        if result.fit is None or is_quantized(result):
            self.verdict = hold_against_model(result, job).verdict
            self.not_checked.append(f"names and shapes against the model: {self.verdict.partition(': ')[2]}")
            return []
        self.findings += check_structure(result.fit, result.config)
        is_as_stored = job.options.names == "stored"  # Which nothing is refused under.
        self.verdict = hold_against_model(result, job).verdict if is_as_stored else verdict.summary(result.fit)
        in_order = result.names_for(result.fit.architecture.parameters).values()
        return [origin for names in in_order for name in names for origin in result.origins_of(name)]

    def _check_values(self, stored: Weights, model_order: list[str]) -> None:
        from fsdpconv.checks import lora, summon, values

        checkpoint, pool = self._job.checkpoint, self._pool
        packed = quantized(self.tensors)
        floats = {name: t for name, t in self.tensors.items() if values.is_float(t) and name not in packed}
        pool.expect(sum(tensor.nbytes for tensor in floats.values()))
        ledger = self._job.open_files.ledger
        ledger.begin(raises=False)
        scans = map_fetching(
            pool,
            lambda name: list(values.check_values(name, floats[name], pool)),
            list(floats),
            lambda name: whole(floats[name]),
        )
        self.findings += [
            _under_own_name(each, self.tensors) for each in integrity.check_crcs(self.tensors, ledger, pool)
        ]
        if ledger.bytes_without_crc:
            self.not_checked.append(f"the CRCs of {size(ledger.bytes_without_crc)}, since none were saved")
        self.findings += integrity.check_copies(self.tensors, checkpoint)
        self.findings += [finding for found in scans for finding in found]
        self.findings += lora.check_adapters(floats)
        for name, unit in stored.units.items():
            if not _fault_of(unit.flat):
                self.findings += summon.check_flat(name, unit.flat, unit.shards)
        if not stored.units and stored.kind is Kind.MODEL:
            self.findings += summon.check_named(floats, model_order, checkpoint.ranks)


def _fault_of(tensor: LazyTensor) -> str | None:
    try:
        spot_check([tensor])
    except DamagedError as error:
        return str(error)
    return None


def _under_own_name(finding: Finding, tensors: Tensors) -> Finding:
    """A storage knows its tensor by the whole path in the checkpoint."""
    parts = strip_wrappers(finding.tensor or "").split(".")
    endings = (".".join(parts[first:]) for first in range(len(parts)))
    return replace(finding, tensor=next((name for name in endings if name in tensors), finding.tensor))
