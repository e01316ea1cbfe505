"""The steps for FSDP1's flat parameters."""

from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.flat import cutting, order
from fsdpconv.flat.layout import FlatLayout
from fsdpconv.flat.layout_sources import load_layout
from fsdpconv.flat.units import find_units
from fsdpconv.job import Job
from fsdpconv.model.meta import build_model, quietly
from fsdpconv.tensors.copies import mark_as_beside_shards
from fsdpconv.tensors.lazy import Tensors, spot_check
from fsdpconv.text import plural
from fsdpconv.weights import Weights


def find_flat_parameters(weights: Weights, job: Job) -> Weights:
    """Join each unit's slices. The units stay among the tensors until they are cut."""
    units = find_units(weights.tensors, job.checkpoint)
    if not units:
        return weights
    mark_as_beside_shards(weights.tensors.values())
    tensors = weights.tensors | {name: unit.flat for name, unit in units.items()}
    return replace(weights, tensors=tensors, units=units)


def cut_flat_parameters(weights: Weights, job: Job) -> Weights:
    if not weights.units:
        return weights
    units = list(weights.units.values())
    spot_check(unit.flat for unit in units)
    layout = in_flat_order(model_layout(weights, job), weights, job)
    tensors = cutting.cut(units, layout.entries, _beside_units(weights), layout.origin)
    job.notes.tell(f"Cut {plural(len(units), 'flat parameter')} by the layout from {layout.origin}.")
    return replace(weights, tensors=tensors, layout=layout).with_fingerprint([tuple(entry) for entry in layout.entries])


def model_layout(weights: Weights, job: Job) -> FlatLayout:
    """The model's names and shapes: from --layout, or else by building what the config describes."""
    if job.options.layout:
        return load_layout(job.options.layout, job.open_files)
    if weights.config is None and weights.units:
        raise AmbiguousError(
            f"{job.candidate} holds FSDP1 flat parameters, which store no names or shapes. Nothing is lost: "
            "name a Hugging Face model's folder or Hub id with --model, or describe any other with --layout "
            "(model.py:build, a state dict of the same model, or JSON).",
            Code.NO_LAYOUT,
        )
    if weights.config is None:
        raise AmbiguousError("There is no config.json to build the model from. Pass --model or --layout.")
    from fsdpconv.matching.observation import observe

    config, trust = weights.config, job.options.trust_remote_code
    model = build_model(config.class_name, config, job.home_of(config), trust_remote_code=trust)
    with quietly():
        architecture = observe(model, "transformers")
    return replace(FlatLayout.of_module(model, f"config.json in {config.origin}"), architecture=architecture)


def in_flat_order(layout: FlatLayout, weights: Weights, job: Job) -> FlatLayout:
    beside = _beside_units(weights)
    evidence = order.gather_evidence(weights.selection, layout.entries, beside, ordered=job.checkpoint.ordered)
    if job.options.layout or weights.config is None:
        entries = order.order_given_layout(layout, evidence, job.notes)
    else:
        entries = order.order_built_layout(layout, evidence, weights.config, list(weights.tensors), job.notes)
    return FlatLayout(entries, layout.origin)


def _beside_units(weights: Weights) -> Tensors:
    return {name: tensor for name, tensor in weights.tensors.items() if name not in weights.units}
