"""How a set of tensors compares with one class: what is missing, unexpected, or of another shape."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fsdpconv.errors import AmbiguousError
from fsdpconv.matching.architecture import Architecture
from fsdpconv.matching.corrections import is_corrected
from fsdpconv.matching.forms import lacks_a_level
from fsdpconv.matching.keys import Choice, KeyMapping, KnownKeys, map_keys
from fsdpconv.matching.sources import ArchitectureSource
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.names.naming import Naming
from fsdpconv.names.rules import Table
from fsdpconv.names.templates import folded
from fsdpconv.quantization.detection import is_cache_scale, is_packed, module_of
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import MetaTensor, Shape, Tensors, Unreadable


@dataclass(frozen=True)
class Hints:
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
    is_adapter: bool = False
    """An adapter names only some of a model's tensors, and does not show their shapes."""
    task: str | None = None
    """PEFT's name for what the adapter was trained for."""
    quantized: Collection[str] = ()
    """The modules that hold codes and scales in place of a plain weight."""
    unmerged: Collection[str] = ()
    """The tensors that a LoRA merge has taken from the base model as they are."""
    left_out: Tensors = field(default_factory=dict)
    """What the user's patterns have removed."""
    excuse_unselected: Callable[[Match], Match] = lambda match: match
    """Counts as left out, and not as missing, what those patterns would have removed had it been there."""
    renamed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The earlier names of the tensors that --rename may have changed."""


@dataclass
class KeyComparison:
    """In the terms of torch's load_state_dict.

    Keys of the class have their names in memory, and others as they came.
    """

    missing_keys: list[str] = field(default_factory=list)
    unexpected_keys: list[str] = field(default_factory=list)
    """Tensors inside the model that the class has no place for."""
    mismatched_keys: dict[str, Shape] = field(default_factory=dict)
    """With the shape that was found."""
    short_stacks: dict[str, Shape] = field(default_factory=dict)
    """Those of the missing keys that lack only their last experts, with the shape of what is there."""
    left_out: list[str] = field(default_factory=list)
    """Missing because the user left them out."""
    missing_pooler: list[str] = field(default_factory=list)
    """A bare model's, which it can be built and trained without."""
    outside: list[str] = field(default_factory=list)
    """Of modules beside the model, such as a value head."""
    tolerated: list[str] = field(default_factory=list)
    """Unused by the class, but known to occur in sound models of it."""
    is_misnamed: bool = False
    """Whether the extra keys may be the missing ones under other names."""

    @property
    def extra_keys(self) -> list[str]:
        return self.unexpected_keys + self.outside

    @property
    def is_another_model(self) -> bool:
        return bool(self.mismatched_keys or (self.missing_keys and self.extra_keys))

    @property
    def unused_weights(self) -> int:
        return len(self.extra_keys) + sum(not roles.is_buffer(name) for name in self.tolerated)

    @property
    def faults(self) -> int:
        return len(self.missing_keys) + len(self.missing_pooler) + len(self.mismatched_keys) + len(self.extra_keys)


class Leftovers(NamedTuple):
    """Tensors that the matching class does not use, and that training probably did."""

    names: list[str]
    other_class: str = ""
    names_there: Sequence[str] = ()
    """What that class has in their place."""


