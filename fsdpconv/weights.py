"""The value that passes from stage to stage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from fsdpconv.model.config import Config
from fsdpconv.quantization.detection import modules_with_codes
from fsdpconv.tensors.lazy import Tensors


class Kind(Enum):
    MODEL = auto()
    ADAPTER = auto()
    """A LoRA adapter, named as in its own file."""
    PEFT_STATE = auto()
    """A PEFT model's tensors, kept as they were stored."""
    TRAINING_STATE = auto()
    """An optimizer's state, or anything else that is no model."""


@dataclass(frozen=True)
class Weights:
    """Never changed in place, and nor is anything in it."""

    tensors: Tensors
    kind: Kind
    fingerprint: tuple[object, ...]
    """What decided the values, besides the options. Work is resumed, or shared, only where this is equal."""
    config: Config | None = None
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The stored names that each tensor was made from, where those are not just its own."""
    stored: tuple[Tensors, ...] = ()
    """The tensors of each checkpoint that these were made from, as the model had them in training."""
    is_dequantized: bool = False
    """Whether some tensors are codes times scales, in float32, and have yet to be rounded."""
    unmerged: frozenset[str] = frozenset()
    """After a merge, those of the `origins` that are the base model's own weights still."""

    def origins_of(self, name: str) -> tuple[str, ...]:
        return self.origins.get(name, (name,))

    def quantized_modules(self) -> set[str]:
        """Those that hold codes and scales in place of a plain weight."""
        return modules_with_codes(self.tensors, is_stated=self.config is not None and self.config.states_quantization)

    def with_fingerprint(self, *facts: object) -> Weights:
        return replace(self, fingerprint=(*self.fingerprint, *facts))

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


class Summary(NamedTuple):
    loads: bool | None = None
    """Whether the weights are all of a model's. None if they were not checked against one."""
    detail: str = ""
    """A sentence on which class opens them; or, if they were not checked, a clause on why."""

    def __str__(self) -> str:
        return f"Not checked against a model: {self.detail}." if self.loads is None and self.detail else self.detail
