"""The steps that refuse tensors which cannot be read, or cannot be the model's."""

from dataclasses import replace

from fsdpconv.checks.integrity import require_agreeing_copies
from fsdpconv.errors import Error
from fsdpconv.model import shapes
from fsdpconv.pipeline.base import published_base
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.naming import as_published
from fsdpconv.pipeline.weights import Weights
from fsdpconv.tensors.lazy import spot_check
from fsdpconv.tensors.stored import plan_reads
from fsdpconv.transforms import base_weights


def require_readable(weights: Weights, job: Job) -> Weights:
    spot_check(weights.tensors.values())
    if job.open_files.has_remote:
        plan_reads(weights.tensors.values())
    if damage := job.checkpoint.partial_damage:
        job.notes.warn(f"The tensors asked for are whole, but other state is not: {damage[0]}")
    return weights


def refuse_fragments(weights: Weights, job: Job) -> Weights:
    shapes.refuse_fragments(weights.tensors)
    return weights


def compare_copies(weights: Weights, job: Job) -> Weights:
    """Where stored CRCs do not decide, the values are compared, unless the job reads none."""
    require_agreeing_copies(weights.tensors, job.checkpoint, job.notes, read=job.reads_weights)
    return weights


def hold_against_model(weights: Weights, job: Job) -> Weights:
    config, inferred = weights.config, job.checkpoint.shapes_inferred
    if not job.options.selects:
        _compare_with_base(weights, job)
    if config is None:
        if inferred:
            job.notes.warn(
                "These files store no global shapes, so without a config (--model) a lost last rank goes unseen."
            )
        return weights
    config = shapes.reconcile(weights.tensors, config, job.notes, shapes_inferred=inferred)
    if not job.options.selects:
        shapes.warn_of_gaps(weights.tensors, config, job.notes)
    return replace(weights, config=config)


def _compare_with_base(weights: Weights, job: Job) -> None:
    try:
        base = published_base(job, weights.config)
    except Error as error:
        job.notes.warn(f"Names were not compared with the weights of --model: {error}")
        return
    if base:
        published = as_published(weights)
        base = base_weights.spelled_like(base, published)
        base_weights.report_differences(published, base, weights.config, str(job.options.model), job.notes)
