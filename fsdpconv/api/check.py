"""check."""

import importlib.util
from dataclasses import dataclass, replace
from typing import Unpack

from fsdpconv.api.arguments import check_threads
from fsdpconv.checks import integrity
from fsdpconv.checks.finding import Finding
from fsdpconv.checks.structure import check_structure
from fsdpconv.errors import AmbiguousError, DamagedError, UnsupportedError
from fsdpconv.flat import order
from fsdpconv.model import families, shapes
from fsdpconv.names import transformers5
from fsdpconv.notes import Notes
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.pipeline import steps
from fsdpconv.pipeline.edits import edit_published
from fsdpconv.pipeline.flat import cut_flat_parameters, model_layout
from fsdpconv.pipeline.job import Job, open_job
from fsdpconv.pipeline.naming import as_published
from fsdpconv.pipeline.options import ReadOptions, Sources, parse_options
from fsdpconv.pipeline.soundness import hold_against_model
from fsdpconv.pipeline.stored import find_config
from fsdpconv.pipeline.weights import Kind, Weights
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.lazy import LazyTensor, Tensors, spot_check
from fsdpconv.tensors.stored import plan_reads
from fsdpconv.text import plural
from fsdpconv.transforms import base_weights, casting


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


def check(
    src: Sources, *, threads: int | None = None, progress: Progress | None = None, **reading: Unpack[ReadOptions]
) -> CheckReport:
    """Read every stored value and report damage, as `fsdpconv check` does. Raises if nothing can be read at all."""
    options, notes = parse_options(reading), Notes()
    check_threads(threads)
    with OpenFiles() as open_files:
        job = open_job(src, options, open_files, notes)
        examination = _Examination(job, ThreadPool(threads, progress, remote=open_files.has_remote))
        examination.run()
        findings = list(dict.fromkeys(examination.findings))
        open_files.require_unchanged()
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

    def run(self) -> None:
        job = self._job
        if job.checkpoint.problems:
            self.findings += [Finding("damage", "incomplete", None, str(fault)) for fault in job.checkpoint.problems]
            return
        uncut = steps.run(job, through=find_config)
        stored = self._cut(uncut)
        if stored is None:  # The values of flat parameters can be checked without a layout.
            self._keep_readable({name: unit.flat for name, unit in uncut.units.items()})
            self._check_values(uncut, [])
            return
        result = self._result(stored)
        wanted = {origin for name in result.tensors for origin in result.origins_of(name)}
        self._keep_readable({n: t for n, t in stored.tensors.items() if n in wanted or not job.options.selects})
        self._check_values(stored, self._check_structure(result))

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
        plan_reads(self.tensors.values())

    def _check_structure(self, result: Weights) -> list[str]:
        """Returns the model's names in its own order, if it could be built."""
        try:
            if result.kind is not Kind.TRAINING_STATE:
                shapes.refuse_fragments(self.tensors)
            if result.kind is Kind.ADAPTER:
                self.not_checked.append("names and shapes, since an adapter is not a whole model")
            if result.kind is Kind.MODEL:
                return self._compare_with_model(hold_against_model(result, self._job))
        except DamagedError as error:
            self.findings.append(Finding("damage", "shape", None, str(error)))
        except UnsupportedError as error:
            self.not_checked.append(f"names and shapes against the model: {error}")
        return []

    def _compare_with_model(self, result: Weights) -> list[str]:
        options, config = self._job.options, result.config
        if not options.layout and not (config and importlib.util.find_spec("transformers")):
            reason = "the 'transformers' extra is not installed" if config else "there is no config (--model)"
            self.not_checked.append(f"names and shapes against the model, since {reason}")
            if config and config.changes:
                message = f"The vocabulary was resized ({config.changes[0]})."
                self.findings.append(Finding("note", "resized-vocabulary", None, message))
            return []
        layout, published = model_layout(result, self._job), as_published(result)
        entries = order.as_published(layout.entries, config)
        names = [entry.name for entry in entries]
        if casting.quantized(published) or (config and "quantization_config" in config.fields):
            self.not_checked.append("names and shapes against the model, since the weights are quantized")
            return names
        # Weights that are published under names that we do not map cannot be matched for sure.
        model_type = config.model_type if config else ""
        is_unmapped = model_type not in transformers5.MODEL_TYPES and families.is_renamed(model_type)
        published = base_weights.spelled_like(published, names)
        self.findings += check_structure(published, entries, layout.origin, partial=options.selects or is_unmapped)
        return names

    def _check_values(self, stored: Weights, model_order: list[str]) -> None:
        from fsdpconv.checks import summon, values

        checkpoint, pool = self._job.checkpoint, self._pool
        packed = casting.quantized(self.tensors)
        floats = {name: t for name, t in self.tensors.items() if values.is_float(t) and name not in packed}
        pool.expect(sum(tensor.nbytes for tensor in floats.values()))
        crcs = integrity.check_crcs(self.tensors, pool)
        self.findings += crcs.findings
        if crcs.without_crc:
            self.not_checked.append(f"CRCs of {plural(crcs.without_crc, 'storage')}, which have none")
        self.findings += integrity.check_copies(self.tensors, checkpoint)
        for found in pool.map(lambda name: list(values.check_values(name, floats[name], pool)), floats):
            self.findings += found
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
