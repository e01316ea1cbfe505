"""inspect."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Unpack

from fsdpconv.api.arguments import local_output
from fsdpconv.api.inspection import Inspection, StepInfo, SubtreeInfo, TensorInfo, UnitInfo
from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError, Error, OutputError, SourceError, UnsupportedError, UsageError
from fsdpconv.flat.units import is_flat
from fsdpconv.job import Job, open_job
from fsdpconv.locations import Location, PathLike
from fsdpconv.model.base_hints import named_base
from fsdpconv.names.naming import PUBLISHED
from fsdpconv.notes import Notes
from fsdpconv.options import Options, ReadOptions, Sources, parse_options, source_list
from fsdpconv.pipeline import steps
from fsdpconv.pipeline.damage.integrity import UnrelatedCopiesError
from fsdpconv.pipeline.flat import find_flat_parameters, in_flat_order, model_layout
from fsdpconv.pipeline.lora import apply_lora, confirm_lora
from fsdpconv.pipeline.naming import recognise_names
from fsdpconv.pipeline.soundness import report_other_damage
from fsdpconv.pipeline.stored import select_subtree, with_config
from fsdpconv.pipeline.ties import drop_tied_copies, tied_groups
from fsdpconv.pipeline.values import watch_result, watch_stored
from fsdpconv.problems import Problem
from fsdpconv.readers.checkpoint import Checkpoint, KeyPath, dotted
from fsdpconv.readers.finding.steps import Run, State
from fsdpconv.readers.subtrees import weight_groups
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.assembled import Assembled
from fsdpconv.tensors.computed import Cast
from fsdpconv.tensors.copies import Copies, copies_of
from fsdpconv.tensors.lazy import WHOLE, Deferred, Tensors, Unreadable, reachable, spot_check
from fsdpconv.tensors.stored import storage_key
from fsdpconv.weights import Kind, Weights
from fsdpconv.writers.sinks.local import disk

_MOST_PROBLEMS = 20
# The other refusals are of checkpoints that may be sound, under another config or with other side files.
_DAMAGE = (Code.SHAPE, Code.REPLICAS, Code.MIXED_SAVES, Code.MASTER_WEIGHTS)


def inspect(src: Sources, *, save_layout: PathLike | None = None, **reading: Unpack[ReadOptions]) -> Inspection:
    """Describe a checkpoint without reading its weights. Damage is in the result, unless nothing opens at all."""
    options = parse_options(reading)
    if options.step != "all":
        return _inspect(src, options, save_layout)
    if save_layout is not None:
        raise UsageError("--save-layout is for one step. Choose it with --step latest or --step N.")
    return _inspect_run(source_list(src), options)


def _inspect_run(sources: list[str], options: Options) -> Inspection:
    run = Run.at(sources, options.key)
    run.require_steps()
    rows: list[StepInfo] = []
    codes: list[str] = []
    latest = None
    run.tell_of_others(notes := Notes(options.policy))
    for step, (state, reason) in run.newest_first():
        with OpenFiles() as files:
            row = StepInfo(step.number, str(run.places(step, files)[0]), state.value, problem=reason or None)
        try:
            report = (
                _inspect(sources, replace(options, step=step.number), None, quiet=latest is not None)
                if state is State.WHOLE
                else None
            )
        except Error as error:
            report, row = None, replace(row, problem=str(error))
        if report:
            row = replace(
                row, format=report.format, ranks=report.ranks, parameters=report.parameters, bytes=report.bytes
            )
            row = row if report.ok else replace(row, state=State.DAMAGED.value, problem=report.problems[0])
            codes += [] if report.ok else report.codes
            latest = latest or (report if report.ok else None)
        rows.insert(0, row)
    problems = [f"{row.source}: {row.problem}" for row in rows if row.state == State.DAMAGED.value]
    is_damaged = bool(problems)
    problems += [str(problem.refusal) for problem in notes.decision.refused]
    summary = latest or Inspection(str(sources[0]), "", 0, None, [])
    summary.notes, summary.warnings = notes.decisions + summary.notes, notes.warnings + summary.warnings
    command = summary.command and re.sub(r" --step [0-9]+", " --step all", summary.command)
    return replace(
        summary,
        source=str(sources[0]),
        steps=rows,
        problems=problems,
        ok=not problems,
        damaged=is_damaged,
        codes=list(dict.fromkeys([*codes, *notes.decision.codes, *summary.codes])),
        command=command,
    )


def _inspect(src: Sources, options: Options, save_layout: PathLike | None, *, quiet: bool = False) -> Inspection:
    # The command that it suggests names --model where there is no config.
    notes = Notes(options.policy, quiet, unspoken=(Code.NO_CONFIG, Code.NO_TOKENIZER))
    with OpenFiles() as open_files:
        job = replace(open_job(src, options, open_files, notes), reads_weights=False)
        checkpoint = job.checkpoint
        report = Inspection(
            str(job.candidate), checkpoint.format, checkpoint.files, checkpoint.ranks, _subtrees(checkpoint)
        )
        errors = _Errors(list(checkpoint.problems))
        reached = None
        with errors.recorded():
            for weights in _walk_steps(job, report, errors, wants_layout=save_layout is not None):
                reached = weights
        damage = _damage_in(checkpoint)
        if errors.faults or errors.questions:
            errors.faults = [*damage, *errors.faults]
        elif damage:  # It lies in what a conversion does not read, such as the optimizer's state.
            report_other_damage(damage[0], notes)
        report.not_checked = _not_checked(job, report)
        if save_layout is not None:
            _save_layout(reached or steps.run(job, through=with_config), job, save_layout)
        notes.add(map(Problem.of, errors.faults))
        decision = notes.decision
        refusals = [problem.refusal for problem in decision.refused]
        report.problems, report.needs = list(map(str, refusals)), list(map(str, errors.questions))
        report.ok = not refusals
        report.damaged = any(isinstance(error, DamagedError | UnrelatedCopiesError) for error in errors.faults) or any(
            problem.code in _DAMAGE for problem in decision.refused
        )
        report.codes = list(dict.fromkeys([*decision.codes, *(error.code.value for error in errors.questions)]))
        report.loads = decision.loads(reached.verdict.loads if reached else None)
        report.notes, report.warnings = notes.decisions, notes.warnings
        report.command = _command(source_list(src), reached, job, report) if report.ok else None
    return report


@dataclass
class _Errors:
    """Those that would stop a conversion."""

    faults: list[Error]
    questions: list[Error] = field(default_factory=list)
    """The checkpoint may be sound, and each names the option that converts it."""

    @contextmanager
    def recorded(self, questions: tuple[type[Error], ...] = (AmbiguousError,)) -> Iterator[None]:
        try:
            yield
        except Error as error:
            is_question = isinstance(error, questions) and not isinstance(error, UnrelatedCopiesError)
            (self.questions if is_question else self.faults).append(error)


def _damage_in(checkpoint: Checkpoint) -> list[Error]:
    """In every sub-tree. Tensors with one cause, such as a missing file, share one error."""
    faults = checkpoint.problems + checkpoint.partial_damage
    if not faults:
        built = (tensor.build() if isinstance(tensor, Deferred) else tensor for tensor in checkpoint.tensors.values())
        faults = [each.error for each in built if isinstance(each, Unreadable) and isinstance(each.error, DamagedError)]
    return list({Problem.of(fault): fault for fault in faults}.values())[:_MOST_PROBLEMS]


def _subtrees(checkpoint: Checkpoint) -> list[SubtreeInfo]:
    tensors, sizes, values = Counter[str](), Counter[str](), Counter[str]()
    key_of = _subtree_namer(checkpoint)
    for path, tensor in checkpoint.tensors.items():
        slices = len(copies_of(tensor)) if is_flat(dotted(path[-1:])) else 1
        key = key_of(path)
        tensors[key] += 1
        sizes[key] += tensor.nbytes * slices
    values.update(key_of(path) or "." for path in checkpoint.values)
    return [SubtreeInfo(key, tensors[key], sizes[key], values[key]) for key in dict.fromkeys([*tensors, *values])]


def _subtree_namer(checkpoint: Checkpoint) -> Callable[[KeyPath], str]:
    """Gives the --key that an entry is listed under: its set of weights, or else a sub-tree at the depth of one."""
    groups = weight_groups(checkpoint)
    roots = {path: root for root, paths in groups.items() for path in paths}
    parents = {root[:-1] for root in groups if root}

    def key_of(path: KeyPath) -> str:
        if path in roots or (path[:-1] and path[:-1] in groups):
            return dotted(roots.get(path, path[:-1])) or "."
        if len(path) <= 1 and "." in dotted(path):
            return "."
        depth = max((depth for depth in range(len(path)) if path[:depth] in parents), default=0)
        return dotted(path[: depth + 1]).partition("/")[0]

    return key_of


def _walk_steps(job: Job, report: Inspection, errors: _Errors, *, wants_layout: bool) -> Iterator[Weights]:
    """Take a conversion's steps, and list the tensors at each stage: the last that is reached stays in the report."""
    options = job.options
    weights = select_subtree(job)
    report.key = weights.selection.key
    _list(report, weights.tensors)
    weights = steps.advance(weights, job, through=find_flat_parameters)
    units = weights.units.values()
    report.units = [UnitInfo(unit.path, str(unit.flat.dtype), unit.flat.numel, unit.shards) for unit in units]
    _list(report, weights.tensors)
    if units:  # Fragments beside the units repeat what is in them.
        report.parameters = sum(unit.flat.numel for unit in units)
    if errors.faults:
        return
    yield (weights := steps.advance(weights, job, through=with_config))
    if units and not (options.model or options.layout or wants_layout):
        spot_check(unit.flat for unit in units)
        report.not_checked.append("whether a layout fits the flat parameters (pass --model or --layout)")
        return
    yield (stored := steps.advance(weights, job, through=watch_stored))
    _list(report, stored.tensors)
    # An adapter that cannot be merged is no damage, and the message names the option that converts it.
    weights = replace(stored, kind=Kind.PEFT_STATE)
    with errors.recorded((AmbiguousError, UnsupportedError, SourceError)):
        weights = steps.advance(stored, job, through=apply_lora)
    weights = steps.advance(weights, job, through=recognise_names)
    report.trainer = _trainer(weights, job)
    yield (result := steps.advance(weights, job, skip=(drop_tied_copies, confirm_lora, watch_result)))
    report.verdict = str(result.verdict)
    aliases = [name for kept, names in tied_groups(result).items() if kept in result.tensors for name in names]
    if options.rename:
        _list(report, result.tensors, aliases)
    else:
        _list(
            report, _as_stored(result, stored, job), [origin for name in aliases for origin in result.origins_of(name)]
        )


