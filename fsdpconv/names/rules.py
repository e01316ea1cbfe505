"""Rules from some names to others, and what a table of them makes of a set of tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fsdpconv.names.ops import Incomplete, Op, Operands, Position, ShapeMismatch, undone
from fsdpconv.names.templates import Gaps, Template, split
from fsdpconv.readers.wrappers import name_clash
from fsdpconv.tensors.lazy import LazyTensor, Tensors


class Rule(NamedTuple):
    """Tensors named as in `before` become, through `ops`, those named as in `after`. See templates.py.

    A numbered gap on one side only counts a series, which an Unstack makes or a Stack takes.
    """

    before: tuple[str, ...]
    after: tuple[str, ...]
    ops: tuple[Op, ...] = ()

    def inverse(self) -> Rule:
        return Rule(self.after, self.before, undone(self.ops))

    def within(self, before: str, after: str) -> Rule:
        """The rule for tensors that lie in a module, which has one of the given names on each side."""
        return Rule(
            tuple(f"{before}.{name}" for name in self.before), tuple(f"{after}.{name}" for name in self.after), self.ops
        )


def rule(before: str | Iterable[str], after: str | Iterable[str], *ops: Op) -> Rule:
    """A Rule, as a table writes it."""
    sides = [(side,) if isinstance(side, str) else tuple(side) for side in (before, after)]
    return Rule(sides[0], sides[1], ops)


@dataclass
class Translation:
    tensors: Tensors = field(default_factory=dict)
    sources: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each tensor that a rule changed, the names of those that it was made of."""
    unmatched: list[str] = field(default_factory=list)
    """The tensors that no rule was for. They are in `tensors` as they came, and so are the next two."""
    incomplete: list[str] = field(default_factory=list)
    """Those that were to be joined with others that are not there."""
    mismatched: list[str] = field(default_factory=list)
    """Those whose shapes do not suit their rule."""
    rules_used: set[int] = field(default_factory=set)

    def sources_of(self, name: str) -> tuple[str, ...]:
        return self.sources.get(name, (name,))

    def by_source(self, sources: Iterable[str]) -> dict[str, list[str]]:
        """For each of the names that were translated, the tensors that were made of it."""
        made: dict[str, list[str]] = {name: [] for name in sources}
        for name in self.tensors:
            for source in self.sources_of(name):
                made[source].append(name)
        return made

    def followed_by(self, later: Translation) -> Translation:
        """Both as one. `later` was made of this one's tensors."""
        sources = {
            name: tuple(first for middle in later.sources_of(name) for first in self.sources_of(middle))
            for name in later.tensors
            if name in later.sources or name in self.sources
        }
        incomplete = [first for name in later.incomplete for first in self.sources_of(name)]
        mismatched = [first for name in later.mismatched for first in self.sources_of(name)]
        return Translation(
            later.tensors, sources, self.unmatched, self.incomplete + incomplete, self.mismatched + mismatched
        )

    def add(self, name: str, tensor: LazyTensor, sources: tuple[str, ...] | None = None) -> None:
        if name in self.tensors:
            raise name_clash(self.sources_of(name)[0], sources[0] if sources else name, name)
        self.tensors[name] = tensor
        if sources:
            self.sources[name] = sources


_Batch = tuple[int, tuple[str, ...], tuple[str, ...]]
"""A rule, the gaps that both its sides have, and their values. Tensors that agree in these go through it together."""


class _Candidate(NamedTuple):
    rule: int
    slot: int
    template: Template
    shared: tuple[str, ...]
    series: list[str]


class Table:
    """Rules in order. The first that is for a name takes it, and nothing goes through two."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._templates: dict[str, Template] = {}
        self._by_words: dict[tuple[str, ...], list[tuple[int, int]]] = defaultdict(list)
        self._with_wildcard: list[tuple[int, int]] = []
        self._candidates: dict[tuple[str, ...], list[_Candidate]] = {}
        for number, each in enumerate(rules):
            for slot, text in enumerate(each.before):
                is_wild = ".*." in f".{text}."
                (self._with_wildcard if is_wild else self._by_words[tuple(split(text)[::2])]).append((number, slot))

    def _template(self, text: str) -> Template:
        if text not in self._templates:
            self._templates[text] = Template(text)
        return self._templates[text]

    def _candidate(self, number: int, slot: int) -> _Candidate:
        before = self._template(self.rules[number].before[slot])
        kept = self._template(self.rules[number].after[0]).numbers
        series = [gap for gap in before.numbers if gap not in kept]
        shared = sorted({*before.numbers, *"*" * before.has_wildcard} - set(series))
        return _Candidate(number, slot, before, tuple(shared), series)

    def _match(self, name: str) -> tuple[_Batch, Position] | None:
        """A large mixture has a million names, but few that differ in more than their numbers."""
        parts = split(name)
        if (candidates := self._candidates.get(words := tuple(parts[::2]))) is None:
            places = sorted([*self._by_words.get(words, ()), *self._with_wildcard])
            candidates = self._candidates[words] = [self._candidate(*place) for place in places]
        for number, slot, template, shared, series in candidates:
            if (gaps := template.match(name) if template.has_wildcard else template.match_numbers(parts)) is not None:
                value_of = gaps.__getitem__
                position = Position(slot, tuple(map(int, map(value_of, series))))
                return (number, shared, tuple(map(value_of, shared))), position
        return None

    def rules_for(self, names: Iterable[str]) -> list[Rule]:
        """The rules that take any of the names."""
        matches = filter(None, map(self._match, names))
        return [self.rules[number] for number in sorted({batch[0] for batch, _ in matches})]

    def translate(self, tensors: Tensors) -> Translation:
        if not self.rules:
            return Translation(tensors, unmatched=list(tensors))
        # A name that no rule is for is a batch of its own, and so keeps its place.
        batches: dict[_Batch | str, dict[Position, str]] = defaultdict(dict)
        for name in tensors:
            key, position = self._match(name) or (name, Position(0))
            batches[key][position] = name
        result = Translation()
        for key, batch in batches.items():
            if isinstance(key, str):
                result.add(key, tensors[key])
                result.unmatched.append(key)
            else:
                number, gaps, values = key
                result.rules_used.add(number)
                self._apply(self.rules[number], dict(zip(gaps, values, strict=True)), batch, tensors, result)
        return result

    def _apply(self, each: Rule, gaps: Gaps, batch: dict[Position, str], tensors: Tensors, result: Translation) -> None:
        names = tuple(batch.values())
        if not each.ops and each.before == each.after:
            for name in names:
                result.add(name, tensors[name])
            return
        operands: Operands = {position: tensors[name] for position, name in batch.items()}
        try:
            for op in each.ops:
                operands = op.apply(operands)
        except (Incomplete, ShapeMismatch) as obstacle:
            for name in names:
                result.add(name, tensors[name])
            (result.mismatched if isinstance(obstacle, ShapeMismatch) else result.incomplete).extend(names)
            return
        for (slot, numbers), tensor in operands.items():
            template = self._template(each.after[slot])
            series = [gap for gap in template.numbers if gap not in gaps]
            name = template.fill(gaps | dict(zip(series, map(str, numbers), strict=True)))
            result.add(name, tensor, None if tensors.get(name) is tensor and name in names else names)
