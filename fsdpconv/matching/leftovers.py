"""Tensors that a class leaves unused, though they look like a part of the model that was trained.

People replace or wrap a head, and put a bare model into a module of their own. Some class then still has a place for
all the rest, and would load without a complaint. A value head, by contrast, has a name and a shape of its own.
"""

from collections.abc import Iterable

from fsdpconv.matching.architecture import Architecture
from fsdpconv.matching.match import Hints, Leftovers, Match
from fsdpconv.model import roles
from fsdpconv.tensors.lazy import Shape

Shapes = dict[str, Shape]


def suspicious_leftovers(
    best: Match, own: Match | None, classes: Iterable[Architecture], hints: Hints
) -> Leftovers | None:
    """`own` is the match with the config's class, and `classes` are all those of its model type."""
    if hints.is_class_chosen or hints.is_adapter:
        return None
    architecture, found = best.architecture, best.comparison
    outside, tolerated = ([n for n in each if n not in hints.unmerged] for each in (found.outside, found.tolerated))
    is_own = architecture.name == best.config.class_name
    # What the config's own class is known to leave unused was unused in training too.
    unused = _shapes(best, outside if is_own else outside + tolerated)
    if own and (leftovers := _shaped_like_the_missing(unused, own)):
        return leftovers
    if unused and _has_no_head(best):
        leftovers = _named_like_a_head(unused, best, classes) or _shaped_like_a_head(unused, architecture)
        if leftovers:
            return leftovers
    # Today's classifiers have a pooler only if they use it. Old ones, which come with their config, had one anyway.
    if "Classification" not in architecture.name or (is_own and best.config.beside_checkpoint):
        return None
    pooler = [name for name in outside + tolerated if ".pooler." in f".{name}"]
    return Leftovers(pooler) if pooler else None


def _shapes(match: Match, names: list[str]) -> Shapes:
    in_memory, wanted = match.keys.in_memory, {name for name in names if not roles.is_buffer(name)}
    sources = {in_memory.sources_of(name)[0]: name for name in match.keys.unknown}
    return {source: in_memory.tensors[name].shape for source, name in sources.items() if source in wanted}


def _shaped_like_the_missing(unused: Shapes, own: Match) -> Leftovers | None:
    lacking = {own.architecture.parameters[name].shape for name in own.comparison.missing_keys}
    if not (lacking and lacking <= set(unused.values())):
        return None
    return Leftovers([name for name in unused if unused[name] in lacking], own.architecture.name, own.missing_names)


def _has_no_head(match: Match) -> bool:
    """Whether the checkpoint has none of the class's. One that is only tied does not show that it was trained."""
    architecture = match.architecture
    stored = match.keys.in_memory.tensors.keys() & architecture.parameters.keys()
    return architecture.head not in stored and all(name.startswith(architecture.base_prefix) for name in stored)


def _named_like_a_head(unused: Shapes, best: Match, classes: Iterable[Architecture]) -> Leftovers | None:
    """Such as `score.0.weight`, where another class has `score.weight`."""
    wrappers, base = best.keys.prefix.removed.split("."), best.architecture.base_prefix
    modules = {name: next((step for step in name.split(".") if step not in wrappers), "") for name in unused}
    in_body = {base, *(name.removeprefix(f"{base}.").partition(".")[0] for name in best.architecture.parameters)}
    for other in classes:
        heads = {name.partition(".")[0] for name in other.parameters} - in_body - {other.base_prefix}
        if names := [name for name in unused if modules[name] in heads]:
            theirs = [name for name in other.parameters if name.partition(".")[0] == modules[names[0]]]
            return Leftovers(names, other.name, theirs)
    return None


def _shaped_like_a_head(unused: Shapes, architecture: Architecture) -> Leftovers | None:
    """One that leads back to the tokens, under any name."""
    embedding = architecture.parameters.get(architecture.embedding or "")
    names = [name for name in unused if embedding and unused[name] == embedding.shape and roles.layer_of(name) is None]
    return Leftovers(names) if names else None