def _trainer(weights: Weights, job: Job) -> str | None:
    """The one that ran the job, and the one whose names or files it used."""
    engine = "DeepSpeed" if job.checkpoint.format.startswith("deepspeed") else None
    engine = engine if weights.naming is PUBLISHED else weights.naming.name
    return " with ".join(dict.fromkeys(filter(None, (job.saved_by, engine)))) or None


def _as_stored(result: Weights, stored: Weights, job: Job) -> Tensors:
    """The stored tensors that the user has selected, each in the dtype that it will be written in."""
    dtypes = {origin: tensor.dtype for name, tensor in result.tensors.items() for origin in result.origins_of(name)}
    listed = {}
    for name, tensor in stored.tensors.items():
        if name in dtypes or not job.options.selects:
            is_cast = job.options.dtype is not None and dtypes.get(name) is job.options.dtype and tensor.dtype.castable
            listed[name] = Cast(tensor, dtypes[name]) if is_cast else tensor
    return listed


def _list(report: Inspection, tensors: Tensors, aliases: Collection[str] = ()) -> None:
    """The totals count a tied tensor once: it has one storage, or its further names are among `aliases`."""
    report.tensors = [
        TensorInfo(
            name,
            str(t.dtype),
            t.shape,
            t.nbytes,
            len(t.pieces) if isinstance(t, Assembled) else 1,
            not isinstance(t, Unreadable),
        )
        for name, t in tensors.items()
    ]
    dtypes: Counter[str] = Counter()
    distinct = {storage_key(tensor): tensor for name, tensor in tensors.items() if name not in aliases}.values()
    for tensor in distinct:
        dtypes[str(tensor.dtype)] += tensor.numel
    report.dtypes, report.parameters = dict(dtypes.most_common()), dtypes.total()
    report.bytes = sum(tensor.nbytes for tensor in distinct)


