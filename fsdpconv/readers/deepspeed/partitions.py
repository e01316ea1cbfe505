"""The trained parameters, which ZeRO keeps in fp32 as flat partitions in the optimizer's files."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from fsdpconv.codes import Code
from fsdpconv.containers.torch_tensors import is_tensor, naturals
from fsdpconv.errors import DamagedError
from fsdpconv.readers.deepspeed.files import StateFile, TagFolder, unsupported
from fsdpconv.storage.base import Place
from fsdpconv.tensors import views
from fsdpconv.tensors.assembled import Assembled, Shares, concatenate
from fsdpconv.tensors.computed import Cast, item
from fsdpconv.tensors.lazy import LazyTensor, Shape, Tensors
from fsdpconv.tensors.stored import Stored
from fsdpconv.text import rank_list

_SAMPLE = 256

Groups = list[dict[str, Shape]]
"""For each flat tensor, the parameters in it, in order."""


class Partition(NamedTuple):
    """What one rank's optimizer file holds. `moments.py` reads the rest."""

    flats: list[LazyTensor]
    world: int
    is_stage_3: bool
    gaps: list[Shape] | None
    """For each group, the elements that follow each parameter."""
    padding: Shape
    """For each group, the elements that this rank has after the last parameter."""
    step: float | None


def shapes_of(groups: Any) -> Groups:
    listed = [groups] if isinstance(groups, dict) else groups
    return [{str.__str__(name): naturals(shape) for name, shape in group.items()} for group in listed]


def read_partition(place: Place) -> Partition:
    return partition_in(StateFile(place))


def inner_optimizer(file: StateFile) -> Any:
    """The state dict of the optimizer that ZeRO wraps, whose parameters are the flat tensors."""
    state = file.fields["optimizer_state_dict"]
    return state.get("optimizer_state_dict") or state.get("base_optimizer_state")


def partition_in(file: StateFile) -> Partition:
    place, state = file.place, file.fields["optimizer_state_dict"]
    if state.get("ds_zero_partition_groups"):
        raise unsupported(place, "expert parallelism (AutoEP) at ZeRO stage 3")
    is_stage_3 = "fp32_flat_groups" in state
    records = state["fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"]
    if not all(map(is_tensor, records)):
        raise unsupported(place, "its weights offloaded to NVMe")
    counts = state["partition_count"]
    counts = naturals(counts if isinstance(counts, list) else [counts])
    if len(set(counts)) > 1:
        raise unsupported(place, "expert parallelism")
    gaps = state.get("param_alignment_paddings")
    return Partition(
        [file.tensor(record, "A partition of the weights") for record in records],
        counts[0],
        is_stage_3,
        gaps and [tuple(naturals([gap])[0] for gap in group) for group in gaps],
        tuple(naturals([count])[0] for count in state.get("group_paddings") or ()),
        _step(file, inner_optimizer(file)),
    )


def _step(file: StateFile, inner: Any) -> float | None:
    """The files have no step of their own, but most optimizers count theirs."""
    if not isinstance(inner, dict):
        return None
    for entry in (*inner.get("state", {}).values(), *inner.get("param_groups", ())):
        step = entry.get("step")
        if is_tensor(step):
            return item(file.tensor(step, "step"))
        if type(step) in (int, float):
            return float(step)
    return None


def require_one_step(partitions: Sequence[Partition], folder: TagFolder) -> None:
    steps = {rank: each.step for rank, each in enumerate(partitions) if each.step is not None}
    first = min(steps, default=0)
    if others := [rank for rank, step in steps.items() if step != steps[first]]:
        raise DamagedError(
            f"The optim_states files in {folder.candidate} are from different steps: rank {first} is at step "
            f"{steps[first]:g}, and {rank_list(others)} at step {steps[others[0]]:g}. The job probably died while "
            "overwriting them; use a tag whose files are all from one step.",
            Code.MIXED_RANKS,
        )


