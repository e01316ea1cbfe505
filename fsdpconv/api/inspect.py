"""inspect."""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Unpack

from fsdpconv.api.arguments import local_output
from fsdpconv.api.inspection import Inspection, OptimizerInfo, StepInfo, SubtreeInfo, TensorInfo, UnitInfo
from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError, Error, OutputError, SourceError, UnsupportedError, UsageError
from fsdpconv.flat.units import is_flat
from fsdpconv.job import Job, open_job, open_step
from fsdpconv.locations import Location, PathLike
from fsdpconv.lora.apply import holds_lora
from fsdpconv.model.base_hints import named_base
from fsdpconv.names.naming import PUBLISHED
from fsdpconv.names.recognition import saved_by
from fsdpconv.notes import Notes
from fsdpconv.options import Options, ReadOptions, Sources, parse_options, source_list
from fsdpconv.pipeline.damage.integrity import UnrelatedCopiesError
from fsdpconv.pipeline.finish import finish
from fsdpconv.pipeline.read import in_flat_order, model_layout, read, read_config
from fsdpconv.pipeline.resolve import resolve, trainer_naming
from fsdpconv.pipeline.results import Result
from fsdpconv.pipeline.ties import tied_groups
from fsdpconv.pipeline.validate import report_other_damage, validate
from fsdpconv.problems import Problem
from fsdpconv.quantization.methods import method_of
from fsdpconv.readers.checkpoint import Checkpoint, KeyPath, dotted
from fsdpconv.readers.finding.steps import Run, State
from fsdpconv.readers.subtrees import weight_groups
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.assembled import Assembled
from fsdpconv.tensors.computed import Cast
from fsdpconv.tensors.copies import Copies, copies_of
from fsdpconv.tensors.lazy import WHOLE, Deferred, Tensors, Unreadable, reachable, spot_check
from fsdpconv.tensors.stored import storage_key
from fsdpconv.training.optimizer.finding import find_optimizer
from fsdpconv.weights import Kind, Weights
from fsdpconv.writers.sinks.local import disk

_MOST_PROBLEMS = 20
# The other refusals are of checkpoints that may be sound, under another config or with another tokenizer.
_DAMAGE = (Code.SHAPE, Code.REPLICAS, Code.MIXED_SAVES, Code.MASTER_WEIGHTS)


def inspect(src: Sources, *, save_layout: PathLike | None = None, **reading: Unpack[ReadOptions]) -> Inspection:
    """Describe a checkpoint without reading its weights. Damage is in the result, unless nothing opens at all."""
    options = parse_options(reading)
    if options.step != "all":
        with OpenFiles() as files:
            return _inspect(open_job(src, options, files, _notes(options)), source_list(src), save_layout)
    if save_layout is not None:
        raise UsageError("--save-layout is for one step. Choose it with --step latest or --step N.")
    return _inspect_run(source_list(src), options)


def _inspect_run(sources: list[str], options: Options) -> Inspection:
    run = Run.at(sources, options.key)
    run.require_steps()
    rows: list[StepInfo] = []
    codes: list[str] = []
    latest, refused = None, set()
    run.tell_of_others(notes := Notes(options.policy))
    for step, (state, reason) in run.newest_first():
        report = None
        with OpenFiles() as files:
            row = StepInfo(step.number, str(run.places(step, files)[0]), state.value, problem=reason or None)
            try:
                if state is State.WHOLE:
                    report = _inspect(
                        open_step(run, step, options, files, _notes(options, latest is not None)), sources
                    )
            except Error as error:
                row = replace(row, problem=str(error))
        if report:
            row = replace(
                row, format=report.format, ranks=report.ranks, parameters=report.parameters, bytes=report.bytes
            )
            if not report.ok:
                row = replace(
                    row, state=State.DAMAGED.value if report.damaged else row.state, problem=report.problems[0]
                )
                codes += report.codes
                refused.add(row.step)
            latest = latest or (report if report.ok else None)
        rows.insert(0, row)
    problems = [
        f"{row.source}: {row.problem}" for row in rows if row.step in refused or row.state == State.DAMAGED.value
    ]
    is_damaged = any(row.state == State.DAMAGED.value for row in rows)
    problems += [str(problem.refusal) for problem in notes.decision.refused]
    summary = latest or Inspection(str(sources[0]), "", 0, None, [])
    summary.notes, summary.warnings = notes.decisions + summary.notes, notes.warnings + summary.warnings
    return replace(
        summary,
        source=str(sources[0]),
        steps=rows,
        problems=problems,
        ok=not problems,
        damaged=is_damaged,
        codes=list(dict.fromkeys([*codes, *notes.decision.codes, *summary.codes])),
    )


def _notes(options: Options, quiet: bool = False) -> Notes:
    """Where there is no config, the command that is suggested names --model. That needs no warning besides."""
    return Notes(options.policy, quiet, unspoken=(Code.NO_CONFIG, Code.NO_TOKENIZER))


