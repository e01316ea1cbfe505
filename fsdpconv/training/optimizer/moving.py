"""Puts an optimizer's state under the names of the result, or refuses. Wrong moments would train on unnoticed."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError, Error, UnsupportedError, parsing
from fsdpconv.job import Job
from fsdpconv.model import roles
from fsdpconv.pipeline.damage.integrity import disagreements
from fsdpconv.pipeline.results import Result
from fsdpconv.storage.base import Place
from fsdpconv.tensors.computed import Constant, Zeros
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import LazyTensor, Tensors, built, spot_check
from fsdpconv.tensors.scanning import Scanned
from fsdpconv.text import plural, some
from fsdpconv.training.in_memory import InMemory
from fsdpconv.training.optimizer import units
from fsdpconv.training.optimizer.finding import Found, find_optimizer
from fsdpconv.training.optimizer.numbers import assign
from fsdpconv.training.optimizer.owners import Owners
from fsdpconv.training.optimizer.saved import Group, Key, Saved, agreed, read_saved
from fsdpconv.weights import Kind

_SAMPLED_ROWS = 64
_SHOWN_SETTINGS = ("lr", "weight_decay", "betas", "eps")


@dataclass
class Optimizer:
    home: Place
    """The folder of its step."""
    versions: tuple[str, ...]
    """Of its files."""
    groups: list[dict[str, Any]] = field(default_factory=list)
    states: dict[str, Tensors] = field(default_factory=dict)
    moments: dict[str, Scanned] = field(default_factory=dict)
    description: str = ""


@contextmanager
def refusing(job: Job) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(
            f"The optimizer's state that was saved with {job.candidate} cannot come along. {error} To write the "
            "weights alone, pass --no-optimizer.",
            error.code,
        ) from None


def move_optimizer(result: Result, model: InMemory, job: Job) -> Optimizer | None:
    with refusing(job):
        found = find_optimizer(job)
        return found and moved(found, result, model, job)


def moved(found: Found, result: Result, model: InMemory, job: Job) -> Optimizer:
    """For a job that reads no weights, it only works out that they can be moved, and their tensors are not for use."""
    if result.resolved.lora and result.kind is not Kind.PEFT_STATE:
        is_kept = result.resolved.lora.tensors.holds_base or job.checkpoint.ordered
        way = ", and fits only the tensors that --lora keep writes" * is_kept
        raise UnsupportedError(f"It is that of a LoRA adapter{way}.")
    saved = read_saved(found)
    if job.reads_weights:
        found.candidate.read(job.notes)  # Its files too may be a mix of two saves.
        saved = saved._replace(moments={k: {f: built(t) for f, t in own.items()} for k, own in saved.moments.items()})
        spot_check((moment for own in saved.moments.values() for moment in own.values()), small_chunks=False)
    owners = Owners(result, model, job)
    saved, names, assumption = _named(saved, owners, found, job)

    optimizer = Optimizer(found.home, tuple(sorted(repr(place.open().version) for place in found.candidate.files)))
    like = next(iter(saved.moments.values()))
    for group in saved.groups:
        members = []
        for key in group.members:
            if (home := owners.home_of(names[key])) is None:
                continue
            if (written := owners.names_in_optimizer.get(home, home)) in optimizer.states:
                raise AmbiguousError(f"It has two states for {home}, which is one parameter under several names.")
            members.append(written)
            shape, own = model.weights.tensors[home].shape, saved.moments.get(key)
            state: Tensors = {name: Zeros(moment.dtype, shape) for name, moment in like.items()}
            if own:
                scanned = {name: Scanned(owners.moved(names[key], home, moment), None) for name, moment in own.items()}
                optimizer.moments |= {f"{home}.{name}": moment for name, moment in scanned.items()}
                state = dict(scanned)
            step = _step(key, group, saved, found) if own and job.reads_weights else 0
            optimizer.states[written] = {"step": Constant(struct.pack("<f", step), F32, ()), **state}
        optimizer.groups.append(group.settings | {"params": members})
    for differing in disagreements(dict(optimizer.moments), read=job.reads_weights):
        raise DamagedError(
            f"{differing.name} differs between {differing.describe(found.checkpoint)}, and nothing says which part "
            "of the parameter each is for.",
            Code.MIXED_RANKS,
        )
    optimizer.description = _description(optimizer, found, model, owners, assumption)
    return optimizer


def _named(saved: Saved, owners: Owners, found: Found, job: Job) -> tuple[Saved, dict[Key, str], str]:
    """Gives the state by parameter, each key's trained name, and what was assumed in working that out."""
    keys = [key for group in saved.groups for key in group.members]
    if all(isinstance(key, str) for key in keys):
        return saved, {key: owners.trained_name(str(key)) for key in keys}, ""
    parameters = owners.parameters()
    if not job.flat_units and (names := assign(saved, {name: t.shape for name, t in parameters.items()})):
        if job.reads_weights:
            _refuse_swapped_head(saved, names)
        return saved, names, " It has no names, so each group was taken to list its parameters in the model's order."
    if cut := units.by_parameter(saved, parameters, found.checkpoint, job):
        wrapping = "" if job.flat_units else " Its flat moments fit a unit for each layer, and were cut by those."
        return cut, {key: str(key) for group in cut.groups for key in group.members}, wrapping
    raise AmbiguousError("It only numbers its parameters, and their shapes do not fit the model's.")


