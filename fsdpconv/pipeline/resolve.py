"""Stage 2: the tensors that the user asked for, under the names that they will be written with.

It raises only where it cannot make those tensors. Whether they match their model is for `validate` to say.
"""

import math
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from fsdpconv import limits
from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError, UnsupportedError
from fsdpconv.job import Job
from fsdpconv.lora.apply import apply_lora
from fsdpconv.matching.match import Hints, Match
from fsdpconv.matching.matcher import Matcher
from fsdpconv.matching.resizing import with_vocabulary_of
from fsdpconv.matching.text_side import find_text_side, to_memory, whole_config
from fsdpconv.model.config import Config, Library
from fsdpconv.names.naming import PUBLISHED, Naming
from fsdpconv.names.recognition import recognise
from fsdpconv.pipeline.dequantizing import dequantize_source
from fsdpconv.pipeline.fill_missing import fill_missing
from fsdpconv.pipeline.patterns import Patterns, excuse_unselected
from fsdpconv.pipeline.results import Resolved
from fsdpconv.pipeline.sentence_transformer import bring_modules_back, set_modules_aside
from fsdpconv.quantization.detection import modules_with_codes
from fsdpconv.tensors.lazy import Tensors, spot_check
from fsdpconv.text import plural
from fsdpconv.weights import Kind, Weights


def resolve(weights: Weights, job: Job) -> tuple[Weights, Resolved]:
    options, patterns = job.options, Patterns(job.options)
    lora = modules = None

    if weights.kind is Kind.MODEL:
        weights = dequantize_source(weights, job)
    weights = patterns.exclude_stored(weights)  # Before LoRA too, so that one of several adapters can be chosen.
    if weights.kind is Kind.MODEL:
        weights, modules = set_modules_aside(weights, job)
        weights, lora = apply_lora(weights, job)
    weights = patterns.apply_to_stored(weights)
    if weights.kind is not Kind.MODEL:  # An adapter, or an optimizer's state, keeps its names.
        weights, modules = bring_modules_back(patterns.apply_to_published(weights, job.notes), modules)
        return weights, Resolved(left_out=patterns.left_out, lora=lora, modules=modules)

    # A trainer's own names lead to transformers' names, and the class's rules lead from those to the published ones.
    naming = trainer_naming(patterns.left_out | weights.tensors, weights.config, job)
    if options.names == "hub" and weights.config:
        weights = _adjusted_for_trainer(weights, naming, patterns.left_out, job)
    match, stored_naming, fills = None, naming, options.fill_missing
    # A merge has given the base model's tensors the adapter's names, whatever file that was in.
    is_from_base = lora is not None and not lora.tensors.holds_base
    if matcher := None if naming.obstacle or naming.caveat else job.matcher(weights.config):
        is_published = job.checkpoint.published and not is_from_base
        match, naming = _find_class(matcher, weights, naming, patterns.left_out, job, is_published, fills)
    side = find_text_side(match, job.base_matcher) if match and options.names == "hub" else None
    if side and matcher and match and job.base_config and (fills or is_from_base):
        job.notes.tell(f"The tensors are those of {side.alone.name}, and go back into {side.whole.name}.")
        weights = replace(weights, config=whole_config(side, matcher.config, job.base_config))
        inside = stored_naming.then(to_memory(match.keys)).followed_by(side.rules)
        matcher, fills = replace(matcher, config=weights.config or matcher.config), True
        match, naming = _find_class(matcher, weights, inside, patterns.left_out, job, False, fills)
    elif matcher and match and match.is_of_a_tower:
        job.notes.tell(f"The tensors are those of a part of {matcher.config.class_name}, so its config is that part's.")
        weights, matcher = replace(weights, config=match.config), replace(matcher, config=match.config)
    if side and not fills:
        job.notes.tell(f"The result is the language model alone. --fill-missing puts it back into {side.whole.name}.")

    resolved = Resolved(match, given_config=weights.config, naming=naming, stored_naming=naming, lora=lora)
    if options.names == "hub":
        # A large mixture is slow to rename, even into the names that it has.
        if not (match and stored_naming is PUBLISHED and not side and match.keys.is_as_in(match.published_forms)):
            weights = _published(weights, naming, match, job)
        patterns.publish_left_out(naming)
        resolved = replace(resolved, naming=PUBLISHED)
    if fills:
        weights = fill_missing(
            weights, resolved, [glob for glob in options.exclude if glob not in patterns.exclude], job
        )
    weights = patterns.apply_to_published(weights, job.notes)

    if matcher and match and (fills or options.selects or options.rename):
        tensors, left_out = (
            resolved.naming.to_published(each).tensors for each in (weights.tensors, patterns.left_out)
        )
        match = matcher.compare_again(
            tensors, _hints(weights, tensors, left_out, naming, matcher.config, job, fills), match
        )
    weights, modules = bring_modules_back(replace(weights, config=_config_for(weights, match, job)), modules)
    return weights, replace(resolved, match=match, left_out=patterns.left_out, modules=modules)


def trainer_naming(tensors: Tensors, config: Config | None, job: Job) -> Naming:
    """PUBLISHED, unless the tensors have some trainer's own names."""

    def is_native(signs: Collection[str]) -> bool:
        has_own_code = config is not None and config.has_own_code
        if not job.base_tensors().keys().isdisjoint(signs) or (has_own_code and job.checkpoint.published):
            return True
        matcher = job.matcher(config) if job.checkpoint.published else None
        match = matcher.match(tensors, Hints(saved_by_transformers=True)) if matcher else None
        return match is not None and not match.comparison.faults

    return recognise(tensors, config, job.saved_files, job.options.trainer, is_native)


