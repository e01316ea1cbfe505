"""to-torch."""

import os
import time
from pathlib import Path
from typing import Any, Unpack

from fsdpconv.api.conversion import Conversion, WrittenFile, summarise
from fsdpconv.api.options import ReadOptions, Sources, local_output, parse_options
from fsdpconv.api.prepare import prepare, with_dtype
from fsdpconv.api.source import Source
from fsdpconv.containers.unpickler import kind_of
from fsdpconv.errors import OutputError
from fsdpconv.notes import Notes
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.readers.checkpoint import KeyPath, Position, dotted
from fsdpconv.readers.series.file_names import names_a_rank
from fsdpconv.storage.open_files import OpenFiles, PathLike
from fsdpconv.tensors.dtypes import BY_TORCH
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.text import some
from fsdpconv.transforms.casting import warn_of_overflow
from fsdpconv.writers import disk
from fsdpconv.writers.destination import refuse_reading
from fsdpconv.writers.torch_file import write_torch_file


def to_torch(
    src: Sources,
    out: PathLike,
    *,
    dry_run: bool = False,
    overwrite: bool = False,
    fsync: bool = False,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> Conversion:
    """Write one file that `torch.load(weights_only=True)` opens, as `fsdpconv to-torch` does."""
    started, options, notes, path = time.monotonic(), parse_options(reading), Notes(), local_output(out)
    with OpenFiles() as open_files:
        _refuse_occupied(path, out, overwrite, open_files)
        source = Source(src, options, open_files, notes)
        tensors = with_dtype(prepare(source).tensors, source)
        tree = _nested(tensors, source) if source.selection.is_training_state else tensors
        size = sum(tensor.nbytes for tensor in tensors.values())
        with disk.writing(out):
            refuse_reading([path], open_files)
            disk.require_space(path, size)
            if not dry_run:
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary = disk.temporary_name(path.with_name(f".{path.name[:60]}"))
                try:
                    write_torch_file(tree, temporary, ThreadPool(1, progress))
                    open_files.require_unchanged()
                    if fsync:
                        disk.flush(temporary)
                    _refuse_occupied(path, out, overwrite, open_files)
                    os.replace(temporary, path)
                finally:
                    temporary.unlink(missing_ok=True)
                if fsync:
                    disk.flush(path.parent)
    warn_of_overflow(tensors, notes)
    files = [WrittenFile(path.name, size if dry_run else path.stat().st_size, len(tensors))]
    return summarise(source, out, tensors, files, started, dry_run=dry_run)


def _refuse_occupied(path: Path, label: PathLike, overwrite: bool, open_files: OpenFiles) -> None:
    if path.is_dir():
        raise OutputError(f"OUT is {label}, which is a folder. Name a file last, such as model.pt.")
    if path.exists() and (names_a_rank(open_files.place(path)) or path.name.endswith((".distcp", ".metadata"))):
        raise OutputError(f"OUT is {label}, a file of a sharded checkpoint. Did you forget OUT? Name a new file last.")
    if path.exists() and not (overwrite and path.is_file()):
        raise OutputError(f"{label} already exists. Pass --overwrite to replace it, or name a new file.")


def _nested(tensors: Tensors, source: Source) -> Any:
    """The sub-tree as it was saved, with its other values."""
    paths = {dotted(path): path for path in source.selection.tensors}
    foreign: list[str] = []
    leaves: dict[KeyPath, Any] = {paths.get(name, (name,)): tensor for name, tensor in tensors.items()}
    for path, value in source.selection.values.items():
        leaves[path] = _loadable(value.load(), dotted(path), foreign)
    if foreign:
        source.notes.warn(f"Wrote None for objects that weights_only=True cannot load: {some(foreign)}.")
    if () in leaves:
        return leaves[()]
    root: dict[Any, Any] = {}
    for path, leaf in leaves.items():
        node = root
        for step in path[:-1]:
            node = node.setdefault(step, {})
        node[path[-1]] = leaf
    return _with_lists(root)


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(isinstance(key, Position) for key in node):
        return [_with_lists(node[key]) for key in sorted(node)]
    return {int(key) if isinstance(key, Position) else key: _with_lists(item) for key, item in node.items()}


def _loadable(value: Any, name: str, foreign: list[str]) -> Any:
    if isinstance(value, dict):
        return {_loadable(key, name, foreign): _loadable(item, name, foreign) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return type(value)(_loadable(item, name, foreign) for item in value)
    if value is None or isinstance(value, LazyTensor | int | float | str | bytes):
        return value
    if isinstance(value, type) and kind_of(value) in BY_TORCH:
        return BY_TORCH[kind_of(value)]
    foreign.append(f"{name} ({kind_of(value) or type(value).__name__})")
    return None
