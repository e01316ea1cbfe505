"""Stage 3: reports whatever would keep the result from running as it was trained. It changes no tensor.

Only the tensors that the user asked for count: one that was left out may be damaged. Values that take a full read are
checked later, as they are copied (`values.py`).
"""

from contextlib import suppress

from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError, Error
from fsdpconv.job import Job
from fsdpconv.lora.damage import one_ranks_adapters
from fsdpconv.lora.validate import report_scale, validate_adapter, validate_declared
from fsdpconv.matching.match import Match
from fsdpconv.notes import Notes
from fsdpconv.pipeline.damage import fragments, integrity, summon
from fsdpconv.pipeline.dequantizing import validate_codes
from fsdpconv.pipeline.results import Resolved, Role
from fsdpconv.pipeline.validate_match import validate_match
from fsdpconv.tensors.lazy import Tensors, spot_check
from fsdpconv.weights import Kind, Summary, Weights


def validate(weights: Weights, resolved: Resolved, job: Job) -> Summary:
    spot_check(weights.tensors.values(), small_chunks=not job.will_copy)
    if damage := job.checkpoint.partial_damage:
        report_other_damage(damage[0], job.notes)
    if weights.kind is not Kind.TRAINING_STATE:
        fragments.refuse_fragments(weights.tensors)
    compare_replicas(weights, resolved, job)

    match weights.kind:
        case Kind.MODEL:
            validate_codes(weights, job)
            summary = validate_match(weights, resolved, job)
        case Kind.ADAPTER:
            assert resolved.lora is not None
            summary = validate_adapter(weights, resolved.lora, resolved.left_out, job)
        case Kind.PEFT_STATE:
            summary = Summary(
                False, "--lora keep leaves the trainer's names, under which from_pretrained loads nothing."
            )
        case Kind.TRAINING_STATE:
            return Summary(False)
    if resolved.lora:
        validate_declared(resolved.lora, weights.kind, resolved.left_out, job)

    if job.reads_weights:
        if resolved.lora:
            report_scale(resolved.lora, weights.kind, job.notes)
        probe_selection(weights, resolved, job)
    return summary


def report_other_damage(damage: Error, notes: Notes) -> None:
    notes.report(Code.DAMAGED_STATE, f"The tensors asked for are whole, but other state is not: {damage}")


def compare_replicas(weights: Weights, resolved: Resolved, job: Job) -> None:
    """Where stored CRCs do not decide, the values are compared, unless the job reads none."""
    role_of = resolved.roles(weights)
    integrity.compare_copies(
        weights.tensors, job.checkpoint, job.notes, lambda name: role_of(name) is Role.PARAMETER, read=job.reads_weights
    )


def probe_selection(weights: Weights, resolved: Resolved, job: Job) -> None:
    (stored,) = weights.stored
    if job.options.selects:
        blocks = {summon.block_of(origin) for name in weights.tensors for origin in weights.origins_of(name)}
        stored = {name: tensor for name, tensor in stored.items() if summon.block_of(name) in blocks}
    probe_for_damage(stored, resolved.match, job)


def probe_for_damage(stored: Tensors, match: Match | None, job: Job) -> None:
    """For the kinds that a few small reads show."""

    def in_model_order(block: list[str]) -> list[str]:
        """FSDP1 flattened a block's parameters in the order in which the class has them."""
        stack = f".{summon.block_of(block[0]).rpartition('.')[2]}."
        tails = [name.partition(stack)[2] for name in (match.architecture.parameters if match else ()) if stack in name]
        places = {tail: place for place, tail in enumerate(dict.fromkeys(tails))}
        return sorted(block, key=lambda name: places.get(name.partition(stack)[2], len(places)))

    with suppress(DamagedError):  # A tensor beside the selected ones cannot be read.
        if problem := one_ranks_adapters(stored):
            job.notes.add([problem])
        if job.flat_units:
            worlds = {
                name: unit.shards for name, unit in job.flat_units.items() if summon.in_flat(unit.flat, unit.shards)
            }
        else:
            worlds = dict(
                summon.in_named(stored, in_model_order, job.checkpoint.ranks, everywhere=job.probes_everywhere)
            )
        if worlds:
            job.notes.add([summon.problem(worlds)])