def _refuse_swapped_head(saved: Saved, names: dict[Key, str]) -> None:
    """A group that is written by hand may have the head first. Every row of a head gets gradients, but of an embedding
    only those of the tokens that were seen.
    """

    def unseen_in(table: LazyTensor) -> int:
        step = table.numel // table.shape[0] * -(-table.shape[0] // _SAMPLED_ROWS)
        return sum(not any(table.read(start, 1)) for start in range(0, table.numel, step))

    def unseen_rows(is_wanted: Callable[[str], bool]) -> list[int]:
        tables = [own["exp_avg_sq"] for key, own in saved.moments.items() if is_wanted(names[key])]
        return [unseen_in(table) for table in tables if table.numel]

    if len(saved.groups) > 1 and any(unseen_rows(roles.is_head)) and unseen_rows(roles.is_embedding) == [0]:
        raise AmbiguousError("It only numbers its parameters, and the head's moments look like the embedding's.")


def _step(key: Key, group: Group, saved: Saved, found: Found) -> float:
    """Apex counts in the group alone. Others leave a 0 there."""
    with parsing(found.candidate):
        step = agreed(saved.steps[key], "the step") if key in saved.steps else group.settings.get("step") or None
    if not isinstance(step, int | float) or not 0 <= step < 1 << 62:
        raise UnsupportedError(f"It does not say how many steps parameter {key} has taken.")
    return float(step)


def _description(optimizer: Optimizer, found: Found, model: InMemory, owners: Owners, assumption: str) -> str:
    lines = [
        f"{number}: {plural(len(group['params']), 'tensor')} ({some(group['params'], 1) or 'none'}), "
        + ", ".join(f"{name}={group[name]}" for name in _SHOWN_SETTINGS if name in group)
        for number, group in enumerate(optimizer.groups)
    ]
    frozen = [
        name
        for name, tensor in model.weights.tensors.items()
        if tensor.dtype.castable and not owners.is_buffer(name) and model.first_names.get(name, name) == name
        if owners.names_in_optimizer.get(name, name) not in optimizer.states
    ]
    lines += [f"In no group, so frozen or tied: {some(frozen, 2)}"] * bool(frozen)
    return (
        f"Adam's moments are those in {found.candidate.place}.{assumption} The new optimizer must have the same groups:"
        + "".join(f"\n  {line}" for line in lines)
    )