def _not_checked(job: Job, report: Inspection) -> list[str]:
    items = ["values and CRCs (`fsdpconv check` reads them)", *report.not_checked]
    nodes = list(reachable(job.checkpoint.tensors.values()))
    if any(isinstance(node, Copies) for node in nodes):
        items.append("replicas, beyond their stored CRCs")
    if job.open_files.has_remote or any(node.block_hint() == WHOLE for node in nodes):
        items.append("the headers of remote or compressed chunks")
    if sum(subtree.tensors > 0 for subtree in report.subtrees) > 1:
        items.append("chunk headers outside the weights")
    if job.checkpoint.shapes_inferred:
        items.append("a lost last rank, which only a config reveals")
    return items


def _save_layout(weights: Weights, job: Job, target: PathLike) -> None:
    layout = weights.layout or model_layout(weights, job)
    if weights.units and not weights.layout:  # They could not be cut, which is what the file is to put right.
        try:
            layout = in_flat_order(layout, weights, job)
        except AmbiguousError:
            job.notes.report(
                Code.TRUSTED_LAYOUT,
                f"{target} has the order of the installed transformers. Make sure that it is the trained one.",
            )
    path = local_output(target)
    with disk.writing(target):
        if path.exists() and path.read_bytes() != layout.to_json():
            raise OutputError(
                f"{os.fspath(target)} already exists, and may hold your corrections. Remove it, or name a new file."
            )
        if not path.exists():
            path.write_bytes(layout.to_json())
    job.notes.tell(f"Wrote the layout of {len(layout.entries):,} tensors to {os.fspath(target)}.")


def _command(paths: list[str], weights: Weights | None, job: Job, report: Inspection) -> str:
    options = job.options
    words = ["fsdpconv", "to-safetensors", *paths, "OUT", *options.as_words()]
    if report.key is None:
        words += ["--key", "KEY"]
    if weights and weights.kind is not Kind.TRAINING_STATE and not (weights.config or options.model or options.layout):
        words += ["--model", named_base(job.folders) or "BASE_MODEL"]
    if weights and weights.lora and not weights.lora.settings.origin:
        words += ["--lora-alpha", "ALPHA"]
    locations = (*paths, options.model, options.tokenizer, options.layout, options.lora_config)
    if any(each and Location(each).secret != each for each in locations):
        job.notes.tell("The command shows each URL without its password and query. Put them back before you run it.")
    return shlex.join(words)
