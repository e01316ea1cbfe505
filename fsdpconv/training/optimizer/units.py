"""FSDP1 steps on flat parameters, so `optimizer.state_dict()` has each rank's slice of a moment for each unit."""

from collections.abc import Mapping
from typing import NamedTuple

from fsdpconv.job import Job
from fsdpconv.pipeline.damage.summon import block_of
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.slices import join_slices
from fsdpconv.tensors.assembled import concatenate
from fsdpconv.tensors.copies import CopyKind, copies_of, one_or_copies
from fsdpconv.tensors.lazy import LazyTensor, Shape, Tensors
from fsdpconv.tensors.views import Slice
from fsdpconv.training.optimizer.numbers import assign
from fsdpconv.training.optimizer.saved import Key, Leaf, Saved


class _Unit(NamedTuple):
    size: int
    starts: dict[str, int]
    """Of each parameter in it."""


def by_parameter(saved: Saved, parameters: Tensors, checkpoint: Checkpoint, job: Job) -> Saved | None:
    """None if the moments are not those of units. `checkpoint` is the optimizer's."""
    units = _stored_units(parameters, job) if job.flat_units else _usual_units(parameters)
    # Under hybrid sharding, the first ranks hold all of a unit, and the others repeat them.
    for shards in (count for count in range(checkpoint.files, 0, -1) if checkpoint.files % count == 0):
        slices: Mapping[str, Shape] = {path: (-(-unit.size // shards),) for path, unit in units.items()}
        # Only stored units can be told to be frozen. Units that are a guess must all be there to bear it out.
        if (paths := assign(saved, slices)) and (job.flat_units or len(paths) == len(units)):
            return _cut(saved, {key: units[path] for key, path in paths.items()}, parameters, shards, checkpoint)
    return None


def _stored_units(parameters: Tensors, job: Job) -> dict[str, _Unit]:
    units = {unit.flat: _Unit(unit.flat.numel, {}) for unit in job.flat_units.values()}
    for name, tensor in parameters.items():
        if isinstance(tensor, Slice) and tensor.source in units:
            units[tensor.source].starts[name] = tensor.start
    return {name: units[unit.flat] for name, unit in job.flat_units.items()}


def _usual_units(parameters: Tensors) -> dict[str, _Unit]:
    """As verl and the Trainer wrap a model: a unit for each layer, and the root with all the rest."""
    units = {"": _Unit(0, {})}
    for name, tensor in parameters.items():
        path = "" if block_of(name) == name else block_of(name)
        size, starts = units.get(path) or _Unit(0, {})
        starts[name] = size
        units[path] = _Unit(size + tensor.numel, starts)
    return {path: unit for path, unit in units.items() if unit.size}


def _cut(saved: Saved, units: dict[Key, _Unit], parameters: Tensors, shards: int, checkpoint: Checkpoint) -> Saved:
    moments, steps = dict[Key, Tensors](), dict[Key, Leaf]()
    for key, own in saved.moments.items():
        flats = {field: _joined(f"{field} of unit {key}", each, shards, checkpoint) for field, each in own.items()}
        for name, start in units[key].starts.items():
            moments[name] = {field: Slice(flat, start, parameters[name].shape) for field, flat in flats.items()}
            steps |= {name: saved.steps[key]} if key in saved.steps else {}
    groups = [
        group._replace(members=[name for key in group.members for name in units[key].starts]) for group in saved.groups
    ]
    return Saved(groups, moments, steps)


def _joined(name: str, moment: LazyTensor, shards: int, checkpoint: Checkpoint) -> LazyTensor:
    whole = join_slices(name, moment, checkpoint)  # It proves that every rank has an equally long slice.
    if shards == len(slices := copies_of(moment)):
        return whole
    return concatenate(name, [(rank, one_or_copies(slices[rank::shards], CopyKind.REPLICAS)) for rank in range(shards)])
