"""The steps that hold the tensors against the model that the config names."""

import re
from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.job import Job
from fsdpconv.matching import resizing
from fsdpconv.matching.architecture import Architecture, Parameter
from fsdpconv.matching.match import Circumstances, Match
from fsdpconv.matching.matcher import Knowledge, Search
from fsdpconv.matching.sources import OneArchitecture
from fsdpconv.model.config import Config, Library
from fsdpconv.model.quantization import modules_with_codes
from fsdpconv.names.naming import PUBLISHED
from fsdpconv.pipeline import verdict
from fsdpconv.pipeline.decisions import report_choice_of_class, report_token_ids, tell_decisions
from fsdpconv.pipeline.flat import model_layout
from fsdpconv.pipeline.knowledge import knowledge_of
from fsdpconv.pipeline.naming import as_published
from fsdpconv.pipeline.selecting import with_unselected_left_out
from fsdpconv.pipeline.verdict import Summary
from fsdpconv.text import some
from fsdpconv.weights import Weights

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
    except AmbiguousError as error:
        if job.options.names == "hub":
            raise
        job.notes.report(Code.STORED_NAMES, f"Kept every tensor under its stored name. {error}")
        return weights
    if fit is None:
        return weights
    naming = fit.naming()
    prefix = fit.spelling.prefix
    if prefix.added and not prefix.removed and search.circumstances.keeps_bare_names:
        naming = naming.followed_by([rule.inverse() for rule in prefix.rules])
    naming = weights.naming.then(naming)
    if fit.is_of_a_part:
        job.notes.tell(
            f"The tensors are those of a part of {knowledge.config.class_name}, so its config is that part's."
        )
        weights = replace(weights, config=fit.config)
    return replace(weights, fit=fit, naming=naming, stored_naming=naming)


def hold_against_model(weights: Weights, job: Job) -> Weights:
    """Report what would not load with its trained values, and make the config that of the class that it does in."""
    weights = _with_final_fit(weights, job)
    fit, notes, is_as_stored = weights.fit, job.notes, job.options.names == "stored"
    if _is_config_rejected(weights, job):
        return replace(weights, verdict=Summary(False, "transformers does not open this with its config."))
    quantized = _quantized_modules(weights)
    if quantized and weights.config and weights.config.library is Library.TRANSFORMERS:
        _require_stated_quantization(quantized, weights.config, job)
    if fit is None:
        return _unchecked(weights, job)
    found, name = fit.comparison, fit.architecture.name
    problems = list(verdict.problems(fit, shapes_inferred=job.checkpoint.shapes_inferred))
    summary = verdict.summary(fit, is_quantized=bool(quantized))
    # Other names than the model's are what these two options ask for. Whatever else is wrong, they have not caused.
    if found.is_misnamed and (is_as_stored or weights.selection.is_part):
        code = Code.STORED_NAMES if is_as_stored else Code.SELECTION
        notes.add(problem._replace(code=code, remedy="") for problem in problems if problem.code is Code.NAMES)
        return replace(weights, verdict=summary)
    notes.add(problems)
    if is_as_stored and (weights.naming.foreign or fit.spelling.prefix.removed):
        notes.report(
            Code.STORED_NAMES, f"Under these names {name} would load random weights.", "Leave out --names stored."
        )
        summary = Summary(False, f"{name} does not open this under the stored names.")
    elif not (found.mismatched_keys or found.is_misnamed):
        tell_decisions(fit, weights, job)
        report_choice_of_class(fit, job.notes)
        report_token_ids(fit, weights.config, notes)
    if not summary.loads:
        _warn_of_doubts(job)
    return replace(weights, config=weights.config and _config_for(fit), verdict=summary)


def _with_final_fit(weights: Weights, job: Job) -> Weights:
    """Tensors may have been filled in, left out or renamed since the class was found."""
    fit, options = weights.fit, job.options
    if fit is None or not (options.fill_missing or options.selects or options.rename):
        return weights
    knowledge = knowledge_of(weights, job)
    if knowledge is None:
        return weights
    search = _search(weights, job, knowledge)
    circumstances = replace(search.circumstances, saved_by_transformers=True, fills_gaps=False)
    if final := knowledge.refit(replace(search, circumstances=circumstances), fit):
        spelling = replace(final.spelling, prefix=fit.spelling.prefix)
        fit = replace(final, spelling=spelling, rivals=fit.rivals, part_of=fit.part_of)
    return replace(weights, fit=with_unselected_left_out(fit, weights, options))


