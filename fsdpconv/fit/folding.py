"""Makes one rule of those that differ only in the numbers of layers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

from fsdpconv.fit.formulas import NUMBERS
from fsdpconv.names.rules import Rule
from fsdpconv.names.templates import folded

_NUMBERED_STEP = re.compile(r"(?:^|(?<=[._]))([0-9]+)(?=\.|$)")


def fold_rules(rules: Iterable[Rule]) -> list[Rule]:
    alike: dict[object, list[Rule]] = defaultdict(list)
    for rule in rules:
        alike[folded(rule.before[0])].append(rule)
    return [folded_rule for group in alike.values() for folded_rule in _fold(group)]


def _fold(group: list[Rule]) -> list[Rule]:
    """With as many gaps as can be had without two rules claiming one name. Earlier numbers are tried first."""
    count = min(len(_NUMBERED_STEP.findall(group[0].before[0])), len(NUMBERS))
    for size in range(count, 0, -1):
        for places in combinations(range(count), size):
            if (candidates := _with_gaps(group, places)) is not None:
                return candidates
    return group


def _with_gaps(group: list[Rule], places: Sequence[int]) -> list[Rule] | None:
    """`places` says which of the numbers in the names in memory become gaps."""
    instances: dict[tuple[str, ...], list[Rule]] = defaultdict(list)
    for rule in group:
        instances[tuple(_gapped(name, places) for name in rule.before)].append(rule)
    result = []
    for before, rules in instances.items():
        wanted = [[_NUMBERED_STEP.findall(rule.before[0])[place] for place in places] for rule in rules]
        after = [_template([rule.after[slot] for rule in rules], wanted) for slot in range(len(rules[0].after))]
        if None in after or len({repr(rule.ops) for rule in rules}) > 1:
            return None
        result.append(Rule(before, tuple(map(str, after)), rules[0].ops))
    return result


def _template(names: list[str], wanted: list[list[str]]) -> str | None:
    """The one template that gives each name from its wanted numbers, if there is one."""
    numbers = [_NUMBERED_STEP.findall(name) for name in names]
    if len({len(found) for found in numbers}) > 1:
        return None
    for places in combinations(range(len(numbers[0])), len(wanted[0])):
        templates = {_gapped(name, places) for name in names}
        if len(templates) == 1 and [[found[place] for place in places] for found in numbers] == wanted:
            return templates.pop()
    return None


def _gapped(name: str, places: Sequence[int]) -> str:
    pieces = _NUMBERED_STEP.split(name)
    for gap, place in zip(NUMBERS, places, strict=False):
        if 2 * place + 1 < len(pieces):
            pieces[2 * place + 1] = f"{{{gap}}}"
    return "".join(pieces)
