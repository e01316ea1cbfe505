"""The prefix that a wrapper has put before a model's names, or that a bare model's names lack."""

from collections import Counter
from collections.abc import Collection, Container
from typing import NamedTuple

from fsdpconv.names.rules import Rule, rule
from fsdpconv.names.templates import folded

_DEEPEST = 5
_MOST_CANDIDATES = 4


class Prefix(NamedTuple):
    """Both are dotted names, or empty."""

    removed: str = ""
    added: str = ""
    rules: tuple[Rule, ...] = ()
    outside: tuple[str, ...] = ()
    """The names that do not start with `removed`, and stay as they are."""


def likely_wrappers(names: Collection[str], known: Container[str], base: str) -> list[str]:
    """The prefixes behind which most names are `known`, with the class's `base` prefix or without. Best first."""
    votes: Counter[str] = Counter()
    for name in {(tuple(name.split(".")[:2]), folded(name)): name for name in names}.values():
        steps = name.split(".")
        for depth in range(min(len(steps), _DEEPEST)):
            rest = folded(".".join(steps[depth:]))
            # A name that needs the base prefix back counts a little less, so that it is not removed to be added.
            votes[".".join(steps[:depth])] += 3 if rest in known else 2 if f"{folded(base)}.{rest}" in known else 0
    most = max(votes.values(), default=0)
    return [prefix for prefix, count in votes.most_common(_MOST_CANDIDATES) if count and 3 * count >= most]


def changing(removed: str, names: Collection[str], known: Container[str], base: str) -> Prefix:
    """Remove `removed`, and add `base` to each top module that is known only under it."""
    start = f"{removed}." if removed else ""
    inside = [name.removeprefix(start) for name in names if name.startswith(start)]
    outside = tuple(name for name in names if not name.startswith(start))
    balance: Counter[str] = Counter()
    for top, rest in {(name.partition(".")[0], folded(name)) for name in inside}:
        balance[top] += (bool(base) and f"{folded(base)}.{rest}" in known) - (rest in known)
    moved = [top for top, count in balance.items() if count > 0]
    rules = [rule(f"{start}{top}.*", f"{base}.{top}.*") for top in moved]
    if removed:
        rules += [rule(f"{start}{top}.*", f"{top}.*") for top in balance if top not in moved]
        rules += [rule(f"{top}.*", f"{top}.*") for top in dict.fromkeys(name.partition(".")[0] for name in outside)]
        rules.append(rule(f"{start}*", "*"))  # For the way back, with tensors that the checkpoint lacks.
    return Prefix(removed, base if moved else "", tuple(rules), outside)
