"""Tensors that the model has under several names. Trainers store each name, and a published model has one."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.matching.architecture import Architecture
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.pipeline.results import Resolved
from fsdpconv.tensors.computed import Cast, Scaled
from fsdpconv.tensors.lazy import same_bytes
from fsdpconv.tensors.stored import storage_key
from fsdpconv.text import some
from fsdpconv.weights import Weights

Groups = dict[str, list[str]]
"""For the name that a shared tensor is saved under, its other names."""

_T5_FAMILY = ("t5", "mt5", "umt5", "longt5", "pop2piano", "switch_transformers")
_T5_SCALING = "scale_decoder_outputs"


def tied_groups(weights: Weights, resolved: Resolved, architecture: Architecture | None = None) -> Groups:
    """Under the names that the tensors have now, whether they are there or not."""
    config, match = weights.config, resolved.match
    if match is None:  # Then only the config and the usual names tell.
        heads = [name for name in weights.tensors if roles.is_head(name)]
        embedding = roles.main_embedding(weights.tensors) if config and config.ties_head and len(heads) == 1 else None
        return {embedding: heads} if embedding else {}
    architecture = architecture or match.architecture
    ties = (architecture.untied_as_in(config) if config else architecture).ties
    ties = {alias: kept for alias, kept in ties.items() if {alias, kept} <= match.architecture.parameters.keys()}
    names = resolved.names_for({*ties, *ties.values()}, weights.tensors)
    groups: Groups = defaultdict(list)
    for alias, kept in ties.items():
        for own_alias, own_kept in zip(names[alias], names[kept], strict=False):
            groups[own_kept].append(own_alias)
    return groups


def with_tied_names(weights: Weights, groups: Groups, wanted: Container[str] | None = None) -> Weights:
    """Adds the `wanted` names of each group, or all of them. They stand for the first of its tensors that is there."""
    tensors, sources = dict(weights.tensors), dict[str, tuple[str, ...]]()
    for kept, aliases in groups.items():
        present = [name for name in (kept, *aliases) if name in weights.tensors]
        for name in (kept, *aliases):
            if present and name not in tensors and (wanted is None or name in wanted):
                tensors[name], sources[name] = tensors[present[0]], (present[0],)
    return weights.remade(tensors, sources) if sources else weights


def drop_tied_copies(weights: Weights, resolved: Resolved, job: Job, *, keeps_names: bool = False) -> Weights:
    """A copy is dropped only if its bytes are equal. One that was trained apart must be loaded apart.

    With `keeps_names`, as in a state dict, a copy's name stays, and stands for the tensor that is kept.
    """
    groups, tensors = tied_groups(weights, resolved), weights.tensors
    different = {}
    for kept, aliases in groups.items():
        present = [name for name in (kept, *aliases) if name in tensors]
        for name in present[1:]:
            first, copy = tensors[present[0]], tensors[name]
            if storage_key(first) != storage_key(copy) and not same_bytes(first, copy):
                different[name] = present[0]
    if different:
        weights, groups = _untied(weights, resolved, groups, different, job)
    if job.options.names == "hub" and not job.options.selects:  # transformers 4 needs the name that is saved.
        weights = with_tied_names(weights, groups, wanted=groups.keys())

    copies = {alias: kept for kept, aliases in groups.items() if kept in weights.tensors for alias in aliases}
    dropped = [name for name in copies if name in weights.tensors and name not in different]
    if keeps_names:
        return replace(weights, tensors=weights.tensors | {name: weights.tensors[copies[name]] for name in dropped})
    if dropped:
        job.notes.tell(f"Dropped {some(dropped, 3)}: tied to a tensor that is kept, and equal to it.")
    if resolved.match and job.options.names == "hub":
        # save_pretrained also leaves out some parameters, such as Marian's positions, but training changes those.
        parameters = resolved.match.architecture.parameters
        unsaved = [name for name, each in parameters.items() if each.is_buffer and not each.is_saved]
        names = resolved.names_for(unsaved, weights.tensors).values()
        if computed := [name for each in names for name in each if name in weights.tensors]:
            job.notes.tell(f"Left out {some(computed, 2)}, which the model computes itself.")
            dropped += computed
    return weights.without(set(dropped))


def scales_before_head(config: Config | None) -> bool:
    """Whether it is a T5 that multiplies its last hidden state by d_model ** -0.5."""
    if config is None or config.model_type not in _T5_FAMILY:
        return False
    # transformers 5 records the scaling apart from the tie. It never scales mT5, and 4 does not once it is untied.
    return bool(config.fields.get(_T5_SCALING, config.model_type != "mt5" and not config.states_untied))


def _untied(
    weights: Weights, resolved: Resolved, groups: Groups, different: dict[str, str], job: Job
) -> tuple[Weights, Groups]:
    """Switch the config's tie off if that changes nothing else. Also gives the groups that remain."""
    given, match, matcher = weights.config, resolved.match, job.matcher(weights.config)
    name, other = next(iter(different.items()))
    message = f"{name} differs from {other}, though config.json ties them. Kept both, and untied the config."
    untied = replace(with_tied_names(weights, groups), config=given and given.untied())

    is_t5_head = given is not None and given.model_type in _T5_FAMILY and list(different) == ["lm_head.weight"]
    if given and untied.config and is_t5_head:
        # In T5, untying also switches off a scaling before the head, so the head takes that factor over.
        if _T5_SCALING in given.fields:
            untied = replace(untied, config=untied.config.with_field((_T5_SCALING,), False))
        if scales_before_head(given):
            head = untied.tensors[name]
            scaled = Cast(Scaled(head, head.shape[-1] ** -0.5), head.dtype)
            untied = replace(untied, tensors=untied.tensors | {name: scaled})
            message += " That switches off T5's scaling by d_model ** -0.5, so the head was multiplied by it."

    remaining: Groups | None = {} if untied.config and not match else None
    if match and matcher and untied.config and (is_t5_head or match.architecture.can_untie):
        apart = matcher.describe(match, untied.config)
        remaining = tied_groups(untied, resolved, apart) if apart else None
    if remaining is None or any(alias in different for aliases in remaining.values() for alias in aliases):
        job.notes.report(
            Code.FEW_LOADERS,
            f"{name} differs from {other}, though the model ties them. Kept both. transformers 5 loads them apart; "
            "other loaders may discard one. config.json stays tied, since untying it would not separate them, or "
            "would change the outputs.",
        )
        return weights, groups
    job.notes.report(Code.UNTIED, message)
    return untied, remaining
