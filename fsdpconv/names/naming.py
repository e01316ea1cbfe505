"""A way of naming a model's tensors, known by how it leads to the published names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fsdpconv.errors import Error
from fsdpconv.names.rules import Rule, Table, Translation
from fsdpconv.problems import Problem
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import LazyTensor, MetaTensor, Tensors


@dataclass(frozen=True)
class Naming:
    name: str
    stages: tuple[Sequence[Rule], ...] = ()
    """Tables that lead, one after the other, from these names to the published ones."""
    is_a_trainers: bool = False
    """Whether these are a trainer's own names. The first table must then have a rule for every tensor."""
    is_redundant: Callable[[str, LazyTensor], bool] = lambda name, tensor: False
    """Tells the tensors that the published model has no place for, and gives the same outputs without."""
    obstacle: Error | None = None
    """Why these names, though recognised, cannot be published."""
    caveat: str | None = None
    """What the user should know if they are published as far as the rules go."""
    heads: tuple[str, ...] = ()
    """The output head's names, if the trainer stores none of them where it ties the head to the embedding."""
    is_tied: bool = False
    """Whether the run's stored settings say that it did."""
    remarks: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    """These two are for when they have been published."""

    @cached_property
    def _tables(self) -> list[Table]:
        return [Table(rules) for rules in self.stages]

    def then(self, later: Naming) -> Naming:
        """This naming, whose result has the `later` one."""
        return replace(
            self if self.stages else later,
            stages=(*self.stages, *later.stages),
            obstacle=self.obstacle or later.obstacle,
            caveat=self.caveat or later.caveat,
        )

    def followed_by(self, rules: Sequence[Rule]) -> Naming:
        return replace(self, stages=(*self.stages, rules))

    def to_published(self, tensors: Tensors) -> Translation:
        return translate(self._tables, tensors)

    def from_published(self, tensors: Tensors) -> Translation:
        return translate([Table([rule.inverse() for rule in rules]) for rules in reversed(self.stages)], tensors)

    def stored_names(self, published: Iterable[str]) -> dict[str, list[str]]:
        """For each published name, what the tensors that hold it are called in this naming."""
        tensors: Tensors = dict.fromkeys(published, MetaTensor(F32, ()))
        return self.from_published(tensors).by_source(tensors)


PUBLISHED = Naming("published")


def translate(tables: Sequence[Table], tensors: Tensors) -> Translation:
    result = tables[0].translate(tensors) if tables else Translation(tensors)
    for table in tables[1:]:
        if table.rules:
            result = result.followed_by(table.translate(result.tensors))
    return result


def used_rules_first(rules: Sequence[Rule], names: Iterable[str]) -> list[Rule]:
    """Several spellings may lead to one published name. For the way back, put first those that `names` have."""
    used = Table(rules).rules_for(names)
    taken = {rule.before for rule in used}
    return [*used, *(rule for rule in rules if rule.before not in taken)]
