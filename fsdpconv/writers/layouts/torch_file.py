"""One file for torch.load(weights_only=True). torch.save would want every tensor in memory at once."""

from typing import Any

from fsdpconv.codes import Code
from fsdpconv.containers.unpickler import kind_of
from fsdpconv.job import Job
from fsdpconv.pipeline.results import Result
from fsdpconv.readers.checkpoint import KeyPath, dotted, nested
from fsdpconv.tensors.dtypes import BY_TORCH
from fsdpconv.tensors.lazy import LazyTensor
from fsdpconv.text import some
from fsdpconv.weights import Kind
from fsdpconv.writers.layouts.pickling import torch_save
from fsdpconv.writers.plan import Plan, PlannedFile


def plan_torch_file(name: str, result: Result, job: Job) -> Plan:
    tree = _nested(result, job) if result.kind is Kind.TRAINING_STATE else result.tensors
    return Plan([PlannedFile(name, torch_save(tree), result.tensors, in_order=True)])


def _nested(result: Result, job: Job) -> Any:
    """The sub-tree as it was saved, with its other values."""
    paths = {dotted(path): path for path in job.selection.tensors}
    foreign: list[str] = []
    leaves: dict[KeyPath, Any] = {paths.get(name, (name,)): tensor for name, tensor in result.tensors.items()}
    for path, value in job.selection.values.items():
        leaves[path] = _loadable(value.load(), dotted(path), foreign)
    if foreign:
        job.notes.report(
            Code.OUTSIDE_MODEL, f"Wrote None for objects that weights_only=True cannot load: {some(foreign)}."
        )
    return nested(leaves)


def _loadable_key(key: Any, name: str, foreign: list[str]) -> Any:
    """weights_only=True knows no frozenset, and a set cannot be a key."""
    if isinstance(key, tuple):
        return tuple(_loadable_key(item, name, foreign) for item in key)
    if isinstance(key, frozenset):
        foreign.append(f"{name} (frozenset)")
        return None
    return _loadable(key, name, foreign)


def _loadable(value: Any, name: str, foreign: list[str]) -> Any:
    if isinstance(value, dict):
        return {_loadable_key(key, name, foreign): _loadable(item, name, foreign) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return {_loadable_key(item, name, foreign) for item in value}
    if isinstance(value, list | tuple):
        return type(value)(_loadable(item, name, foreign) for item in value)
    if value is None or isinstance(value, LazyTensor | int | float | str | bytes):
        return value
    if isinstance(value, type) and kind_of(value) in BY_TORCH:
        return BY_TORCH[kind_of(value)]
    foreign.append(f"{name} ({kind_of(value) or type(value).__name__})")
    return None