def _is_config_rejected(weights: Weights, job: Job) -> bool:
    """Tensors that fit exactly have been held against a model that was built."""
    fit, config = weights.fit, weights.config
    if config is None or weights.naming.obstacle or (fit and not fit.comparison.is_another_model):
        return False
    knowledge = knowledge_of(weights, job)
    reason = knowledge.rejection() if knowledge else None
    if reason:
        from importlib.metadata import version

        job.notes.report(
            Code.CONFIG,
            f"transformers {version('transformers')} rejects config.json from {config.origin} ({reason}).",
            "Correct the field with --set-config, or name another config with --model. If a later release wrote it, "
            "install that one.",
        )
    return reason is not None


def _quantized_modules(weights: Weights) -> set[str]:
    is_stated = weights.config is not None and weights.config.states_quantization
    return modules_with_codes(weights.tensors, is_stated=is_stated)


def is_quantized(weights: Weights) -> bool:
    return bool(_quantized_modules(weights))


def _require_stated_quantization(modules: set[str], config: Config, job: Job) -> None:
    if not config.states_quantization:
        job.notes.report(
            Code.QUANTIZATION,
            f"The weights of {some(sorted(modules), 2)} are quantized, but config.json from {config.origin} has no "
            "quantization_config, so their codes would be taken for weights.",
            "Give --model the quantized release, or add that field with --set-config.",
        )


def _search(weights: Weights, job: Job, knowledge: Knowledge) -> Search:
    options, config, tensors = job.options, knowledge.config, as_published(weights)
    # A merge has given the base model's tensors the adapter's names, whatever file that was in.
    is_published = job.checkpoint.published and not (weights.lora and not weights.lora.tensors.holds_base)
    circumstances = Circumstances(
        saved_by_transformers=is_published or weights.naming.foreign,
        keeps_bare_names=config.beside_checkpoint and not job.candidate.sharded,
        expects_gaps=options.selects or options.fill_missing,
        fills_gaps=options.fill_missing,
        is_class_chosen=config.has_changed("architectures") or "architectures" in options.fields_set,
        quantized=modules_with_codes(tensors, is_stated=config.states_quantization),
        left_out=weights.naming.to_published(weights.left_out).tensors,
        renamed=weights.origins if options.rename else {},
    )
    return Search(tensors, config, circumstances, job.base_tensors(), job.base_config)


def _unchecked(weights: Weights, job: Job) -> Weights:
    config = weights.config
    _warn_of_what_goes_unseen(weights, job)
    if job.options.layout:
        _hold_against_layout(weights, job)
    if config is None:
        return replace(weights, verdict=Summary(None, "there is no config.json"))
    if weights.naming.obstacle:
        job.notes.report(Code.STORED_NAMES, f"Kept {weights.naming.name}'s names, which transformers does not load.")
    if config.library is Library.DIFFUSERS:
        reason = f"no weights of --model and no installed diffusers show what {config.class_name} has"
    elif config.library is Library.OTHER:
        reason = "config.json is of another library, and no weights of --model show what the model has"
    elif config.has_own_code:
        reason = f"{config.class_name} is defined by code beside its config, which --trust-remote-code would run"
    else:
        reason = f"the installed transformers does not know {config.class_name or 'its class'}, or cannot build it here"
    if job.options.names == "hub" and config.library is Library.TRANSFORMERS:
        config = resizing.with_vocabulary_of(weights.tensors, config)
    return replace(weights, config=config, verdict=Summary(None, reason))


def _hold_against_layout(weights: Weights, job: Job) -> None:
    """A layout has the names that the model had in training, and so the tensors are taken as they were then."""
    layout, (stored,) = weights.layout or model_layout(weights, job), weights.stored
    architecture = Architecture(
        "the model of the layout",
        f"the layout {layout.origin}",
        {entry.name: Parameter(entry.shape, entry.buffer) for entry in layout.entries},
        ties={entry.name: entry.tied_to for entry in layout.entries if entry.tied_to},
    )
    config = Config({}, {}, layout.origin, beside_checkpoint=False)
    fit = Search(stored, config, Circumstances(), {}).as_named(OneArchitecture(architecture), architecture.name)
    if fit:
        fit = with_unselected_left_out(fit, weights, job.options)
        job.notes.add(verdict.problems(fit, shapes_inferred=job.checkpoint.shapes_inferred))


def _warn_of_doubts(job: Job) -> None:
    for doubt in job.checkpoint.doubts:
        job.notes.report(Code.UNCHECKED, doubt)


def _warn_of_what_goes_unseen(weights: Weights, job: Job) -> None:
    if job.checkpoint.shapes_inferred:
        job.notes.report(
            Code.UNCHECKED,
            "These files store no global shapes, so without a known model (--model) a lost last rank goes unseen.",
        )
    _warn_of_doubts(job)
    if weights.naming is PUBLISHED and any(map(_FUSED_EXPERTS.search, weights.tensors)):
        job.notes.report(
            Code.UNCHECKED,
            "The experts are fused, and without a known model (--model) they stay so. If they are published apart, "
            "only transformers 5 loads the result.",
        )


def _config_for(fit: Match) -> Config:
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
