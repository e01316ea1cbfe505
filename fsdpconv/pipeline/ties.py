"""The step for tensors that the model has under several names. Trainers store each; a published model has one."""

from collections import defaultdict
from dataclasses import replace

from fsdpconv.fit.architecture import Architecture, Parameter
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.weights import Weights
from fsdpconv.tensors.lazy import LazyTensor, same_bytes
from fsdpconv.tensors.stored import storage_key
from fsdpconv.text import some

Groups = dict[str, list[str]]
"""For the name that a shared tensor is saved under, its other names."""


def tied_groups(weights: Weights, architecture: Architecture | None = None) -> Groups:
    """Under the names that the tensors have now, whether they are there or not."""
    if weights.fit is None:
        return _guessed_groups(weights)
    architecture = architecture or weights.fit.architecture
    ties = {
        alias: kept
        for alias, kept in architecture.ties.items()
        if {alias, kept} <= weights.fit.architecture.parameters.keys()
    }
    # transformers 5 ties T5 1.1's head although its config says not to. Earlier releases do as it says.
    if weights.config and weights.config.states_untied and not _is_tied_in_its_part(architecture.head, weights.config):
        ties.pop(architecture.head or "", None)
    names = weights.names_for({*ties, *ties.values()})
    groups: Groups = defaultdict(list)
    for alias, kept in ties.items():
        for own_alias, own_kept in zip(names[alias], names[kept], strict=False):
            groups[own_kept].append(own_alias)
    return groups


def _is_tied_in_its_part(head: str | None, config: Config) -> bool:
    """An encoder and a decoder that were put together each keep a config of their own."""
    part = config.fields.get((head or "").partition(".")[0])
    return isinstance(part, dict) and part.get("tie_word_embeddings", True) is True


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
    fit, config = weights.fit, weights.config and weights.config.untied()
    apart = (
        fit.authority.describe(fit.architecture.name, config) if fit and config and fit.architecture.can_untie else None
    )
    remaining = tied_groups(weights, apart) if apart else {}
    is_still_tied = any(alias in different for aliases in remaining.values() for alias in aliases)
    if config is None or (fit and (apart is None or is_still_tied)):
        job.notes.warn(
            f"{name} differs from {other}, though the model ties them. Kept both. transformers 5 loads them apart; "
            "other loaders may discard one. config.json stays tied, since untying it would not separate them, or "
            "would change the outputs."
        )
        return weights, groups
    job.notes.warn(f"{name} differs from {other}, though config.json ties them. Kept both, and untied the config.")
    # Every name that was only another's alias now needs a tensor of its own.
    everything = {kept: [kept, *aliases] for kept, aliases in groups.items()}
    return replace(_supplied(weights, everything, groups), config=config), remaining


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
