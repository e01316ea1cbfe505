"""Reads an optimizer's state dict, in each of the ways in which trainers nest or flatten one."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError, UnsupportedError, parsing
from fsdpconv.flat.units import is_flat
from fsdpconv.names.saved_files import is_plain
from fsdpconv.readers.checkpoint import Value, dotted
from fsdpconv.regexes import regex
from fsdpconv.tensors.computed import item
from fsdpconv.tensors.copies import copies_of
from fsdpconv.tensors.lazy import LazyTensor, Tensors, built
from fsdpconv.text import some
from fsdpconv.training.optimizer.finding import Found

Key = int | str
"""A parameter's name, or its number."""
Leaf = LazyTensor | Value

MOMENTS = ("exp_avg", "exp_avg_sq")
_FIELDS = {*MOMENTS, "max_exp_avg_sq", "step"}
_GROUPS = regex(r"((?:.*\.)?)param_groups(?:\.(.+)\.([^.]+))?")


class Group(NamedTuple):
    settings: dict[str, Any]
    members: list[Key]


class Saved(NamedTuple):
    groups: list[Group]
    moments: dict[Key, Tensors]
    """A parameter that has had no gradient yet has none."""
    steps: dict[Key, Leaf]


def read_saved(found: Found) -> Saved:
    checkpoint = found.checkpoint
    leaves: dict[str, Leaf] = {
        dotted(path): leaf for each in (checkpoint.values, checkpoint.tensors) for path, leaf in each.items()
    }
    listings = {name: match for name in leaves if "param_groups" in name and (match := _GROUPS.fullmatch(name))}
    roots = {match[1] for match in listings.values()}
    if len(roots) > 1:
        raise AmbiguousError(f"It is that of several optimizers: {some(sorted(root[:-1] for root in roots))}.")
    if not roots:
        raise UnsupportedError("It has no param_groups, as the state dict of one of torch's optimizers does.")
    start = f"{min(roots)}state."
    if stray := [name for name in map(dotted, found.paths) if not name.startswith(start)]:
        raise UnsupportedError(f"It is not the state dict of one of torch's optimizers, since it has {stray[0]}.")

    states: dict[str, dict[str, Leaf]] = defaultdict(dict)
    for name, leaf in leaves.items():
        if name.startswith(start):
            key, _, field = name.removeprefix(start).rpartition(".")
            if key:  # Otherwise it is a state that is empty.
                states[key][field] = leaf
    _require_adam(states)
    with parsing(found.candidate):
        groups, keys = _groups({match[2]: {} for match in listings.values()}, listings, leaves)
    if unlisted := states.keys() - keys.keys():
        raise DamagedError(f"It has moments for {min(unlisted)}, which is in none of its groups.")
    moments = {
        keys[key]: {f: t for f, t in state.items() if f != "step" and isinstance(t, LazyTensor)}
        for key, state in states.items()
    }
    return Saved(groups, moments, {keys[key]: state["step"] for key, state in states.items() if "step" in state})


def _require_adam(states: dict[str, dict[str, Leaf]]) -> None:
    if not states:
        raise UnsupportedError("Its state is inside an object of its own class, and no plain dict.")
    for key, state in states.items():
        tensors = {field for field, leaf in state.items() if isinstance(leaf, LazyTensor) and leaf.dtype.castable}
        if not (tensors >= set(MOMENTS) and state.keys() <= _FIELDS & (tensors | {"step"})):
            raise UnsupportedError(f"It is not plain Adam's: parameter {key} has {some(state, 6)}.")


def agreed(leaf: Leaf, what: str) -> Any:
    """A plain value, which every rank that stored one must have stored alike."""
    copies = [load() for load in leaf.loaders] if isinstance(leaf, Value) else [t for _, t in copies_of(built(leaf))]
    first, *others = map(_with_numbers, copies)
    if any(other != first for other in others):
        raise DamagedError(f"The ranks differ in {what}, so their files are from different steps.", Code.MIXED_RANKS)
    return first


def _with_numbers(node: Any) -> Any:
    """A learning rate may be a tensor."""
    if isinstance(node, LazyTensor):
        return item(node)
    if isinstance(node, list | tuple):
        return type(node)(map(_with_numbers, node))
    return {key: _with_numbers(value) for key, value in node.items()} if isinstance(node, dict) else node


def _groups(
    fields: dict[str | None, dict[str, Any]], listings: dict[str, re.Match[str]], leaves: dict[str, Leaf]
) -> tuple[list[Group], dict[str, Key]]:
    """Also gives, for each key of the state, what stands for it in the groups."""
    listed: list[dict[str, Any]] = []
    for name, match in listings.items():
        if match[2] is None:
            listed = agreed(leaves[name], "param_groups")
        else:
            fields[match[2]][match[3]] = agreed(leaves[name], name)
    if not listed and all("params" in group for group in fields.values()):
        listed = [fields[str(number)] for number in range(len(fields))]
    elif not listed:  # A flattened state dict repeats a group's settings for each of its parameters.
        alike: dict[str, dict[str, Any]] = {}
        for parameter, own in fields.items():
            own.pop("param_names", None)
            alike.setdefault(repr(sorted(own.items())), own | {"params": []})["params"].append(parameter)
        listed = list(alike.values())

    groups, keys = [], dict[str, Key]()
    for group in listed:
        own, names = group["params"], group.get("param_names") or []
        is_named = names and not any(map(is_flat, names)) and all(type(key) is int for key in own)
        members = list(names if is_named else own)
        if not all(type(key) in (int, str) for key in members) or not keys.keys().isdisjoint(map(str, own)):
            raise ValueError("its groups do not list each parameter once")
        keys |= dict(zip(map(str, own), members, strict=True))
        groups.append(Group(_settings(group), members))
    return groups, keys


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in group.items() if name not in ("params", "param_names")}
    for name, value in settings.items():
        if not (isinstance(name, str) and is_plain(value)):
            raise UnsupportedError(f"Its setting {name} is no plain value, as all of Adam's are.")
        if name in ("bias_correction", "correct_bias") and not value:
            raise UnsupportedError(f"It ran without {name}, which torch's Adam cannot.")
    return settings
