"""The steps that find out which names the tensors have, and give them the published ones."""

from dataclasses import replace

from fsdpconv.errors import UnsupportedError
from fsdpconv.names.naming import PUBLISHED
from fsdpconv.names.recognition import recognise
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.weights import Weights
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import plural


def recognise_names(weights: Weights, job: Job) -> Weights:
    naming = recognise(weights.tensors, weights.config, saved_by_transformers=job.checkpoint.published)
    return replace(weights, naming=naming, stored_naming=naming)


def publish_names(weights: Weights, job: Job) -> Weights:
    naming = weights.naming
    if job.options.names == "stored":
        return weights
    if naming.obstacle:
        raise naming.obstacle
    if naming.caveat:
        job.notes.warn(naming.caveat)
    if not naming.rules or weights.config is None:
        return weights
    weights = _without_redundant(weights, job)
    model_type = weights.config.model_type if weights.config else ""
    translation = naming.to_published(weights.tensors)
    if naming.foreign and translation.unmatched:
        raise UnsupportedError(
            f"{translation.unmatched[0]} has no counterpart in Hugging Face's {model_type}. Check --model; leave the "
            f"tensor out with --exclude, or keep {naming.name}'s names with --names stored."
        )
    changed = {source for sources in translation.sources.values() for source in sources}
    job.notes.tell(f"Mapped {plural(len(changed), 'tensor')} from {naming.name}'s names to those of {model_type}.")
    return replace(weights.remade(translation.tensors, translation.sources), naming=PUBLISHED)


def as_published(weights: Weights) -> Tensors:
    """The tensors under the published names, as far as there are rules, for comparing with a published model."""
    return weights.naming.to_published(weights.tensors).tensors


def _without_redundant(weights: Weights, job: Job) -> Weights:
    is_redundant = weights.naming.is_redundant
    if is_redundant is None:
        return weights
    redundant = [name for name, tensor in weights.tensors.items() if is_redundant(name, tensor)]
    for name in redundant:
        job.notes.tell(f"Left out {name.rpartition('.')[2]}, a buffer that does not change the model's output.")
    return weights.without(set(redundant))
