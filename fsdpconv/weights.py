"""The value that each step takes and returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from fsdpconv.flat.layout import FlatLayout
from fsdpconv.flat.units import Unit
from fsdpconv.lora.model import AdaptedModel
from fsdpconv.lora.placement import Placement
from fsdpconv.lora.settings import Settings
from fsdpconv.lora.split import PeftTensors
from fsdpconv.matching.match import Match
from fsdpconv.model.assets.file import Assets
from fsdpconv.model.config import Config
from fsdpconv.model.sentence_transformer import SentenceTransformerFolder
from fsdpconv.names.naming import PUBLISHED, Naming
from fsdpconv.pipeline.verdict import Summary
from fsdpconv.readers.subtrees import Selection
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import MetaTensor, Tensors


class Kind(Enum):
    MODEL = auto()
    ADAPTER = auto()
    """A LoRA adapter, named as in its own file."""
    PEFT_STATE = auto()
    """A PEFT model's tensors, kept as they were stored."""
    TRAINING_STATE = auto()
    """An optimizer's state, or anything else that is no model."""


class Patterns(NamedTuple):
    """The user's patterns that have matched nothing yet."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    rename: tuple[str, ...] = ()
    included: frozenset[str] = frozenset()
    """The stored names that the other includes matched, while the choice waits for these."""


class Lora(NamedTuple):
    tensors: PeftTensors
    settings: Settings
    model: AdaptedModel | None
    """None if it is not known."""
    placements: Sequence[Placement] = ()
    """Of a merge."""


class Embedding(NamedTuple):
    """What a sentence-transformers model has besides its transformer."""

    encoder: SentenceTransformerFolder
    tensors: Tensors
    origins: Mapping[str, tuple[str, ...]]
    is_certain: bool
    """Whether the checkpoint itself is of such a model, and not only its base."""


@dataclass(frozen=True)
class Weights:
    """Never changed in place, and nor is anything in it."""

    tensors: Tensors
    kind: Kind
    selection: Selection
    """The sub-tree of the checkpoint that these came from."""
    identity: tuple[object, ...]
    """What decided the values, besides the options. Work is resumed, or shared, only where this is equal."""
    naming: Naming = PUBLISHED
    """The names that the tensors have now."""
    stored_naming: Naming = PUBLISHED
    """The names that they had in the checkpoint."""
    config: Config | None = None
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The stored names that each tensor was made from, where those are not just its own."""
    patterns: Patterns = field(default_factory=Patterns)
    units: Mapping[str, Unit] = field(default_factory=dict)
    """FSDP1's flat parameters, by their stored names."""
    layout: FlatLayout | None = None
    """What the units were cut by, in flat order."""
    lora: Lora | None = None
    embedding: Embedding | None = None
    left_out: Tensors = field(default_factory=dict)
    """What the user's patterns have removed, under the names that the tensors have now."""
    fit: Match | None = None
    """None if the model is not known."""
    verdict: Summary = Summary()  # noqa: RUF009 - a tuple
    stored: tuple[Tensors, ...] = ()
    """The tensors of each checkpoint that these were made from, as the model had them in training."""
    assets: Assets = field(default_factory=dict)
    """The files that go beside the weights."""
    token_count: Callable[[], int | None] = lambda: None
    """Of the tokenizer, which is slow to parse."""
    steps_done: int = 0

    @property
    def encoder(self) -> SentenceTransformerFolder | None:
        return self.embedding.encoder if self.embedding else None

    def origins_of(self, name: str) -> tuple[str, ...]:
        return self.origins.get(name, (name,))

    def with_fingerprint(self, *facts: object) -> Weights:
        return replace(self, identity=(*self.identity, *facts))

    def remade(self, tensors: Tensors, sources: Mapping[str, tuple[str, ...]]) -> Weights:
        """With other tensors. `sources` says, for each that has a new name, which of today's it was made of."""
        origins = {name: self.origins[name] for name in tensors.keys() & self.origins.keys()}
        for name, made_of in sources.items():
            origins[name] = tuple(origin for source in made_of for origin in self.origins_of(source))
        return replace(self, tensors=tensors, origins=origins)

    def without(self, names: set[str]) -> Weights:
        if not names:
            return self
        return self.remade({name: tensor for name, tensor in self.tensors.items() if name not in names}, {})

    def leaving_out(self, names: set[str]) -> Weights:
        """Without tensors that the user does not want, which the model may miss."""
        left_out = {name: tensor for name, tensor in self.tensors.items() if name in names}
        return replace(self.without(names), left_out=self.left_out | left_out)

    def stored_names_for(self, published: Iterable[str]) -> dict[str, list[str]]:
        """For each published name, what the checkpoint would call the tensors that hold it."""
        meta_tensors: Tensors = {name: MetaTensor(F32, ()) for name in published}
        as_stored = self.stored_naming.from_published(meta_tensors)
        names: dict[str, list[str]] = {name: [] for name in meta_tensors}
        for stored in as_stored.tensors:
            for name in as_stored.sources_of(stored):
                names[name].append(stored)
        return names

    def names_for(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For each of the model's names in memory, what the tensors that hold it are called now, or would be."""
        published = self.fit.published(names) if self.fit else {}
        if self.naming is PUBLISHED:
            return published
        meta_tensors: Tensors = {name: MetaTensor(F32, ()) for each in published.values() for name in each}
        known = self.naming.to_published(self.tensors)
        absent = self.naming.from_published(meta_tensors)
        current: dict[str, tuple[str, ...]] = {
            source: (name,) for name in absent.tensors for source in absent.sources_of(name)
        }
        current |= {name: known.sources_of(name) for name in meta_tensors.keys() & known.tensors.keys()}
        return {
            name: list(dict.fromkeys(own for one in each for own in current[one])) for name, each in published.items()
        }
