"""The steps that report tensors which cannot be read, or cannot be the model's."""

from contextlib import suppress
from functools import partial

from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError, Error
from fsdpconv.job import Job
from fsdpconv.lora.damage import one_ranks_adapters
from fsdpconv.notes import Notes
from fsdpconv.pipeline.damage import fragments, integrity, summon
from fsdpconv.pipeline.roles import Role, Roles
from fsdpconv.tensors.lazy import Tensors, spot_check
from fsdpconv.weights import Weights


def require_readable(weights: Weights, job: Job) -> Weights:
    spot_check(weights.tensors.values(), small_chunks=not job.will_copy)
    spot_check(weights.embedding.tensors.values() if weights.embedding else ())
    if damage := job.checkpoint.partial_damage:
        report_other_damage(damage[0], job.notes)
    return weights


def report_other_damage(damage: Error, notes: Notes) -> None:
    notes.report(Code.DAMAGED_STATE, f"The tensors asked for are whole, but other state is not: {damage}")


def refuse_fragments(weights: Weights, job: Job) -> Weights:
    fragments.refuse_fragments(weights.tensors)
    return weights


def compare_copies(weights: Weights, job: Job) -> Weights:
    """Where stored CRCs do not decide, the values are compared, unless the job reads none."""
    role_of = Roles(weights).of
    integrity.compare_copies(
        weights.tensors, job.checkpoint, job.notes, lambda name: role_of(name) is Role.PARAMETER, read=job.reads_weights
    )
    return weights


def probe_stored(weights: Weights, job: Job) -> Weights:
    """For the damage that a few small reads show. Only what the result is made of counts."""
    if not job.reads_weights:
        return weights
    (stored,) = weights.stored
    if job.options.selects:
        modules = {summon.block_of(origin) for name in weights.tensors for origin in weights.origins_of(name)}
        stored = {name: tensor for name, tensor in stored.items() if summon.block_of(name) in modules}
    with suppress(DamagedError):  # A tensor beside the selected ones cannot be read.
        if weights.lora and (problem := one_ranks_adapters(stored)):
            job.notes.add([problem])
        probe_for_summon(weights, stored, job)
    return weights


def probe_for_summon(weights: Weights, stored: Tensors, job: Job) -> None:
    if weights.units:
        units = weights.units.items()
        worlds = {name: unit.shards for name, unit in units if summon.in_flat(unit.flat, unit.shards)}
    else:
        in_order = partial(_in_model_order, weights)
        worlds = dict(summon.in_named(stored, in_order, job.checkpoint.ranks, everywhere=job.probes_everywhere))
    if worlds:
        job.notes.add([summon.problem(worlds)])


def _in_model_order(weights: Weights, block: list[str]) -> list[str]:
    """The stored names of one block, in the order in which the class has their tensors."""
    if weights.fit is None:
        return block
    stack = summon.block_of(block[0]).rpartition(".")[2]
    tails = [name.partition(f".{stack}.")[2] for name in weights.fit.architecture.parameters if f".{stack}." in name]
    places = {tail: place for place, tail in enumerate(dict.fromkeys(tails))}
    return sorted(block, key=lambda name: places.get(name.partition(f".{stack}.")[2], len(places)))
