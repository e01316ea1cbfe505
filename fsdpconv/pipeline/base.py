"""The weights of --model, and the step that takes missing tensors from them."""

from fsdpconv.errors import AmbiguousError, SourceError
from fsdpconv.model.config import Config
from fsdpconv.names.recognition import recognise
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.naming import as_published
from fsdpconv.pipeline.weights import Weights
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import plural, some
from fsdpconv.transforms import base_weights
from fsdpconv.transforms.edits import match_all


def published_base(job: Job, config: Config | None) -> Tensors:
    """The weights of --model under the published names; empty if there are none."""
    tensors = job.base.tensors if job.base else {}
    return recognise(tensors, config, saved_by_transformers=True).to_published(tensors).tensors


def required_base(job: Job, config: Config | None, purpose: str) -> tuple[Tensors, object]:
    """The same for a step that takes values from them, with what that adds to the result's identity."""
    if job.base is None:
        raise SourceError(f"{purpose} needs the base model's weights: name the base model with --model.")
    tensors = published_base(job, config)
    if not tensors:
        raise SourceError(f"{purpose} needs the base model's weights: --model {job.base.name} has no weights.")
    return tensors, job.base.identity()


def fill_missing(weights: Weights, job: Job) -> Weights:
    if not job.options.fill_missing:
        return weights
    base, identity = required_base(job, weights.config, "--fill-missing")
    published = as_published(weights)
    base = base_weights.spelled_like(base, published)
    absent = base_weights.missing_from(published, base, weights.config)
    if len(absent) == len(base):
        raise AmbiguousError(
            f"No name in the checkpoint ({some(weights.tensors, 2)}) is one of --model's ({some(base, 2)}), so "
            "--fill-missing would only copy the base model. Match the names with --rename."
        )
    wanted = _not_excluded({name: base[name] for name in absent}, weights, job)
    filled = weights.naming.from_published(wanted).tensors
    if filled:
        job.notes.tell(f"Took {plural(len(filled), 'tensor')} from {job.options.model}: {some(filled, 3)}.")
    return weights.remade(weights.tensors | filled, {}).decided_by(identity)


def _not_excluded(published: Tensors, weights: Weights, job: Job) -> Tensors:
    """What the user has left out by its stored name does not come back. Other exclusions get their turn later."""
    used = [glob for glob in job.options.exclude if glob not in weights.patterns.exclude]
    if not used:
        return published
    as_stored = weights.stored_naming.from_published(published)
    matched, _ = match_all(used, as_stored.tensors)
    excluded = {source for name in matched for source in as_stored.sources.get(name, (name,))}
    return {name: tensor for name, tensor in published.items() if name not in excluded}
