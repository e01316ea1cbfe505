"""What a set of tensors lacks, has over, or has in other shapes than a class."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from fsdpconv.matching.architecture import Architecture
from fsdpconv.matching.keys import KeyMapping
from fsdpconv.matching.sources import ArchitectureSource
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.model.quantization import is_packed, module_of
from fsdpconv.names.naming import Naming
from fsdpconv.names.rules import Table
from fsdpconv.names.templates import folded
from fsdpconv.tensors.lazy import Shape, Tensors, Unreadable

# What a quantized model keeps for its attention's cache, in modules that have no weights.
_CACHE_SCALE = re.compile(r"\.[qkv]+_(scale|zero_point)$")


@dataclass
class Comparison:
    missing: list[str] = field(default_factory=list)
    """Parameters and buffers, under their names in memory, as are the next three."""
    left_out: list[str] = field(default_factory=list)
    """Those that are missing because the user left them out."""
    missing_pooler: list[str] = field(default_factory=list)
    """A bare model's, which it can be built and trained without."""
    mismatched_keys: dict[str, Shape] = field(default_factory=dict)
    """With the shape that was found."""
    unexpected: list[str] = field(default_factory=list)
    """Tensors inside the model that the class has no place for. These and the next have the names they came with."""
    outside: list[str] = field(default_factory=list)
    """Those of modules beside the model, such as a value head."""
    tolerated: list[str] = field(default_factory=list)
    """Left over too, but known to be met in sound models of this class."""
    is_misnamed: bool = False
    """Whether what is left over may be what is missing, under other names."""

    @property
    def leftover(self) -> list[str]:
        return self.unexpected + self.outside

    @property
    def is_another_model(self) -> bool:
        return bool(self.mismatched_keys or (self.missing and self.leftover))

    @property
    def unplaced(self) -> int:
        """How many weights the class has no use for, whether it would say so or not."""
        return len(self.leftover) + sum(not roles.is_buffer(name) for name in self.tolerated)

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.missing_pooler) + len(self.mismatched_keys) + len(self.leftover)


def compare(
    tensors: Tensors,
    spelling: KeyMapping,
    left_out: Collection[str],
    is_usual: Callable[[str], bool],
    quantized: Collection[str],
) -> Comparison:
    """`left_out` are names in memory. `is_usual` tells further tensors to tolerate. `quantized` are modules."""
    architecture, translation = spelling.vocabulary.architecture, spelling.in_memory
    result, present = Comparison(), set()
    ignored = re.compile("|".join(architecture.ignored) or "(?!)")
    unjoined, mismatched, outside = (
        set(translation.incomplete),
        set(translation.mismatched),
        set(spelling.prefix.outside),
    )
    top_modules = {name.partition(".")[0] for name in spelling.vocabulary.known}
    pooler = f"{architecture.base_prefix}.pooler.".lstrip(".")
    for name, tensor in translation.tensors.items():
        parameter, sources = architecture.parameters.get(name), translation.sources_of(name)
        is_quantized = bool(quantized) and module_of(sources[0]) in quantized
        is_shapeless = isinstance(tensors[sources[0]], Unreadable) or (is_quantized and is_packed(tensors[sources[0]]))
        if sources[0] in mismatched and not is_shapeless:
            result.mismatched_keys[name] = tensor.shape
        elif parameter is None:
            if sources[0] in unjoined or is_quantized:  # What those are pieces of is missing, or is judged below.
                continue
            if (
                ignored.search(name)
                or roles.is_buffer(name)
                or is_usual(name)
                or (quantized and _CACHE_SCALE.search(name))
            ):
                result.tolerated += sources
            elif sources[0] in outside or name.startswith(pooler) or _top_of(name) not in top_modules:
                result.outside += sources
            else:
                result.unexpected += sources
        elif parameter.shape == tensor.shape or is_shapeless:
            present.add(name)
        # A stack that lacks its last experts is incomplete. Had the config too many, the router would show it.
        elif not (len(sources) > 1 and _is_short_stack(tensor.shape, parameter.shape)):
            result.mismatched_keys[name] = tensor.shape
    present |= _held_as_codes(spelling, present, quantized) if quantized else set()
    _find_missing(result, spelling, present | result.mismatched_keys.keys(), left_out)
    wanted = {architecture.parameters[name].shape for name in result.missing}
    result.is_misnamed = bool(wanted) and bool(result.unexpected or wanted & {tensors[n].shape for n in result.outside})
    return result


def _top_of(name: str) -> str:
    return folded(name).partition(".")[0]


def _is_short_stack(found: Shape, wanted: Shape) -> bool:
    return found[1:] == wanted[1:] and found[:1] < wanted[:1]


def _held_as_codes(spelling: KeyMapping, present: set[str], quantized: Collection[str]) -> set[str]:
    """The weights that quantized modules hold under names of their own, such as `qweight`."""
    vocabulary, modules = spelling.vocabulary, set(map(_within_its_stack, quantized))
    absent: Tensors = {
        name: parameter.meta_tensor()
        for name, parameter in vocabulary.architecture.parameters.items()
        if name not in present and len(parameter.shape) > 1 and not name.endswith("bias")
    }
    published = vocabulary.from_memory({}).translate(absent)
    lacking = {name for name in published.tensors if _within_its_stack(module_of(name)) not in modules}
    incomplete = {source for name in lacking for source in published.sources_of(name)}
    return {name for name in absent if name not in incomplete or _within_its_stack(module_of(name)) in modules}


def _within_its_stack(module: str) -> str:
    """`layers.3.mlp.up_proj`, whichever prefix a wrapper or a release puts before that."""
    match = re.search(r"\w+\.[0-9]+(\..*)?$", module)
    return match[0] if match else module.rpartition(".")[2]


def _find_missing(result: Comparison, spelling: KeyMapping, present: set[str], left_out: Collection[str]) -> None:
    architecture = spelling.vocabulary.architecture
    supplied = {architecture.ties.get(name, name) for name in present}
    for name, parameter in architecture.parameters.items():
        if name in supplied or name in architecture.ties or parameter.is_optional:
            continue
        if name in left_out:
            result.left_out.append(name)
        elif name.startswith("pooler.") and architecture.name.endswith("Model"):
            result.missing_pooler.append(name)
        else:
            result.missing.append(name)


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
class Match:
    source: ArchitectureSource
    config: Config
    """With the vocabulary and the labels that the tensors have."""
    spelling: KeyMapping
    comparison: Comparison
    base: KeyMapping | None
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
        meta_tensors: Tensors = {name: self.architecture.parameters[name].meta_tensor() for name in names}
        translation = self._from_memory.translate(meta_tensors)
        found: dict[str, list[str]] = {name: [] for name in meta_tensors}
        for published in translation.tensors:
            for source in translation.sources_of(published):
                found[source].append(published)
        return found
