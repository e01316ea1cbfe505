"""One model class under one config: the tensors that it has in memory, and how they are published."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fsdpconv.names.rules import Rule
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import Outline, Shape

Size = int | tuple[int, ...]
"""An axis's size, or the sizes that it may have. No sizes at all means that any will do."""


class Parameter(NamedTuple):
    """An entry of the model's state dict."""

    sizes: tuple[Size, ...] | None
    """None if not even the number of axes is known."""
    is_buffer: bool = False
    is_saved: bool = True
    """False for what the class computes anew, and save_pretrained leaves out."""
    needed_with: str | None = None
    """For a tensor that the model may lack: the module whose presence calls for it."""
    fp32_instead_of: tuple[str, ...] = ()
    """The dtypes that transformers does not round it to."""

    def admits(self, shape: Shape) -> bool:
        if self.sizes is None or self.sizes == shape:
            return True
        return len(shape) == len(self.sizes) and all(
            found == size or (isinstance(size, tuple) and (not size or found in size))
            for found, size in zip(shape, self.sizes, strict=True)
        )

    def outline(self) -> Outline:
        """A tensor that would do."""
        return Outline(F32, tuple(size if isinstance(size, int) else max(size, default=2) for size in self.sizes or ()))

    def __str__(self) -> str:
        sizes = [str(size) if isinstance(size, int) else "|".join(map(str, size)) or "any" for size in self.sizes or ()]
        return f"[{', '.join(sizes)}]"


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
    """Regular expressions for the names that from_pretrained passes over without a word."""
    unpublishable: Sequence[str] = ()
    """Tensors that save_pretrained changes in a way that we have no operation for."""
    has_transposed_experts: bool = False
    """Whether it declares that its stacks of experts are (expert, in, out)."""
