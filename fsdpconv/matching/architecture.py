"""One model class under one config: the tensors that it has in memory, and how they are published."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fsdpconv.model.config import Config
from fsdpconv.names.rules import Rule
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import MetaTensor, Shape


class Parameter(NamedTuple):
    """An entry of the model's state dict."""

    shape: Shape
    is_buffer: bool = False
    is_saved: bool = True
    """False for what the class computes anew, and save_pretrained leaves out."""
    is_optional: bool = False
    """Whether the class declares that it loads as well without."""
    fp32_instead_of: tuple[str, ...] = ()
    """The dtypes that transformers does not round it to."""

    def meta_tensor(self) -> MetaTensor:
        return MetaTensor(F32, self.shape)


@dataclass(frozen=True)
class Architecture:
    name: str
    source: str
    """How this is known, in words that can follow "by"."""
    parameters: dict[str, Parameter]
    """In the model's own order."""
    rules: Sequence[Rule] = ()
    """To the published names, for the tensors that have others."""
    variants: Sequence[Rule] = ()
    """To further forms in which such models are published, and that from_pretrained reads."""
    scopes: dict[str, str] = field(default_factory=dict)
    """The published prefix of each sub-model that has another one in memory."""
    ties: dict[str, str] = field(default_factory=dict)
    """For each further name of a shared tensor, the name that it is saved under."""
    can_untie: bool = True
    """Whether tie_word_embeddings does nothing but tie. In T5 it also switches a scaling."""
    base_prefix: str = ""
    """Where a class with a head keeps the bare model."""
    embedding: str | None = None
    head: str | None = None
    """The token embedding, and the weight that leads back to tokens."""
    ignored: Sequence[str] = ()
    """Regular expressions for the names that from_pretrained skips without a warning."""
    unpublishable: Sequence[str] = ()
    """Tensors that save_pretrained changes in a way that we have no operation for."""
    has_transposed_experts: bool = False
    """Whether it declares that its stacks of experts are (expert, in, out)."""

    def untied_as_in(self, config: Config) -> Architecture:
        """transformers 5 builds T5 1.1 tied although its config says not to, and unties it as the weights load."""
        # An encoder and a decoder that were put together each keep a config of their own.
        part = config.fields.get((self.head or "").partition(".")[0])
        is_tied_in_its_part = isinstance(part, dict) and part.get("tie_word_embeddings", True) is True
        if not config.states_untied or is_tied_in_its_part or self.head not in self.ties:
            return self
        return replace(self, ties={alias: kept for alias, kept in self.ties.items() if alias != self.head})
