"""How one set of tensors fits one class."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from fsdpconv.fit.architecture import Architecture
from fsdpconv.fit.authorities import Authority
from fsdpconv.fit.comparison import Comparison
from fsdpconv.fit.spelling import Spelling
from fsdpconv.model.config import Config
from fsdpconv.names.naming import Naming
from fsdpconv.names.rules import Table
from fsdpconv.tensors.lazy import Tensors


@dataclass(frozen=True)
class Circumstances:
    """What is known of the tensors besides their names and shapes."""

    saved_by_transformers: bool = False
    keeps_bare_names: bool = False
    """Whether names without the class's base prefix are meant so, and do not show that a bare model was trained."""
    expects_gaps: bool = False
    """Whether the user has left tensors out, or wants them filled in."""
    fills_gaps: bool = False
    """Whether what is missing will be taken from the base model."""
    is_class_chosen: bool = False
    """Whether the config's class was set for these tensors, and is not just that of the model they started from."""
    quantized: Collection[str] = ()
    """The modules that hold codes and scales in place of a plain weight."""
    left_out: Tensors = field(default_factory=dict)
    renamed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The earlier names of the tensors that --rename may have changed."""


@dataclass(frozen=True)
class Fit:
    authority: Authority
    config: Config
    """With the vocabulary and the labels that the tensors have."""
    spelling: Spelling
    comparison: Comparison
    base: Spelling | None
    """How the weights of --model spell this class's names, which is how it is published."""
    rivals: tuple[str, ...] = ()
    """Other classes that the tensors fit just as well."""
    part_of: str | None = None
    """The config's own class, if the tensors may as well be that one's with some missing."""
    is_of_a_part: bool = False
    """Whether `config` is one that was nested in the given one."""

    @property
    def architecture(self) -> Architecture:
        return self.spelling.vocabulary.architecture

    @property
    def changes_forms(self) -> bool:
        """Whether publishing does more than change a prefix."""
        target, forms = self.base.used if self.base else {}, self.spelling.vocabulary.forms
        return any(form != target.get(number, forms[number].published) for number, form in self.spelling.used.items())

    def naming(self) -> Naming:
        return self.spelling.naming(self.base.used if self.base else {})

    def base_naming(self) -> Naming | None:
        return self.base.naming(self.base.used, modernise=True) if self.base else None

    @cached_property
    def _from_memory(self) -> Table:
        return self.spelling.vocabulary.from_memory(self.base.used if self.base else {})

    def published(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For each of the class's names in memory, the published names of what it holds."""
        outlines: Tensors = {name: self.architecture.parameters[name].outline() for name in names}
        translation = self._from_memory.translate(outlines)
        found: dict[str, list[str]] = {name: [] for name in outlines}
        for published in translation.tensors:
            for source in translation.sources_of(published):
                found[source].append(published)
        return found
