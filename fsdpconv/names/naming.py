"""A way of naming a model's tensors, known by how it leads to the published names."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from fsdpconv.errors import Error
from fsdpconv.names.rules import Rule, Table, Translation
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import LazyTensor, Outline, Shape, Tensors


@dataclass(frozen=True)
class Naming:
    name: str
    rules: tuple[Rule, ...] = ()
    """From these names to the published ones."""
    foreign: bool = False
    """Whether every tensor needs a rule, because the published model shares no names with this one."""
    is_redundant: Callable[[str, LazyTensor], bool] | None = None
    """Tells the tensors that the published model has no place for, and gives the same outputs without."""
    obstacle: Error | None = None
    """Why these names, though recognised, cannot be published."""
    caveat: str | None = None
    """What the user should know if they are published as far as the rules go."""

    @cached_property
    def _table(self) -> Table:
        return Table(self.rules)

    def applies_to(self, names: Iterable[str]) -> bool:
        return bool(self._table.rules_for(names))

    def as_spelled_in(self, names: Iterable[str]) -> Naming:
        """Several spellings may lead to one published name. On the way back, prefer those that `names` have."""
        used = self._table.rules_for(names)
        others = [rule for rule in self.rules if rule not in used]
        return replace(self, rules=(*used, *others))

    def to_published(self, tensors: Tensors) -> Translation:
        return self._table.translate(tensors)

    def from_published(self, tensors: Tensors) -> Translation:
        return Table([rule.inverse() for rule in self.rules]).translate(tensors)

    def published_shapes(self, name: str, shape: Shape) -> dict[str, Shape]:
        """What one tensor of a model would be published as."""
        translation = self.to_published({name: Outline(F32, shape)})
        return {published: tensor.shape for published, tensor in translation.tensors.items()}


PUBLISHED = Naming("published")
