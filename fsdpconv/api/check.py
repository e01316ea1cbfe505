"""check."""

import importlib.util
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Unpack

from fsdpconv.api.options import ReadOptions, Sources, check_threads, parse_options
from fsdpconv.api.source import Source
from fsdpconv.checks import integrity
from fsdpconv.checks.finding import Finding
from fsdpconv.checks.structure import check_structure
from fsdpconv.errors import AmbiguousError, DamagedError, UnsupportedError
from fsdpconv.model import families, shapes
from fsdpconv.notes import Notes
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.lazy import LazyTensor, Tensors, spot_check
from fsdpconv.tensors.stored import plan_reads
from fsdpconv.text import plural
from fsdpconv.transforms import base_weights, casting, hub_names
from fsdpconv.transforms.edits import Edits
from fsdpconv.transforms.lora.split import has_adapters, split_peft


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
        source = Source(src, options, open_files, notes)
        job = _Check(source, ThreadPool(threads, progress, remote=open_files.has_remote))
        findings = list(dict.fromkeys(job.findings()))
        open_files.require_unchanged()
    return CheckReport(
        source=str(source.candidate),
        format=source.checkpoint.format,
        ok=all(finding.severity != "damage" for finding in findings),
        tensors=len(job.tensors),
        bytes=sum(tensor.nbytes for tensor in job.tensors.values()),
        findings=sorted(findings, key=lambda finding: finding.severity),
        not_checked=job.not_checked,
        notes=notes.decisions,
        warnings=notes.warnings,
    )


class _Check:
    def __init__(self, source: Source, pool: ThreadPool) -> None:
        self._source, self._pool = source, pool
        self.tensors: Tensors = {}
        self.not_checked: list[str] = []
        self._order: list[str] = []

    def findings(self) -> Iterator[Finding]:
        from fsdpconv.checks import summon, values

        source, options = self._source, self._source.options
        if source.checkpoint.problems:
            yield from (Finding("damage", "incomplete", None, str(problem)) for problem in source.checkpoint.problems)
            return
        stored, is_named = yield from self._stored()
        edits = Edits(options.include, options.exclude, ())
        stored = edits.apply(stored, last=True)
        edits.finish(stored, source.notes)
        yield from self._keep_readable(stored)
        if len(self.tensors) == len(stored):
            yield from (
                Finding("note", "incomplete", None, str(fault)) for fault in source.checkpoint.partial_damage[:1]
            )
        plan_reads(self.tensors.values())
        if is_named and not source.selection.is_training_state:
            yield from self._structure(stored, partial=edits.selects)
        packed = casting.quantized(self.tensors)
        floats = {
            name: tensor for name, tensor in self.tensors.items() if values.is_float(tensor) and name not in packed
        }
        self._pool.expect(sum(tensor.nbytes for tensor in floats.values()))
        crcs = integrity.check_crcs(self.tensors, self._pool)
        yield from crcs.findings
        if crcs.without_crc:
            self.not_checked.append(f"CRCs of {plural(crcs.without_crc, 'storage')}, which have none")
        yield from integrity.check_copies(self.tensors, source.checkpoint)
        for found in self._pool.map(lambda item: list(values.check_values(*item, self._pool)), floats.items()):
            yield from found
        for name, unit in source.units.items():
            if _is_readable(unit.flat):
                yield from summon.check_flat(name, unit.flat, unit.shards)
        if not source.units and not source.selection.is_training_state:
            yield from summon.check_named(floats, self._order, source.checkpoint.ranks)

    def _stored(self) -> Generator[Finding, None, tuple[Tensors, bool]]:
        """The named tensors; or the flat ones, whose values can be checked without a layout."""
        source = self._source
        try:
            return source.tensors, True
        except (AmbiguousError, DamagedError, UnsupportedError) as error:
            if not source.units:
                raise
            if isinstance(error, DamagedError):
                yield Finding("damage", "layout", None, str(error))
            else:
                self.not_checked.append("names and shapes, for want of a settled layout (--model or --layout)")
        return {name: unit.flat for name, unit in source.units.items()}, False

    def _keep_readable(self, stored: Tensors) -> Iterator[Finding]:
        reported = set()
        for name, tensor in stored.items():
            try:
                spot_check([tensor])
                self.tensors[name] = tensor
            except DamagedError as error:
                if str(error) not in reported:
                    reported.add(str(error))
                    yield Finding("damage", "unreadable", name, str(error))

    def _structure(self, stored: Tensors, *, partial: bool) -> Iterator[Finding]:
        source, config = self._source, self._source.config
        try:
            shapes.refuse_fragments(self.tensors)
            stored = Edits((), (), source.options.rename).apply(stored, last=True)
            if has_adapters(stored):
                split = split_peft(stored)
                if not split.holds_base:
                    self.not_checked.append("names and shapes, since an adapter is not a whole model")
                    return
                stored = split.base | split.saved
            published = hub_names.quietly(stored, config)
            if config:
                shapes.reconcile(published, config, source.notes, shapes_inferred=source.checkpoint.shapes_inferred)
            if not source.options.layout and not (config and importlib.util.find_spec("transformers")):
                reason = "the 'transformers' extra is not installed" if config else "there is no config (--model)"
                self.not_checked.append(f"names and shapes against the model, since {reason}")
                if config and config.changes:
                    yield Finding(
                        "note", "resized-vocabulary", None, f"The vocabulary was resized ({config.changes[0]})."
                    )
                return
            entries, origin = source.published_entries(), source.layout.origin
        except DamagedError as error:
            yield Finding("damage", "shape", None, str(error))
            return
        except UnsupportedError as error:
            self.not_checked.append(f"names and shapes against the model: {error}")
            return
        self._order = [entry.name for entry in entries]
        # Weights that are packed, or published under names that we do not map, cannot be matched for sure.
        unmapped = config and config.model_type not in hub_names.FAMILIES and families.is_renamed(config.model_type)
        if casting.quantized(published) or (config and "quantization_config" in config.fields):
            self.not_checked.append("names and shapes against the model, since the weights are quantized")
        else:
            published = base_weights.spelled_like(published, self._order)
            yield from check_structure(published, entries, origin, partial=partial or bool(unmapped))


def _is_readable(tensor: LazyTensor) -> bool:
    try:
        spot_check([tensor])
    except DamagedError:
        return False
    return True
