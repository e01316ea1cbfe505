"""What the stages hand on besides the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache

from fsdpconv.lora.merge import Lora
from fsdpconv.matching.match import Match
from fsdpconv.model import roles
from fsdpconv.model.assets.file import Assets
from fsdpconv.model.config import Config
from fsdpconv.names.naming import PUBLISHED, Naming
from fsdpconv.pipeline.sentence_transformer import LaterModules
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.tensors.scanning import Scanned
from fsdpconv.weights import Kind, Summary, Weights


class Role(Enum):
    PARAMETER = auto()
    BUFFER = auto()
    OTHER = auto()
    """It lies outside the model, or nothing says what it is."""


@dataclass(frozen=True)
class Resolved:
    """What `resolve` has found out about the tensors."""

    match: Match | None = None
    """None if the model is not known, or the tensors are no whole model's."""
    given_config: Config | None = None
    """As it was before it got the class and the sizes that the tensors have."""
    naming: Naming = PUBLISHED
    """The names that the tensors have now."""
    stored_naming: Naming = PUBLISHED
    """The names that they had in the checkpoint."""
    left_out: Tensors = field(default_factory=dict)
    """What the user's patterns have removed."""
    lora: Lora | None = None
    modules: LaterModules | None = None

    def names_for(self, names: Iterable[str], tensors: Tensors) -> dict[str, list[str]]:
        """For each of the class's names in memory, what the `tensors` that hold it are called, or would be."""
        published = self.match.published(names) if self.match else {}
        if self.naming is PUBLISHED:
            return published
        # Under --names stored. The tensors that are there show which of several spellings the checkpoint has.
        current = self.naming.stored_names(name for each in published.values() for name in each)
        known = self.naming.to_published(tensors)
        current |= {name: list(known.sources_of(name)) for name in current.keys() & known.tensors.keys()}
        return {
            name: list(dict.fromkeys(own for one in each for own in current[one])) for name, each in published.items()
        }

    def roles(self, weights: Weights) -> Callable[[str], Role]:
        """Tells what a tensor is to the model.

        Nothing is worked out until it is asked, which a sound model never is.
        """
        match = self.match

        @cache
        def by_class() -> dict[str, Role]:
            if match is None:
                return {}
            outside = {name.split(".")[-2:][0] for name in match.comparison.outside}
            found = {name: Role.OTHER for name in weights.tensors if name.split(".")[-2:][0] in outside}
            parameters = match.architecture.parameters
            for name, own_names in self.names_for(parameters, weights.tensors).items():
                found |= dict.fromkeys(own_names, Role.BUFFER if parameters[name].is_buffer else Role.PARAMETER)
            return found

        def role_of(name: str) -> Role:
            if name in by_class():
                return by_class()[name]
            if roles.is_buffer(name):
                return Role.BUFFER
            # With a class, what is left are quantized weights, or tensors under names of the user's.
            is_parameter = match is not None or weights.kind is Kind.ADAPTER or roles.is_parameter(name)
            return Role.PARAMETER if is_parameter and weights.kind is not Kind.TRAINING_STATE else Role.OTHER

        return role_of


@dataclass(frozen=True, kw_only=True)
class Result(Weights):
    """The weights as they will be written, with what a writer or a report needs besides."""

    resolved: Resolved
    summary: Summary
    assets: Assets
    """The files that go beside the weights."""
    moments: dict[str, Scanned] = field(default_factory=dict)
    """The optimizer's, where those are written too."""
