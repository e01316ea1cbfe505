"""inspect."""

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Unpack

from fsdpconv.api.options import Options, ReadOptions, Sources, local_output, parse_options, source_list
from fsdpconv.api.prepare import prepare, with_dtype
from fsdpconv.api.source import Source
from fsdpconv.checks.integrity import UnrelatedCopiesError
from fsdpconv.errors import AmbiguousError, DamagedError, Error, OutputError
from fsdpconv.flat.layout import FlatLayout
from fsdpconv.flat.units import is_flat
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import KeyPath, dotted
from fsdpconv.readers.subtrees import weight_groups
from fsdpconv.storage.open_files import OpenFiles, PathLike
from fsdpconv.tensors.assembled import Assembled
from fsdpconv.tensors.copies import Copies, copies_of
from fsdpconv.tensors.lazy import WHOLE, Tensors, Unreadable, reachable, spot_check
from fsdpconv.transforms.lora.settings import find_settings
from fsdpconv.writers import disk

_MOST_PROBLEMS = 20


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    pieces: int
    readable: bool


@dataclass(frozen=True)
class SubtreeInfo:
    key: str
    tensors: int
    bytes: int
    values: int


@dataclass(frozen=True)
class UnitInfo:
    """An FSDP1 unit: one flat parameter."""

    path: str
    dtype: str
    elements: int
    shards: int


@dataclass
class Inspection:
    source: str
    format: str
    files: int
    ranks: int | None
    subtrees: list[SubtreeInfo]
    key: str | None = None
    """Where the weights are; None if that is not settled."""
    parameters: int = 0
    bytes: int = 0
    dtypes: dict[str, int] = field(default_factory=dict)
    """Parameters of each dtype."""
    tensors: list[TensorInfo] = field(default_factory=list)
    units: list[UnitInfo] = field(default_factory=list)
    ok: bool = True
    problems: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    """What a conversion would ask for, of a checkpoint that may well be sound."""
    not_checked: list[str] = field(default_factory=list)
    command: str | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def inspect(src: Sources, *, save_layout: PathLike | None = None, **reading: Unpack[ReadOptions]) -> Inspection:
    """Describe a checkpoint without reading its weights. Damage is in the result, unless nothing opens at all."""
    options, notes = parse_options(reading), Notes()
    with OpenFiles() as open_files:
        source = Source(src, options, open_files, notes)
        checkpoint = source.checkpoint
        report = Inspection(
            str(source.candidate), checkpoint.format, checkpoint.files, checkpoint.ranks, _subtrees(source)
        )
        report.notes, report.warnings = notes.decisions, notes.warnings
        _find_damage(source, report)
        with _recorded(report):
            _describe_weights(source, report, wants_layout=save_layout is not None)
        report.not_checked = _not_checked(source, report)
        if save_layout is not None:
            _save_layout(source, save_layout)
        report.ok = not report.problems
        report.command = _command(source_list(src), options, source, report) if report.ok else None
    return report


@contextmanager
def _recorded(report: Inspection) -> Iterator[None]:
    try:
        yield
    except Error as error:
        is_question = isinstance(error, AmbiguousError) and not isinstance(error, UnrelatedCopiesError)
        messages = report.needs if is_question else report.problems
        if str(error) not in messages and len(messages) < _MOST_PROBLEMS:
            messages.append(str(error))


def _find_damage(source: Source, report: Inspection) -> None:
    """In every sub-tree. Tensors with one cause, such as a missing file, share one error."""
    faults = dict.fromkeys(map(str, source.checkpoint.problems + source.checkpoint.partial_damage))
    report.problems = list(faults)[:_MOST_PROBLEMS]
    if not report.problems:
        for tensor in source.checkpoint.tensors.values():
            if isinstance(tensor, Unreadable) and isinstance(tensor.error, DamagedError):
                with _recorded(report):
                    tensor.spot_check()


