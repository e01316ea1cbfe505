"""The step for tensors that the model has under several names. Trainers store each; a published model has one."""

from collections import defaultdict
from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.matching.architecture import Architecture, Parameter
from fsdpconv.model import roles
from fsdpconv.pipeline.knowledge import knowledge_of
from fsdpconv.tensors.computed import Cast, Scaled
from fsdpconv.tensors.lazy import LazyTensor, same_bytes
from fsdpconv.tensors.stored import storage_key
from fsdpconv.text import some
from fsdpconv.weights import Weights

Groups = dict[str, list[str]]
"""For the name that a shared tensor is saved under, its other names."""

_T5_FAMILY = ("t5", "mt5", "umt5", "longt5", "pop2piano", "switch_transformers")
_T5_SCALING = "scale_decoder_outputs"


def tied_groups(weights: Weights, architecture: Architecture | None = None) -> Groups:
    """Under the names that the tensors have now, whether they are there or not."""
    if weights.fit is None:
        return _guessed_groups(weights)
    architecture = architecture or weights.fit.architecture
    architecture = architecture.untied_as_in(weights.config) if weights.config else architecture
    ties = {
        alias: kept
        for alias, kept in architecture.ties.items()
        if {alias, kept} <= weights.fit.architecture.parameters.keys()
    }
    names = weights.names_for({*ties, *ties.values()})
    groups: Groups = defaultdict(list)
    for alias, kept in ties.items():
        for own_alias, own_kept in zip(names[alias], names[kept], strict=False):
            groups[own_kept].append(own_alias)
    return groups


def _guessed_groups(weights: Weights) -> Groups:
    heads = [name for name in weights.tensors if name.endswith(".weight") and roles.is_head(name)]
    if weights.config is None or not weights.config.ties_head or len(heads) != 1:
        return {}
    embedding = roles.main_embedding(weights.tensors)
    return {embedding: heads} if embedding else {}


def drop_tied_copies(weights: Weights, job: Job) -> Weights:
    """A copy is dropped only if its bytes are equal. One that was trained apart must be loaded apart."""
    groups = tied_groups(weights)
    different = _different(weights, groups)
    if different:
        weights, groups = _untied(weights, job, groups, different)
    if job.options.names == "hub" and not job.options.selects:  # transformers 4 needs the name that is saved.
        weights = _supplied(weights, {kept: [kept] for kept in groups}, groups)
    dropped = [
        alias
        for kept, aliases in groups.items()
        for alias in aliases
        if kept in weights.tensors and alias in weights.tensors and alias not in different
    ]
    if dropped:
        job.notes.tell(f"Dropped {some(dropped, 3)}: tied to a tensor that is kept, and equal to it.")
    return _without_unsaved(weights.without(set(dropped)), job)


def _supplied(weights: Weights, wanted: Groups, groups: Groups) -> Weights:
    """With the `wanted` names of each group, which stand for the first of its tensors that is there."""
    tensors, sources = dict(weights.tensors), {}
    for kept, aliases in groups.items():
        present = [name for name in (kept, *aliases) if name in weights.tensors]
        for name in wanted[kept]:
            if present and name not in tensors:
                tensors[name], sources[name] = tensors[present[0]], (present[0],)
    return weights.remade(tensors, dict(sources))


def _is_equal(first: LazyTensor, second: LazyTensor) -> bool:
    return storage_key(first) == storage_key(second) or same_bytes(first, second)


def _different(weights: Weights, groups: Groups) -> dict[str, str]:
    """The tensors that differ from the first of their group that is there, each with that one."""
    different = {}
    for kept, aliases in groups.items():
        present = [name for name in (kept, *aliases) if name in weights.tensors]
        for name in present[1:]:
            if not _is_equal(weights.tensors[present[0]], weights.tensors[name]):
                different[name] = present[0]
    return different


def _untied(weights: Weights, job: Job, groups: Groups, different: dict[str, str]) -> tuple[Weights, Groups]:
    """Switch the config's tie off if that changes nothing else. Also gives the groups that remain."""
    name, other = next(iter(different.items()))
    fit, config, knowledge = weights.fit, weights.config and weights.config.untied(), knowledge_of(weights, job)
    # Every name that was only another's alias may now need a tensor of its own.
    everything = {kept: [kept, *aliases] for kept, aliases in groups.items()}
    if unscaled := _with_t5_head_apart(weights, job, different):
        assert unscaled.config is not None
        apart = knowledge.describe(fit, unscaled.config) if fit and knowledge else None
        return _supplied(unscaled, everything, groups), tied_groups(unscaled, apart)
    apart = knowledge.describe(fit, config) if fit and config and knowledge and fit.architecture.can_untie else None
    remaining = tied_groups(weights, apart) if apart else {}
    is_still_tied = any(alias in different for aliases in remaining.values() for alias in aliases)
    if config is None or (fit and (apart is None or is_still_tied)):
        job.notes.report(
            Code.FEW_LOADERS,
            f"{name} differs from {other}, though the model ties them. Kept both. transformers 5 loads them apart; "
            "other loaders may discard one. config.json stays tied, since untying it would not separate them, or "
            "would change the outputs.",
        )
        return weights, groups
    message = f"{name} differs from {other}, though config.json ties them. Kept both, and untied the config."
    job.notes.report(Code.UNTIED, message)
    return replace(_supplied(weights, everything, groups), config=config), remaining


def _with_t5_head_apart(weights: Weights, job: Job, different: dict[str, str]) -> Weights | None:
    """In T5, untying also switches off a scaling before the head, so the head takes that factor over."""
    config, head = weights.config, "lm_head.weight"
    if config is None or config.model_type not in _T5_FAMILY or list(different) != [head]:
        return None
    # transformers 5 records the scaling apart from the tie. It never scales mT5, and 4 does not once it is untied.
    is_scaled = config.fields.get(_T5_SCALING, config.model_type != "mt5" and not config.states_untied)
    config = config.untied()
    config = config.with_field((_T5_SCALING,), False) if _T5_SCALING in config.fields else config
    message = f"{head} differs from {different[head]}, though config.json ties them. Kept both, and untied the config."
    tensors = dict(weights.tensors)
    if is_scaled:
        tensors[head] = Cast(Scaled(tensors[head], tensors[head].shape[-1] ** -0.5), tensors[head].dtype)
        message += " That switches off T5's scaling by d_model ** -0.5, so the head was multiplied by it."
    job.notes.report(Code.UNTIED, message)
    return replace(weights, tensors=tensors, config=config)


def _without_unsaved(weights: Weights, job: Job) -> Weights:
    if weights.fit is None or job.options.names == "stored":
        return weights
    unsaved = [name for name, parameter in weights.fit.architecture.parameters.items() if _is_computed(parameter)]
    names = [name for each in weights.names_for(unsaved).values() for name in each if name in weights.tensors]
    if names:
        job.notes.tell(f"Left out {some(names, 2)}, which the model computes itself.")
    return weights.without(set(names))


def _is_computed(parameter: Parameter) -> bool:
    """save_pretrained also leaves out some parameters, such as Marian's positions, which training does change."""
    return parameter.is_buffer and not parameter.is_saved
