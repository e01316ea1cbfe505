"""The weights of --model, and the step that takes missing tensors from them."""

from fsdpconv.errors import AmbiguousError, SourceError, UnsupportedError
from fsdpconv.job import Job
from fsdpconv.matching.match import Match
from fsdpconv.model import roles
from fsdpconv.model.base_model import BaseModel
from fsdpconv.model.config import Config
from fsdpconv.model.quantization import is_quantization_state, quantized, quantized_modules
from fsdpconv.names.patterns import match_all
from fsdpconv.names.templates import folded
from fsdpconv.pipeline import verdict
from fsdpconv.pipeline.fitting import is_quantized
from fsdpconv.pipeline.naming import as_published
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import plural, some
from fsdpconv.weights import Weights


def required_base(job: Job, purpose: str) -> BaseModel:
    """For a step that takes values from the base model, and so must add its identity to the result's."""
    if job.base is None:
        raise SourceError(f"{purpose} needs the base model's weights: name the base model with --model.")
    if not job.base.tensors:
        raise SourceError(f"{purpose} needs the base model's weights: --model {job.base.name} has no weights.")
    return job.base


def published_base(weights: Weights, job: Job) -> Tensors:
    """The weights of --model under the names that ours are published with; empty if there are none."""
    naming = weights.fit and weights.fit.base_naming()
    return naming.to_published(job.base.tensors).tensors if naming and job.base else {}


def fill_missing(weights: Weights, job: Job) -> Weights:
    if not job.options.fill_missing:
        return weights
    base, fit = required_base(job, "--fill-missing"), weights.fit
    if fit is None or fit.base is None:
        raise UnsupportedError(f"--fill-missing cannot tell which of the tensors of {base.name} this model lacks.")
    if fit.comparison.is_misnamed:
        missing = verdict.published_names(fit, fit.comparison.missing)
        raise AmbiguousError(
            f"The checkpoint lacks {some(missing, 2)}, but it also has {some(fit.comparison.leftover, 2)}, for which "
            f"{fit.architecture.name} has no place. Those may be the trained ones, so --fill-missing takes nothing. "
            "Match the names with --rename, or leave the extra tensors out with --exclude."
        )
    published = published_base(weights, job)
    absent = _absent(published, weights, fit, job.base_config)
    absent = _with_their_scales(_not_excluded(absent, weights, job), published, weights, base.name)
    filled = weights.naming.from_published(absent).tensors
    if filled:
        job.notes.tell(f"Took {plural(len(filled), 'tensor')} from {base.name}: {some(filled, 3)}.")
    return weights.remade(weights.tensors | filled, {}).with_fingerprint(base.identity())


def _absent(base: Tensors, weights: Weights, fit: Match, base_config: Config | None) -> Tensors:
    architecture, vocabulary = fit.architecture, fit.spelling.vocabulary
    present = {vocabulary.modernised(name) for name in as_published(weights)}
    # A tensor that is there under another of its names, or another of its forms, is not missing.
    in_memory = fit.spelling.in_memory.tensors.keys() & architecture.parameters.keys() - set(fit.comparison.missing)
    supplied = {architecture.ties.get(name, name) for name in in_memory}
    tied = [
        name
        for name in (*architecture.ties, *architecture.ties.values())
        if architecture.ties.get(name, name) in supplied
    ]
    present.update(verdict.published_names(fit, [*in_memory - set(fit.comparison.left_out), *tied]))
    needed = set(verdict.published_names(fit, list(architecture.parameters)))
    # A base model may hold more than its class does, such as a layer for speculative decoding.
    keeps_extras = architecture.name == fit.config.class_name
    depth = (base_config.number("num_hidden_layers", "n_layer") if base_config else None) or 0

    def is_extra(name: str) -> bool:
        """Not a layer that the run has pruned."""
        layer = roles.layer_of(name)
        is_pruned = layer is not None and layer < depth and folded(name) in vocabulary.known
        return keeps_extras and not roles.is_buffer(name) and not is_pruned

    return {name: tensor for name, tensor in base.items() if name not in present and (name in needed or is_extra(name))}


def _not_excluded(published: Tensors, weights: Weights, job: Job) -> Tensors:
    """What the user has left out by its stored name does not come back. Other exclusions get their turn later."""
    used = [glob for glob in job.options.exclude if glob not in weights.patterns.exclude]
    if not used:
        return published
    as_stored = weights.stored_naming.from_published(published)
    matched, _ = match_all(used, as_stored.tensors)
    excluded = {source for name in matched for source in as_stored.sources_of(name)}
    return {name: tensor for name, tensor in published.items() if name not in excluded}


def _with_their_scales(absent: Tensors, base: Tensors, weights: Weights, label: str) -> Tensors:
    """A scale belongs to the weight that it was made for, so it comes only together with that."""
    modules = quantized_modules(base)
    if not modules:
        return absent
    trained = {name.rpartition(".")[0] for name in as_published(weights) if not name.endswith(".bias")}
    packed = quantized(base)
    absent = {
        name: tensor
        for name, tensor in absent.items()
        if not (is_quantization_state(name) and quantized_modules({name: tensor}) & trained)
    }
    if not is_quantized(weights) and (needed := [name for name in absent if name in packed]):
        raise UnsupportedError(
            f"--fill-missing would take {needed[0]} from {label}, where it is quantized, and the trained weights are "
            "not. Give --model the unquantized release."
        )
    return absent