def _subtrees(source: Source) -> list[SubtreeInfo]:
    checkpoint = source.checkpoint
    groups = weight_groups(checkpoint)
    roots = {path: root for root, paths in groups.items() for path in paths}
    parents = {root[:-1] for root in groups if root}

    def key_of(path: KeyPath) -> str:
        """Beside the weights, at their depth."""
        if path in roots or (path[:-1] and path[:-1] in groups):
            return dotted(roots.get(path, path[:-1])) or "."
        depth = max(n for n in range(len(path) or 1) if not n or path[:n] in parents)
        return dotted(path[: depth + 1]).partition("/")[0] if len(path) > 1 or "." not in dotted(path) else "."

    sizes: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
    for path, tensor in checkpoint.tensors.items():
        counts = sizes[key_of(path)]
        counts[0] += 1
        counts[1] += tensor.nbytes * (len(copies_of(tensor)) if is_flat(dotted(path[-1:])) else 1)
    for path in checkpoint.values:
        sizes[key_of(path) or "."][2] += 1
    return [SubtreeInfo(key, *counts) for key, counts in sizes.items()]


def _describe_weights(source: Source, report: Inspection, *, wants_layout: bool) -> None:
    report.key = source.selection.key
    _list(report, source.selection.named())
    report.units = [UnitInfo(u.path, str(u.flat.dtype), u.flat.numel, u.shards) for u in source.units.values()]
    _list(report, {name: unit.flat for name, unit in source.units.items()} | source.beside_units)
    if source.units:
        # Fragments beside the units repeat what is in them.
        report.parameters = sum(unit.elements for unit in report.units)
    if report.problems:
        return
    if source.units and not (source.options.model or source.options.layout or wants_layout):
        spot_check(unit.flat for unit in source.units.values())
        report.not_checked.append("whether a layout fits the flat parameters (pass --model or --layout)")
        return
    _list(report, source.tensors)
    options = source.options
    source.options = replace(options, lora="keep", lora_alpha=None, lora_config=None)  # A merge would read weights.
    tensors = with_dtype(prepare(source, read_replicas=False).tensors, source)
    if options.include or options.exclude or options.rename or options.dtype:
        _list(report, tensors)


def _list(report: Inspection, tensors: Tensors) -> None:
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
    for tensor in tensors.values():
        dtypes[str(tensor.dtype)] += tensor.numel
    report.dtypes, report.parameters = dict(dtypes.most_common()), dtypes.total()
    report.bytes = sum(tensor.nbytes for tensor in tensors.values())


def _not_checked(source: Source, report: Inspection) -> list[str]:
    items = ["values and CRCs (`fsdpconv check` reads them)", *report.not_checked]
    parts = list(reachable(source.checkpoint.tensors.values()))
    if any(isinstance(part, Copies) for part in parts):
        items.append("replicas, beyond their stored CRCs")
    if source.open_files.has_remote or any(part.block_hint() == WHOLE for part in parts):
        items.append("the headers of remote or compressed chunks")
    if sum(subtree.tensors > 0 for subtree in report.subtrees) > 1:
        items.append("chunk headers outside the weights")
    if source.checkpoint.shapes_inferred:
        items.append("a lost last rank, which only a config reveals")
    return items


def _save_layout(source: Source, target: PathLike) -> None:
    layout = source.layout
    try:
        layout = FlatLayout(source.ordered_entries(), layout.origin) if source.units else layout
    except AmbiguousError:
        source.notes.warn(
            f"{target} has the order of the installed transformers. Make sure that it is the trained one."
        )
    path = local_output(target)
    with disk.writing(target):
        if path.exists() and path.read_bytes() != layout.to_json():
            raise OutputError(
                f"{os.fspath(target)} already exists, and may hold your corrections. Remove it, or name a new file."
            )
        if not path.exists():
            path.write_bytes(layout.to_json())
    source.notes.tell(f"Wrote the layout of {len(layout.entries):,} tensors to {os.fspath(target)}.")


def _command(paths: list[str], options: Options, source: Source, report: Inspection) -> str:
    words = ["fsdpconv", "to-safetensors", *paths, "OUT"]
    for name, value in vars(options).items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value and value not in ("hub", "auto"):
            words += [word for item in (value if isinstance(value, tuple) else [value]) for word in (flag, str(item))]
    if report.key is None:
        return shlex.join([*words, "--key", "KEY"])
    if not source.selection.is_training_state and source.config is None and not (options.model or options.layout):
        words += ["--model", "BASE_MODEL"]
    has_lora = any(".lora_" in tensor.name for tensor in report.tensors) and options.lora != "keep"
    if has_lora and find_settings(source.folders, None, options.lora_alpha).origin == "" and not options.lora_config:
        words += ["--lora-alpha", "ALPHA"]
    return shlex.join(words)
