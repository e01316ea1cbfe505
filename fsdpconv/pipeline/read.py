"""Stage 1: from a checkpoint's files to the tensors as the model had them in training, and its config."""

from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, UnsupportedError
from fsdpconv.flat import cutting, order
from fsdpconv.flat.layout import FlatLayout
from fsdpconv.job import Job
from fsdpconv.model.config import Config, Library
from fsdpconv.model.folders import configs_in, embedded_config
from fsdpconv.model.meta import build_model, quietly
from fsdpconv.model.set_config import with_setting
from fsdpconv.pipeline import deepspeed
from fsdpconv.pipeline.damage import zeros
from fsdpconv.readers.checkpoint import dotted
from fsdpconv.readers.deepspeed.format import PIPELINE
from fsdpconv.regexes import regex
from fsdpconv.tensors.copies import RankSlices
from fsdpconv.tensors.lazy import spot_check
from fsdpconv.text import plural, some
from fsdpconv.weights import Kind, Weights

_NAMED_AS_WEIGHT = regex(r"(^|\.)(weight|bias)$")


def read(job: Job) -> Weights:
    tensors = job.stored_tensors
    if job.checkpoint.problems:
        raise job.checkpoint.problems[0]
    if job.selection.is_training_state:
        return Weights(tensors, Kind.TRAINING_STATE, job.versions)
    _report_other_values(job)

    config = read_config(job)
    weights = Weights(tensors, Kind.MODEL, job.versions, config).with_fingerprint(config and config.original)
    if units := list(job.flat_units.values()):
        spot_check(unit.flat for unit in units)
        layout = in_flat_order(model_layout(config, job), config, job)
        tensors = cutting.cut(units, layout.entries, job.beside_units, layout.origin)
        job.notes.tell(f"Cut {plural(len(units), 'flat parameter')} by the layout from {layout.origin}.")
        weights = weights.with_fingerprint([tuple(entry) for entry in layout.entries])
    elif job.checkpoint.format == PIPELINE:
        if config is None and not job.given_layout:
            raise AmbiguousError(
                f"{job.candidate} is of a DeepSpeed pipeline, whose files name no layer. Nothing is lost: name a "
                "Hugging Face model's folder or Hub id with --model, or describe any other with --layout.",
                Code.NO_LAYOUT,
            )
        tensors = deepspeed.name_pipeline_layers(
            tensors, model_layout(config, job), ties_head=bool(config and config.ties_head)
        )
        job.notes.tell("Named the pipeline's layers after the model's, in their order.")
    elif (config or job.given_layout) and any(isinstance(each, RankSlices) for each in tensors.values()):
        tensors = deepspeed.join_slices(tensors, model_layout(config, job))

    # Which rank held what is known only now, before tensors are joined or merged.
    for name, tensor in tensors.items():
        zeros.watch_shards(name, tensor)
    return replace(weights, tensors=tensors, stored=(tensors,))


def _report_other_values(job: Job) -> None:
    """Whatever is no tensor is left out, which must not hide a weight."""
    suspicious = []
    for path, value in job.selection.values.items():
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


def read_config(job: Job) -> Config | None:
    """With --set-config applied."""
    config = _nearest_config(job)
    for setting in job.options.set_config:
        if config is None:
            raise AmbiguousError("--set-config has no config.json to change. Name the base model with --model.")
        config = with_setting(config, setting)
    return config


def _nearest_config(job: Job) -> Config | None:
    """One beside the weights, or else one inside the checkpoint, or else the base model's."""
    doubtful = []
    for config in configs_in([folder for folder in job.folders if folder.beside_checkpoint]):
        if config.library is not Library.OTHER:
            return config
        doubtful.append(config)
    further = embedded_config(job.checkpoint, str(job.candidate)) or job.base_config
    # Runs call their own settings config.json too. One that is a model's has much in common with its base model's.
    for config in doubtful:
        if further is None:
            return config
        shared = config.fields.keys() & further.fields.keys()
        if further.library is Library.OTHER and 2 * len(shared) > len(further.fields):
            return config
        job.notes.tell(f"config.json in {config.origin} has no model_type, so it was not taken for the model's.")
    return further


def model_layout(config: Config | None, job: Job) -> FlatLayout:
    """The model's names and shapes: from --layout, or else by building what the config describes."""
    if job.given_layout:
        return job.given_layout
    if config is None and job.flat_units:
        raise AmbiguousError(
            f"{job.candidate} holds FSDP1 flat parameters, which store no names or shapes. Nothing is lost: "
            "name a Hugging Face model's folder or Hub id with --model, or describe any other with --layout "
            "(model.py:build, a state dict of the same model, or JSON).",
            Code.NO_LAYOUT,
        )
    if config is None:
        raise AmbiguousError("There is no config.json to build the model from. Pass --model or --layout.")
    from fsdpconv.matching.observation import observe

    model = build_model(config.class_name, config, job.home_of(config), trust_remote_code=job.options.trust_remote_code)
    with quietly():
        architecture = observe(model, "transformers")
    return replace(FlatLayout.of_module(model, f"config.json in {config.origin}"), architecture=architecture)


def in_flat_order(layout: FlatLayout, config: Config | None, job: Job) -> FlatLayout:
    evidence = order.gather_evidence(job.selection, layout.entries, job.beside_units, ordered=job.checkpoint.ordered)
    if job.options.layout or config is None:
        entries = order.order_given_layout(layout, evidence, job.notes)
    else:
        entries = order.order_built_layout(layout, evidence, config, list(job.stored_tensors), job.notes)
    return FlatLayout(entries, layout.origin)