def compare_ranks(masters: Tensors, working: Tensors) -> tuple[set[int], set[int]]:
    """The ranks whose fp32 weights are, and are not, what the model file has in 16 bits. For stages 1 and 2.

    A few values are compared in the first and the last parameter of each rank's stretch of each group.
    """
    samples: dict[tuple[int, LazyTensor], list[tuple[str, int, int]]] = defaultdict(list)
    for name, master in masters.items():
        copy = working.get(name)
        if isinstance(master, views.Slice) and isinstance(master.source, Assembled) and isinstance(copy, Stored):
            for (first,), stretch, rank in master.source.pieces if copy.numel == master.numel else ():
                start, stop = max(first - master.start, 0), min(first + stretch.numel - master.start, master.numel)
                if start < stop:
                    samples[rank or 0, stretch].append((name, start, min(stop - start, _SAMPLE)))
    agreeing, others = set[int](), set[int]()
    for (rank, _), found in samples.items():
        agree = any(_are_close(masters[name], working[name], *span) for name, *span in (found[0], found[-1]))
        (agreeing if agree else others).add(rank)
    return agreeing - others, others


def _are_close(master: LazyTensor, copy: LazyTensor, start: int, count: int) -> bool:
    """To within one step of the copy's dtype, since optimizers round in several ways."""
    if copy.dtype.size != 2 or not master.dtype.castable or not copy.dtype.castable:
        return True
    rounded = (master if master.dtype is copy.dtype else Cast(master, copy.dtype)).read(start, count)
    pairs = zip(memoryview(rounded).cast("H"), memoryview(copy.read(start, count)).cast("H"), strict=True)
    return all(abs(one - other) <= 1 for one, other in pairs)


def cut(groups: Groups, partitions: Sequence[Partition], where: object) -> Tensors:
    if any(len(each.flats) != len(groups) for each in partitions):
        raise _mismatch(where, "they have another number of parameter groups")
    cut_group = _cut_each_rank if partitions[0].is_stage_3 else _cut_joined
    tensors: Tensors = {}
    for number, shapes in enumerate(groups):
        for each in partitions:
            each.flats[number].spot_check()
        tensors |= cut_group(shapes, partitions, number, where)
    return tensors


def _mismatch(where: object, detail: str) -> DamagedError:
    return DamagedError(
        f"The optim_states files in {where} do not fit the param_shapes of its model_states: {detail}. They are from "
        "different runs, or the weights were offloaded to NVMe."
    )


def _cut_joined(shapes: dict[str, Shape], partitions: Sequence[Partition], group: int, where: object) -> Tensors:
    """Stages 1 and 2: the parameters lie end to end in a flat tensor, of which each rank has one stretch."""
    flat = concatenate("A group of parameters", [(rank, each.flats[group]) for rank, each in enumerate(partitions)])
    gaps = partitions[0].gaps[group] if partitions[0].gaps else (0,) * len(shapes)
    needed = sum(map(math.prod, shapes.values())) + sum(gaps)
    # Old releases align the end for NCCL, and do not say so.
    padding = sum(sum(each.padding[group : group + 1]) for each in partitions) + 2 * len(partitions)
    if not needed - sum(gaps[-1:]) <= flat.numel <= needed + padding:
        raise _mismatch(where, f"group {group} has {flat.numel:,} elements, where {needed:,} are needed")
    tensors: Tensors = {}
    position = 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        tensors[name] = views.Slice(flat, position, shape)
        position += math.prod(shape) + gap
    return tensors


def _cut_each_rank(shapes: dict[str, Shape], partitions: Sequence[Partition], group: int, where: object) -> Tensors:
    """Stage 3: each rank has an equal share of every parameter, which is padded to make that so."""
    flats, world = [each.flats[group] for each in partitions], len(partitions)
    shares = [-(-math.prod(shape) // world) for shape in shapes.values()]
    if any((flat.numel, flat.dtype) != (sum(shares), flats[0].dtype) for flat in flats):
        raise _mismatch(where, f"group {group} has not {sum(shares):,} elements of one dtype on every rank")
    tensors: Tensors = {}
    position = 0
    for (name, shape), share in zip(shapes.items(), shares, strict=True):
        tensors[name] = views.Slice(Shares(flats, position, share) if share else flats[0], 0, shape)
        position += share
    return tensors


def joined(name: str, shape: Shape, shares: Sequence[LazyTensor]) -> LazyTensor:
    """A frozen parameter, from each rank's fragment of it."""
    first = shares[0]
    if first.numel and all((each.dtype, each.shape) == (first.dtype, (first.numel,)) for each in shares):
        return views.Slice(Shares(shares, 0, first.numel), 0, shape)
    return views.Slice(concatenate(name, list(enumerate(shares))), 0, shape)
