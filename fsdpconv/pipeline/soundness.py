"""The steps that refuse tensors which cannot be read, or cannot be the model's."""

from fsdpconv.checks import fragments
from fsdpconv.checks.integrity import require_agreeing_copies
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.weights import Weights
from fsdpconv.tensors.lazy import spot_check


def require_readable(weights: Weights, job: Job) -> Weights:
    spot_check(weights.tensors.values(), crumbs=not job.will_copy)
    spot_check(weights.embedding.tensors.values() if weights.embedding else ())
    if damage := job.checkpoint.partial_damage:
        job.notes.warn(f"The tensors asked for are whole, but other state is not: {damage[0]}")
    return weights


def refuse_fragments(weights: Weights, job: Job) -> Weights:
    fragments.refuse_fragments(weights.tensors)
    return weights


def compare_copies(weights: Weights, job: Job) -> Weights:
    """Where stored CRCs do not decide, the values are compared, unless the job reads none."""
    require_agreeing_copies(weights.tensors, job.checkpoint, job.notes, read=job.reads_weights)
    return weights
