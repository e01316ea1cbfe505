"""The steps that hold the tensors against the model that the config names."""

import re
from dataclasses import replace

from fsdpconv.errors import AmbiguousError
from fsdpconv.fit import unknown, verdict
from fsdpconv.fit.fit import Circumstances, Fit
from fsdpconv.fit.knowledge import Knowledge
from fsdpconv.fit.search import Search
from fsdpconv.model.config import Config, Library
from fsdpconv.model.quantization import has_packed_weights, quantized_modules
from fsdpconv.names.naming import PUBLISHED
from fsdpconv.pipeline.decisions import tell_decisions, tell_of_token_ids
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.knowledge import knowledge_of
from fsdpconv.pipeline.naming import as_published
from fsdpconv.pipeline.weights import Weights

_FUSED_EXPERTS = re.compile(r"\.experts\.gate_up_proj$")


def fit_to_model(weights: Weights, job: Job) -> Weights:
    """Find the class and the prefix, and so the way to the published names. Nothing is refused for a misfit yet."""
    if weights.naming.obstacle or weights.naming.caveat:
        return weights
    knowledge = knowledge_of(weights, job)
    if knowledge is None:
        return weights
    search = _search(weights, job, knowledge)
    try:
        fit = knowledge.find_fit(search)
    except AmbiguousError:
        if job.options.names == "stored":
            return weights
        raise
    if fit is None:
        return weights
    naming = fit.naming()
    prefix = fit.spelling.prefix
    is_bare_as_meant = prefix.added and not prefix.removed and search.circumstances.keeps_bare_names
    if is_bare_as_meant or _is_the_users(prefix.removed, weights, job):
        naming = naming.followed_by([rule.inverse() for rule in prefix.rules])
    naming = weights.naming.then(naming)
    if fit.is_of_a_part:
        job.notes.tell(
            f"The tensors are those of a part of {knowledge.config.class_name}, so its config is that part's."
        )
        weights = replace(weights, config=fit.config)
    return replace(weights, fit=fit, naming=naming, stored_naming=naming)


def _is_the_users(prefix: str, weights: Weights, job: Job) -> bool:
    """Whether --rename has put it there, as for going back into a wrapper."""
    if not (prefix and job.options.rename):
        return False
    inside = (name for name in weights.tensors if name.startswith(f"{prefix}."))
    return any(all(len(origin) < len(name) for origin in weights.origins_of(name)) for name in inside)


def hold_against_model(weights: Weights, job: Job) -> Weights:
    """Refuse what would not load with its trained values, and make the config that of the class that it does in."""
    is_meant = _is_misfit_meant(weights, job)
    weights = with_final_fit(weights, job)
    fit, notes = weights.fit, job.notes
    if fit is None:
        return _unchecked(weights, job)
    if is_quantized(weights) and not _has_misfit_vectors(fit):
        line = f"{verdict.NOT_CHECKED}: the weights are quantized."
    else:
        refusal = verdict.refusal(fit, shapes_inferred=job.checkpoint.shapes_inferred)
        if refusal and not is_meant:
            raise refusal
        warnings = [str(refusal)] if refusal else verdict.warnings(fit)
        for warning in warnings:
            notes.warn(warning)
        line = verdict.summary(fit)
    if job.options.names == "stored" and (weights.naming.foreign or fit.spelling.prefix.removed):
        notes.warn(f"Under these names {fit.architecture.name} would load random weights. Leave out --names stored.")
        line = f"{fit.architecture.name} does not open this under the stored names."
    elif not fit.comparison.is_another_model or is_quantized(weights):
        tell_decisions(fit, weights, job)
        tell_of_token_ids(fit, weights.config, notes)
    return replace(weights, config=weights.config and _config_for(fit), verdict=line)


def _has_misfit_vectors(fit: Fit) -> bool:
    """No scheme packs a norm's weight, so those show another model's config even where the matrices are quantized."""
    return any(len(shape) == 1 and "norm" in name.lower() for name, shape in fit.comparison.conflicts.items())


