"""The steps that find out which names the tensors have, and give them the published ones."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.job import Job
from fsdpconv.model.run_settings import settings_of
from fsdpconv.names.naming import PUBLISHED
from fsdpconv.names.recognition import Evidence, recognise
from fsdpconv.names.rules import Translation
from fsdpconv.notes import Notes
from fsdpconv.tensors.lazy import Tensors, spot_check
from fsdpconv.text import plural
from fsdpconv.weights import Weights


def recognise_names(weights: Weights, job: Job) -> Weights:
    def is_native(signs: Collection[str]) -> bool:
        has_own_code = weights.config is not None and weights.config.has_own_code
        return not job.base_tensors().keys().isdisjoint(signs) or (has_own_code and job.checkpoint.published)

    settings = partial(settings_of, checkpoint=job.checkpoint, folders=job.folders)
    evidence = Evidence(job.options.trainer, job.saved_by, settings, is_native)
    naming = recognise(weights.left_out | weights.tensors, weights.config, evidence)
    return _tied_if_headless(replace(weights, naming=naming, stored_naming=naming), job)


def _tied_if_headless(weights: Weights, job: Job) -> Weights:
    config, heads = weights.config, weights.naming.heads
    if not heads or not weights.naming.is_tied or config is None or config.ties_head or job.options.names == "stored":
        return weights
    if any(name in weights.tensors or name in weights.left_out for name in heads):
        return weights
    job.notes.tell(f"The run's settings tie {heads[0]} to the embedding, so config.json now does too.")
    return replace(weights, config=config.with_field(("tie_word_embeddings",), True))


def drop_bookkeeping(weights: Weights, job: Job) -> Weights:
    """What a trainer keeps among the weights, and no published model has a use for."""
    if job.options.names == "stored" or weights.config is None:
        return weights
    is_redundant = weights.naming.is_redundant or (lambda name, tensor: False)
    dropped = [
        name for name, tensor in weights.tensors.items() if name.endswith("_extra_state") or is_redundant(name, tensor)
    ]
    for leaf, count in Counter(name.rpartition(".")[2] for name in dropped).items():
        job.notes.tell(f"Left out {leaf} ({plural(count, 'tensor')}), which does not change the model's output.")
    return weights.without(set(dropped))


def publish_names(weights: Weights, job: Job) -> Weights:
    naming = weights.naming
    if job.options.names == "stored":
        return weights
    if naming.obstacle:
        raise naming.obstacle
    if naming.caveat:
        job.notes.report(Code.UNCHECKED, naming.caveat)
    translation = naming.to_published(weights.tensors)
    model_type = weights.config.model_type if weights.config else ""
    if naming.foreign:
        _refuse_untranslated(translation, weights, model_type)
        job.notes.tell(f"Mapped {naming.name}'s names to those of {model_type}.")
        job.notes.take_over(Notes(decisions=list(naming.remarks), problems=list(naming.problems)))
    elif weights.fit and weights.fit.changes_forms:
        job.notes.tell(f"Gave the tensors the names that {model_type} is published under.")
    left_out = naming.to_published(weights.left_out).tensors
    return replace(weights.remade(translation.tensors, translation.sources), naming=PUBLISHED, left_out=left_out)


def _refuse_untranslated(translation: Translation, weights: Weights, model_type: str) -> None:
    if translation.mismatched:
        name = translation.mismatched[0]
        spot_check([weights.tensors[name]])  # An unreadable tensor's shape means nothing.
        raise DamagedError(
            f"{name} has the shape {list(weights.tensors[name].shape)}, which contradicts config.json. "
            "Check --model, or keep the tensors as they are with --names stored."
        )
    if translation.unmatched:
        raise UnsupportedError(
            f"{translation.unmatched[0]} has no counterpart in Hugging Face's {model_type}. Check --model; leave the "
            f"tensor out with --exclude, or keep {weights.naming.name}'s names with --names stored."
        )


def as_published(weights: Weights) -> Tensors:
    """The tensors under the published names, as far as there are rules, for comparing with a published model."""
    return weights.naming.to_published(weights.tensors).tensors