def _inspect(job: Job, sources: list[str], save_layout: PathLike | None = None) -> Inspection:
    job = replace(job, reads_weights=False)
    checkpoint, notes, options = job.checkpoint, job.notes, job.options
    report = Inspection(
        str(job.candidate), checkpoint.format, checkpoint.files, checkpoint.ranks, _subtrees(checkpoint)
    )
    faults: list[Error] = list(checkpoint.problems)
    questions: list[Error] = []
    placeholders: list[str] = []

    # A conversion's stages, as far as they go. Each lists the tensors anew, so the report has the last list.
    open_question: tuple[type[Error], ...] = (AmbiguousError,)
    try:
        report.key = job.selection.key
        _list(report, job.selection.named())
        _list(report, job.stored_tensors)
        if units := job.flat_units.values():
            report.units = [UnitInfo(unit.path, str(unit.flat.dtype), unit.flat.numel, unit.shards) for unit in units]
            report.parameters = sum(unit.flat.numel for unit in units)  # Fragments beside them repeat their values.
        if not (faults or job.selection.is_training_state or read_config(job) or options.model or options.layout):
            placeholders += ["--model", named_base(job.folders) or "BASE_MODEL"]
        if units and not (faults or options.model or options.layout or save_layout):
            spot_check(unit.flat for unit in units)
            report.not_checked.append("whether a layout fits the flat parameters (pass --model or --layout)")
        elif not faults:
            stored = read(job)
            _list(report, stored.tensors)
            report.trainer, report.quantization = _trainer(stored, job), _quantization(stored)
            if holds_lora(stored.tensors):  # One that cannot be merged is no damage, and converts in another way.
                open_question += (UnsupportedError, SourceError)
            weights, resolved = resolve(stored, job)
            open_question = (AmbiguousError,)
            if resolved.lora and not resolved.lora.settings.origin:
                placeholders += ["--lora-alpha", "ALPHA"]
            summary = validate(weights, resolved, job)
            result = finish(weights, resolved, summary, job)
            report.verdict, report.loads = str(summary), summary.loads
            _list_result(report, result, stored, job)
            report.optimizer = None if notes.quiet else _optimizer(result, job)  # Of a run, only the latest step's.
    except Error as error:
        is_question = isinstance(error, open_question) and not isinstance(error, UnrelatedCopiesError)
        (questions if is_question else faults).append(error)

    damage = _damage_in(checkpoint)
    if faults or questions:
        faults = [*damage, *faults]
    elif damage:  # It lies in what a conversion does not read, such as the optimizer's state.
        report_other_damage(damage[0], notes)
    report.not_checked = _not_checked(job, report)
    if save_layout is not None:
        _save_layout(job, save_layout)

    notes.add(map(Problem.of, faults))
    decision = notes.decision
    report.problems, report.needs = [str(problem.refusal) for problem in decision.refused], list(map(str, questions))
    report.ok, report.loads = not decision.refused, decision.loads(report.loads)
    is_broken = any(isinstance(error, DamagedError | UnrelatedCopiesError) for error in faults)
    report.damaged = is_broken or any(problem.code in _DAMAGE for problem in decision.refused)
    report.codes = list(dict.fromkeys([*decision.codes, *(error.code.value for error in questions)]))
    if report.ok:
        key = ["--key", "KEY"] if report.key is None else []
        report.command = shlex.join(
            ["fsdpconv", "to-safetensors", *sources, "OUT", *options.as_words(), *key, *placeholders]
        )
        locations = (*sources, options.model, options.tokenizer, options.layout, options.lora_config)
        if any(each and Location(each).secret != each for each in locations):
            notes.tell("The command shows each URL without its password and query. Put them back before you run it.")
    report.notes, report.warnings = notes.decisions, notes.warnings
    return report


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


def _trainer(weights: Weights, job: Job) -> str | None:
    """The one that ran the job, and the one whose names or files it used."""
    naming = trainer_naming(weights.tensors, weights.config, job) if weights.kind is Kind.MODEL else PUBLISHED
    engine = "DeepSpeed" if job.checkpoint.format.startswith("deepspeed") else None
    runner = saved_by(job.saved_files)
    names = (runner and runner.name, engine if naming is PUBLISHED else naming.name)
    return " with ".join(dict.fromkeys(filter(None, names))) or None


def _quantization(weights: Weights) -> str | None:
    if weights.kind is not Kind.MODEL or not weights.quantized_modules():
        return None
    return method_of((weights.config and weights.config.quantization) or {})


def _optimizer(result: Result, job: Job) -> OptimizerInfo | None:
    if result.kind is Kind.TRAINING_STATE:
        return None
    try:
        if (found := find_optimizer(job)) is None:
            return None
        from fsdpconv.training.in_memory import in_memory
        from fsdpconv.training.optimizer.moving import moved

        return OptimizerInfo(True, moved(found, result, in_memory(result), job).description)
    except Error as error:
        return OptimizerInfo(False, str(error))


def _list_result(report: Inspection, result: Result, stored: Weights, job: Job) -> None:
    """The stored tensors that the user has selected, each in the dtype that it will be written in."""
    groups = tied_groups(result, result.resolved)
    aliases = [name for kept, names in groups.items() if kept in result.tensors for name in names]
    if job.options.rename:  # Then it is the new names that the user wants to see.
        _list(report, result.tensors, aliases)
        return
    dtypes = {origin: tensor.dtype for name, tensor in result.tensors.items() for origin in result.origins_of(name)}
    listed = {}
    for name, tensor in stored.tensors.items():
        if name in dtypes or not job.options.selects:
            is_cast = job.options.dtype is not None and dtypes.get(name) is job.options.dtype and tensor.dtype.castable
            listed[name] = Cast(tensor, dtypes[name]) if is_cast else tensor
    _list(report, listed, [origin for name in aliases for origin in result.origins_of(name)])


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


def _save_layout(job: Job, target: PathLike) -> None:
    config = read_config(job)
    layout = model_layout(config, job)
    if job.flat_units:
        try:
            layout = in_flat_order(layout, config, job)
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