def _is_misfit_meant(weights: Weights, job: Job) -> bool:
    """Renaming a chosen few tensors, or names that have been published, leads away from the model on purpose."""
    options, fit = job.options, weights.fit
    if options.names == "stored":
        return True
    if fit is None or fit.comparison.conflicts:
        return False
    return bool(options.rename) and (bool(options.include) or not fit.comparison.is_another_model)


def with_final_fit(weights: Weights, job: Job) -> Weights:
    """Tensors may have been filled in, left out or renamed since the class was found."""
    fit, options = weights.fit, job.options
    if fit is None or not (options.fill_missing or options.selects or options.rename):
        return weights
    knowledge = knowledge_of(weights, job)
    if knowledge is None:
        return weights
    search = _search(weights, job, knowledge)
    search = replace(search, circumstances=replace(search.circumstances, saved_by_transformers=True))
    final = search.as_named(fit.authority, fit.architecture.name)
    if final is None:
        return weights
    spelling = replace(final.spelling, prefix=fit.spelling.prefix)
    return replace(weights, fit=replace(final, spelling=spelling, rivals=fit.rivals, part_of=fit.part_of))


def is_quantized(weights: Weights) -> bool:
    is_stated = weights.config is not None and weights.config.states_quantization
    return has_packed_weights(weights.tensors) if is_stated else bool(quantized_modules(weights.tensors))


def _search(weights: Weights, job: Job, knowledge: Knowledge) -> Search:
    options, config = job.options, knowledge.config
    # A merge has given the base model's tensors the adapter's names, whatever file that was in.
    is_published = job.checkpoint.published and not (weights.lora and not weights.lora.tensors.holds_base)
    circumstances = Circumstances(
        saved_by_transformers=is_published or weights.naming.foreign,
        keeps_bare_names=bool(options.rename) or (config.beside_checkpoint and not job.candidate.sharded),
        expects_gaps=options.selects or options.fill_missing,
        fills_gaps=options.fill_missing,
        is_class_chosen=any(change.startswith("architectures:") for change in config.changes)
        or any(setting.startswith("architectures=") for setting in options.set_config),
        is_quantized=is_quantized(weights),
        left_out=weights.naming.to_published(weights.left_out).tensors,
        place=str(job.candidate),
    )
    return Search(as_published(weights), config, circumstances, knowledge.base)


def _unchecked(weights: Weights, job: Job) -> Weights:
    config = weights.config
    _warn_of_what_goes_unseen(weights, job)
    if config is None:
        return replace(weights, verdict=f"{verdict.NOT_CHECKED}: there is no config.json.")
    if config.library is Library.DIFFUSERS:
        reason = f"no weights of --model and no installed diffusers show what {config.class_name} has"
    elif config.library is Library.OTHER:
        reason = "config.json is of another library, and no weights of --model show what the model has"
    elif config.has_own_code:
        reason = f"{config.class_name} is defined by code beside its config, which --trust-remote-code would run"
    else:
        reason = f"neither the built-in table nor an installed transformers knows {config.class_name or 'its class'}"
    if job.options.names == "hub" and config.library is Library.TRANSFORMERS:
        config = unknown.with_vocabulary_of(weights.tensors, config)
    return replace(weights, config=config, verdict=f"{verdict.NOT_CHECKED}: {reason}.")


def _warn_of_what_goes_unseen(weights: Weights, job: Job) -> None:
    notes = job.notes
    if job.checkpoint.shapes_inferred:
        notes.warn(
            "These files store no global shapes, so without a known model (--model) a lost last rank goes unseen."
        )
    for doubt in job.checkpoint.doubts:
        notes.warn(doubt)
        notes.retract(doubt)
    if weights.naming is PUBLISHED and any(map(_FUSED_EXPERTS.search, weights.tensors)):
        notes.warn(
            "The experts are fused, and without a known model (--model) they stay so. If they are published apart, "
            "only transformers 5 loads the result."
        )


def _config_for(fit: Fit) -> Config:
    config, name = fit.config, fit.architecture.name
    is_named = config.class_name == name or (not config.class_name and config.beside_checkpoint)
    if (
        is_named
        or config.library is not Library.TRANSFORMERS
        or fit.comparison.is_another_model
        or not name.isidentifier()
    ):
        return config
    return config.with_field(("architectures",), [name])