@dataclass(frozen=True)
class Match:
    """Facts only. `pipeline/validate_match.py` says what they mean for the user."""

    source: ArchitectureSource
    config: Config
    """With the vocabulary size and the labels that the tensors have."""
    keys: KeyMapping
    comparison: KeyComparison
    base_keys: KeyMapping | None
    """How the weights of --model name this class's tensors, which is how the result will name them."""
    equal_classes: tuple[str, ...] = ()
    """Other classes that match just as well."""
    part_of: str | None = None
    """The config's own class, if the tensors may as well be that one's with some missing."""
    leftovers: Leftovers | None = None
    is_of_a_tower: bool = False
    """Whether `config` was nested in the given one."""

    @property
    def architecture(self) -> Architecture:
        return self.keys.known_keys.architecture

    @property
    def published_forms(self) -> Choice:
        """Those of the base model, unless save_pretrained is known to get this class's wrong."""
        return {} if self.base_keys is None or is_corrected(self.architecture) else self.base_keys.used

    @property
    def lacks_a_level(self) -> bool:
        """Whether transformers 5 has saved the base model's towers in a form which only it reads."""
        forms = self.keys.known_keys.forms
        return any(lacks_a_level(form, forms[number].published) for number, form in self.published_forms.items())

    @property
    def changes_forms(self) -> bool:
        """Whether publishing does more than change a prefix."""
        target, forms = self.published_forms, self.keys.known_keys.forms
        return any(form != target.get(number, forms[number].published) for number, form in self.keys.used.items())

    def naming(self) -> Naming:
        """The rules from the tensors' names to the published ones."""
        return self.keys.naming(self.published_forms)

    @cached_property
    def _from_memory(self) -> Table:
        return self.keys.known_keys.from_memory(self.published_forms)

    def published(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For each of the class's names in memory, the published names of what it holds."""
        tensors: Tensors = {name: self.architecture.parameters[name].meta_tensor() for name in names}
        return self._from_memory.translate(tensors).by_source(tensors)

    def published_names(self, names: Iterable[str]) -> list[str]:
        return [published for each in self.published(names).values() for published in each]

    @cached_property
    def loose_pieces(self) -> Collection[str]:
        """The published names of the pieces that are there, of tensors that lack others, as a stack may an expert."""
        in_memory = self.keys.in_memory
        short = self._from_memory.translate({name: in_memory.tensors[name] for name in self.comparison.short_stacks})
        unjoined: Tensors = dict.fromkeys(in_memory.incomplete, MetaTensor(F32, ()))
        return short.tensors.keys() | (self.naming().to_published(unjoined).tensors if unjoined else ())

    def absent_names(self, names: Iterable[str]) -> list[str]:
        """As published, and so without the experts that a stack does have."""
        return [name for name in self.published_names(names) if name not in self.loose_pieces]

    @property
    def missing_names(self) -> list[str]:
        return self.absent_names(self.comparison.missing_keys)


def compare(tensors: Tensors, keys: KeyMapping, hints: Hints, is_usual: Callable[[str], bool]) -> KeyComparison:
    """`is_usual` tells the extra tensors that such a model is published with."""
    architecture, in_memory, quantized = keys.known_keys.architecture, keys.in_memory, hints.quantized
    ignored = re.compile("|".join(architecture.ignored) or "(?!)")
    # A rule could not join these, for want of other pieces or because of their shapes.
    unjoined, misshapen = set(in_memory.incomplete), set(in_memory.mismatched)
    outside_prefix = set(keys.prefix.outside)
    top_modules = {name.partition(".")[0] for name in keys.known_keys.known}
    pooler = f"{architecture.base_prefix}.pooler.".lstrip(".")
    has_pooler = any(name.startswith(pooler) for name in keys.known_keys.in_memory)

    result, present = KeyComparison(), set()
    for name, tensor in in_memory.tensors.items():
        parameter, sources = architecture.parameters.get(name), in_memory.sources_of(name)
        first = sources[0]
        is_quantized = bool(quantized) and module_of(first) in quantized
        is_shapeless = hints.is_adapter or isinstance(tensors[first], Unreadable)
        is_shapeless = is_shapeless or (is_quantized and is_packed(tensors[first]))
        if first in misshapen and not is_shapeless:
            result.mismatched_keys[name] = tensor.shape
        elif parameter and (parameter.shape == tensor.shape or is_shapeless):
            present.add(name)
        elif parameter:
            # A stack that lacks its last experts counts as missing. Had the config too many, the router would show it.
            is_short = _is_short_stack(name, keys, tensors)
            (result.short_stacks if is_short else result.mismatched_keys)[name] = tensor.shape
        elif first in unjoined or first in misshapen or is_quantized:
            continue  # The tensor that it is a piece of is reported as missing, if it is.
        elif ignored.search(name) or roles.is_computed(name) or is_usual(name) or (quantized and is_cache_scale(name)):
            result.tolerated += sources
        elif (
            first in outside_prefix
            or folded(name).partition(".")[0] not in top_modules
            or (name.startswith(pooler) and not has_pooler)
        ):
            result.outside += sources
        else:
            result.unexpected_keys += sources
    if hints.is_adapter:
        return result

    if quantized:
        present |= _held_as_codes(keys.known_keys, present, quantized)
    supplied = {architecture.ties.get(name, name) for name in present | result.mismatched_keys.keys()}
    left_out: Collection[str] = ()
    if hints.left_out:
        with suppress(AmbiguousError):  # What was left out may be a second copy of what is there.
            everything = hints.left_out | tensors
            whole = map_keys(everything, keys.known_keys, keys.prefix.removed, saved_by_transformers=False)
            had = whole.in_memory.tensors.keys() & architecture.parameters.keys()
            left_out = {name for name in had if not _is_short_stack(name, whole, everything)}
    for name, parameter in architecture.parameters.items():
        if name in supplied or name in architecture.ties or parameter.is_optional:
            continue
        if name in left_out:
            result.left_out.append(name)
        elif name.startswith("pooler.") and architecture.name.endswith("Model"):
            result.missing_pooler.append(name)
        else:
            result.missing_keys.append(name)

    wanted = {architecture.parameters[name].shape for name in result.missing_keys}
    beside = {tensors[name].shape for name in result.outside}
    result.is_misnamed = bool(wanted and (result.unexpected_keys or wanted & beside))
    return result


def _is_short_stack(name: str, keys: KeyMapping, tensors: Tensors) -> bool:
    """Whether a tensor of the class was stacked from too few."""
    shape, sources = keys.in_memory.tensors[name].shape, keys.in_memory.sources_of(name)
    wanted = keys.known_keys.architecture.parameters[name].shape
    is_stacked = len(sources) > 1 or len(tensors[sources[0]].shape) < len(shape)
    return is_stacked and shape[1:] == wanted[1:] and shape[:1] < wanted[:1]


def _held_as_codes(known_keys: KnownKeys, present: set[str], quantized: Collection[str]) -> set[str]:
    """The weights that quantized modules hold under names of their own, such as `qweight`."""
    modules = set(map(_within_its_stack, quantized))
    absent: Tensors = {
        name: parameter.meta_tensor()
        for name, parameter in known_keys.architecture.parameters.items()
        if name not in present and len(parameter.shape) > 1 and not name.endswith("bias")
    }
    published = known_keys.from_memory({}).translate(absent)
    lacking = {name for name in published.tensors if _within_its_stack(module_of(name)) not in modules}
    incomplete = {source for name in lacking for source in published.sources_of(name)}
    return {name for name in absent if name not in incomplete or _within_its_stack(module_of(name)) in modules}


def _within_its_stack(module: str) -> str:
    """`layers.3.mlp.up_proj`, whichever prefix a wrapper or a release puts before that."""
    match = re.search(r"\w+\.[0-9]+(\..*)?$", module)
    return match[0] if match else module.rpartition(".")[2]
