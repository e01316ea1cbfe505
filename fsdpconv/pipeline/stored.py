"""The first steps: from a checkpoint's whole tree to one set of named tensors and its config."""

import re
from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, UnsupportedError
from fsdpconv.job import Job
from fsdpconv.model.config import Config, Library
from fsdpconv.model.embedded import embedded_config
from fsdpconv.model.folders import configs_in, find_config
from fsdpconv.pipeline.verdict import Summary
from fsdpconv.readers.checkpoint import dotted
from fsdpconv.readers.subtrees import select
from fsdpconv.readers.wrappers import unwrapped
from fsdpconv.text import plural, some
from fsdpconv.weights import Kind, Patterns, Weights

_NAMED_AS_WEIGHT = re.compile(r"(^|\.)(weight|bias)$")


def select_subtree(job: Job) -> Weights:
    """The value that the steps start from."""
    options = job.options
    selection = select(job.checkpoint, options.key, job.candidate, job.notes)
    kind = Kind.TRAINING_STATE if selection.is_training_state else Kind.MODEL
    patterns = Patterns(options.include, options.exclude, options.rename)
    return Weights(
        selection.named(),
        kind,
        selection,
        identity=job.versions,
        patterns=patterns,
        verdict=Summary(False if selection.is_training_state else None),
    )


def account_for_values(weights: Weights, job: Job) -> Weights:
    """Whatever is no tensor is left out, which must not hide a weight."""
    suspicious = []
    for path, value in weights.selection.values.items():
        name = dotted(path)
        if "_extra_state" in name:
            continue
        is_named_as_weight = _NAMED_AS_WEIGHT.search(name) is not None
        if is_named_as_weight and value.hides_tensors and name not in job.options.exclude:
            raise UnsupportedError(
                f"{name} is a {getattr(value.load(), 'kind', '?')}, not a tensor. "
                "Nothing is lost: save it as a plain tensor where that class is installed, or --exclude it by name."
            )
        if is_named_as_weight or ("." in name and value.hides_tensors):
            suspicious.append(name)
    if suspicious:
        count = plural(len(suspicious), "value")
        job.notes.report(
            Code.OUTSIDE_MODEL, f"Left out {count} among the weights that are not tensors: {some(suspicious)}."
        )
    return weights


def unwrap(weights: Weights, job: Job) -> Weights:
    return replace(weights, tensors=unwrapped(weights.tensors))


def require_whole_checkpoint(weights: Weights, job: Job) -> Weights:
    if job.checkpoint.problems:
        raise job.checkpoint.problems[0]
    return weights


def with_config(weights: Weights, job: Job) -> Weights:
    config = _nearest_config(job)
    if config is None and job.options.set_config:
        raise AmbiguousError("--set-config has no config.json to change. Name the base model with --model.")
    for setting in job.options.set_config:
        config = config and config.with_setting(setting)
    return replace(weights, config=config).with_fingerprint(config and config.original)


def _nearest_config(job: Job) -> Config | None:
    """One beside the weights, or else one inside the checkpoint, or else the base model's."""
    strangers = []
    for config in configs_in([folder for folder in job.folders if folder.beside_checkpoint]):
        if config.library is not Library.OTHER:
            return config
        strangers.append(config)
    further = embedded_config(job.checkpoint, str(job.candidate))
    further = further or find_config([folder for folder in job.folders if not folder.beside_checkpoint])
    # Runs call their own settings config.json too. One that is a model's has much in common with its base model's.
    for config in strangers:
        if further is None or (further.library is Library.OTHER and _are_alike(config, further)):
            return config
        job.notes.tell(f"config.json in {config.origin} has no model_type, so it was not taken for the model's.")
    return further


def _are_alike(first: Config, second: Config) -> bool:
    return 2 * len(first.fields.keys() & second.fields.keys()) > len(second.fields)
