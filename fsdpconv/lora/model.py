"""The model that an adapter was put into, under the names that it had then."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from fsdpconv.lora.settings import Settings
from fsdpconv.lora.split import PeftTensors
from fsdpconv.matching.architecture import Architecture
from fsdpconv.matching.keys import Choice, KnownKeys, Prefix, map_published_keys
from fsdpconv.matching.match import Hints
from fsdpconv.matching.matcher import Matcher
from fsdpconv.matching.sources import BaseHeaders
from fsdpconv.matching.text_side import TextSide, find_text_side
from fsdpconv.model.classes import task_of
from fsdpconv.names.naming import translate
from fsdpconv.names.rules import Table, Translation
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import MetaTensor, Shape, Tensors

_BARE = "FEATURE_EXTRACTION"


def find_adapted_model(
    peft: PeftTensors, settings: Settings, matcher: Matcher, base: Matcher | None, *, is_class_chosen: bool
) -> AdaptedModel | None:
    """Matches the weights that the adapter is for, and the whole tensors that come with it. `base` is for --model."""
    tensors = {name: each for name, each in (peft.base | peft.saved).items() if name.endswith((".weight", ".bias"))}
    for module in peft.tokens:
        tensors.setdefault(f"{module}.weight", MetaTensor(F32, ()))
    targeted = [name.rpartition(".")[2] for name in settings.fields.get("target_parameters") or ()]
    for target in peft.targets:
        leaves = [leaf for leaf in targeted if settings.lists("target_parameters", f"{target.name}.{leaf}")]
        usual = "down_proj" if target.name.endswith(".experts") else "weight"
        shape = (*target.up.shape[:1], *target.down.shape[-1:])
        tensors.setdefault(f"{target.name}.{leaves[0] if leaves else usual}", MetaTensor(F32, shape))
    task = str(settings.fields.get("task_type"))
    if task == _BARE and not any(peft.wrappers):
        task = ""  # People give it to any class. It only tells whether a `model.` before PEFT's names is a wrapper's.
    match = matcher.match(tensors, Hints(is_adapter=True, task=task, is_class_chosen=is_class_chosen))
    if match is None:
        return None
    # The tensors that the adapter does not touch take after those that it does.
    known_keys, used = match.keys.known_keys, match.keys.used
    has_old_names = any(form is not known_keys.forms[number].memory for number, form in used.items())
    forms = {
        n: used.get(n, each.published if has_old_names else each.memory) for n, each in enumerate(known_keys.forms)
    }
    is_ordered = not isinstance(match.source, BaseHeaders)
    return AdaptedModel(known_keys, match.keys.prefix, forms, has_old_names, is_ordered, find_text_side(match, base))


@dataclass(frozen=True)
class AdaptedModel:
    known_keys: KnownKeys
    prefix: Prefix
    """Leads from the adapter's names to the class's."""
    forms: Choice
    has_old_names: bool
    """An adapter from transformers 4 has the published names, and one from 5 those in memory."""
    is_ordered: bool
    """Whether the tensors are known in the model's own order."""
    text_side: TextSide | None
    """If it is the language model of a multimodal base, opened in a class of its own."""

    @property
    def architecture(self) -> Architecture:
        return self.known_keys.architecture

    @property
    def task(self) -> str | None:
        """PEFT needs none for a bare model."""
        task = task_of(self.architecture.name)
        return None if task == _BARE else task

    @cached_property
    def _to_adapter(self) -> Table:
        return Table([rule.inverse() for rule in self.prefix.rules])

    @cached_property
    def _meta_tensors(self) -> Translation:
        meta_tensors: Tensors = {
            name: parameter.meta_tensor() for name, parameter in self.architecture.parameters.items()
        }
        return translate([self.known_keys.from_memory(self.forms), self._to_adapter], meta_tensors)

    @cached_property
    def _names(self) -> dict[str, str]:
        """The adapter's name for each name in memory."""
        return {source: name for name in self._meta_tensors.tensors for source in self._meta_tensors.sources_of(name)}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of every tensor, in order."""
        return {name: tensor.shape for name, tensor in self._meta_tensors.tensors.items()}

    @cached_property
    def parameters(self) -> list[str]:
        """The tensors that are no buffers."""
        described, sources_of = self.architecture.parameters, self._meta_tensors.sources_of
        return [name for name in self.shapes if not described[sources_of(name)[0]].is_buffer]

    @cached_property
    def modules(self) -> set[str]:
        """Those that have tensors of their own."""
        return {name.rpartition(".")[0] for name in self.shapes}

    @cached_property
    def tied_groups(self) -> list[list[str]]:
        groups: dict[str, list[str]] = {}
        for alias, kept in self.architecture.ties.items():
            groups.setdefault(kept, [kept]).append(alias)
        return [[self._names[name] for name in names if name in self._names] for names in groups.values()]

    @cached_property
    def embedding(self) -> str | None:
        return self._names.get(self.architecture.embedding or "")

    @cached_property
    def head(self) -> str | None:
        return self._names.get(self.architecture.head or "")

    def renamed(self, base: Tensors) -> Tensors:
        """A published model's weights, under the adapter's names."""
        base = self.text_side.of_whole(base) if self.text_side else base
        naming = map_published_keys(base, self.known_keys).naming(self.forms, modernise=True)
        return self._to_adapter.translate(naming.to_published(base).tensors).tensors