def _adjusted_for_trainer(weights: Weights, naming: Naming, left_out: Tensors, job: Job) -> Weights:
    """Ties the head if the run did, and drops what a trainer keeps among the weights for its own use."""
    assert weights.config is not None
    has_head = any(name in weights.tensors or name in left_out for name in naming.heads)
    if naming.heads and naming.is_tied and not has_head and not weights.config.ties_head:
        job.notes.tell(f"The run's settings tie {naming.heads[0]} to the embedding, so config.json now does too.")
        weights = replace(weights, config=weights.config.with_field(("tie_word_embeddings",), True))
    dropped = [
        name
        for name, tensor in weights.tensors.items()
        if name.endswith("_extra_state") or naming.is_redundant(name, tensor)
    ]
    for leaf, count in Counter(name.rpartition(".")[2] for name in dropped).items():
        job.notes.tell(f"Left out {leaf} ({plural(count, 'tensor')}), which does not change the model's output.")
    return weights.without(set(dropped))


def _find_class(
    matcher: Matcher, weights: Weights, naming: Naming, left_out: Tensors, job: Job, is_published: bool, fills: bool
) -> tuple[Match | None, Naming]:
    """Also gives the trainer's `naming` followed by the class's rules, which together lead to the published names."""
    tensors = naming.to_published(weights.tensors).tensors
    hints = _hints(weights, tensors, naming.to_published(left_out).tensors, naming, matcher.config, job, fills)
    try:
        match = matcher.match(tensors, replace(hints, saved_by_transformers=is_published or naming.is_a_trainers))
    except AmbiguousError as error:
        if job.options.names == "hub":
            raise
        job.notes.report(Code.STORED_NAMES, f"Kept every tensor under its stored name. {error}")
        return None, naming
    if match is None:
        return None, naming
    rules, prefix = match.naming(), match.keys.prefix
    if prefix.added and not prefix.removed and hints.keeps_bare_names:
        rules = rules.followed_by([rule.inverse() for rule in prefix.rules])
    return match, naming.then(rules)


def _hints(
    weights: Weights, tensors: Tensors, left_out: Tensors, naming: Naming, config: Config, job: Job, fills: bool
) -> Hints:
    """`fills` says whether missing tensors will be taken from the base model."""
    options = job.options
    # Rules make a tensor of each expert in a stack, which a few bytes of a file can claim millions of.
    experts = sum(math.prod(tensor.shape[:-2]) for name, tensor in tensors.items() if "experts" in name)
    limits.enforce(experts, limits.EXPERT_TENSORS, "experts' tensors", job.candidate)
    return Hints(
        keeps_bare_names=config.beside_checkpoint and not job.candidate.sharded,
        expects_gaps=options.selects or fills,
        fills_gaps=fills,
        is_class_chosen=config.has_changed("architectures") or "architectures" in options.fields_set,
        quantized=modules_with_codes(tensors, is_stated=config.states_quantization),
        unmerged=weights.unmerged,
        left_out=left_out,
        excuse_unselected=lambda match: excuse_unselected(match, naming, options),
        renamed=weights.origins if options.rename else {},
    )


def _published(weights: Weights, naming: Naming, match: Match | None, job: Job) -> Weights:
    if naming.obstacle:
        raise naming.obstacle
    if naming.caveat:
        job.notes.report(Code.UNCHECKED, naming.caveat)
    translation = naming.to_published(weights.tensors)
    model_type = weights.config.model_type if weights.config else ""
    if naming.is_a_trainers:
        for name in translation.mismatched:
            spot_check([weights.tensors[name]])  # An unreadable tensor's shape means nothing.
            raise DamagedError(
                f"{name} has the shape {list(weights.tensors[name].shape)}, which contradicts config.json. "
                "Check --model, or keep the tensors as they are with --names stored."
            )
        if translation.unmatched:
            raise UnsupportedError(
                f"{translation.unmatched[0]} has no counterpart in Hugging Face's {model_type}. Check --model; leave "
                f"the tensor out with --exclude, or keep {naming.name}'s names with --names stored."
            )
        job.notes.tell(f"Mapped {naming.name}'s names to those of {model_type}.")
        for remark in naming.remarks:
            job.notes.tell(remark)
        job.notes.add(naming.problems)
    elif match and match.changes_forms:
        job.notes.tell(f"Gave the tensors the names that {model_type} is published under.")
    return weights.remade(translation.tensors, translation.sources)


def _config_for(weights: Weights, match: Match | None, job: Job) -> Config | None:
    """With the class, the vocabulary size and the labels that the tensors have."""
    config = weights.config
    if config is None:
        return None
    if match is None:
        if job.options.names == "hub" and config.library is Library.TRANSFORMERS:
            with suppress(DamagedError):  # `validate` reports it.
                return with_vocabulary_of(weights.tensors, config)
        return config
    config, name = match.config, match.architecture.name
    is_named = config.class_name == name or (not config.class_name and config.beside_checkpoint)
    is_a_class = config.library is Library.TRANSFORMERS and name.isidentifier()
    if is_named or not is_a_class or match.comparison.is_another_model:
        return config
    return config.with_field(("architectures",), [name])
