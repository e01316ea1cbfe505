"""Finds the class, the prefix, the vocabulary and the labels under which some tensors fit best."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.matching.architecture import Architecture
from fsdpconv.matching.keys import KeyMapping, KnownKeys, map_keys, map_published_keys
from fsdpconv.matching.match import Circumstances, Match, compare
from fsdpconv.matching.resizing import resizings
from fsdpconv.matching.sources import (
    ArchitectureSource,
    BaseHeaders,
    BuiltInTable,
    InstalledDiffusers,
    InstalledTransformers,
)
from fsdpconv.model import roles
from fsdpconv.model.config import Config, Library
from fsdpconv.names.templates import folded
from fsdpconv.tensors.lazy import Tensors

# Where several classes have the same tensors, the usual one comes first.
_USUAL_ORDER = (
    "ForConditionalGeneration",
    "ForMaskedLM",
    "ForCausalLM",
    "LMHeadModel",
    "ForSequenceClassification",
    "ForImageClassification",
    "ForTokenClassification",
    "Model",
)
_MASKED, _CAUSAL = ("ForMaskedLM",), ("ForCausalLM", "LMHeadModel")


def usual_place(name: str) -> int:
    return next((place for place, ending in enumerate(_USUAL_ORDER) if name.endswith(ending)), len(_USUAL_ORDER))


@dataclass(frozen=True)
class Search:
    tensors: Tensors
    config: Config
    circumstances: Circumstances
    base: Tensors
    """The weights of --model, if it has any."""
    base_config: Config | None = None
    """The config that those are for."""

    def best(self, source: ArchitectureSource) -> Match | None:
        """Among the classes that the authority knows."""
        own = self.config.class_name
        classes = sorted(source.classes(self.config), key=lambda name: name != own)
        fits: list[Match] = []
        for name in classes[:1] if self.circumstances.is_class_chosen and own in classes else classes:
            for fit in self._fits(source, name):
                fits.append(fit)
                if name == own and self._settles_it(fit):
                    return fit
        own_fit = min((fit for fit in fits if fit.architecture.name == own), key=self.rank, default=None)
        if not own and self.base_config:  # A config that a run has saved need not name its class.
            meant = next((fit for fit in fits if fit.architecture.name == self.base_config.class_name), None)
            fits = [fit for fit in fits if not (meant and _only_strips_base_prefix(fit, meant))]
        fits = sorted((fit for fit in fits if self._may_replace(fit, own_fit)), key=self.rank)
        if not fits:
            return None
        refuse_twins(fits[0])
        best, *equals = self._not_ruled_out([fit for fit in fits if self.rank(fit)[:-1] == self.rank(fits[0])[:-1]])
        names = dict.fromkeys(fit.architecture.name for fit in equals)
        rivals = tuple(name for name in names if name != best.architecture.name)
        # Without its pooler, a sequence classifier has the tensors of a token classifier.
        is_part = own_fit and _holds_all(own_fit) and (_lacks_layers(own_fit) or "Classification" in own)
        return replace(best, rivals=rivals, part_of=own if is_part and best.architecture.name != own else None)

    def _not_ruled_out(self, equals: list[Match]) -> list[Match]:
        """Of classes with the same tensors, those that the config leaves."""
        names = [fit.architecture.name for fit in equals]
        ruled_out: tuple[str, ...] = ("Backbone",) if any(name.endswith("Model") for name in names) else ()
        if any(name.endswith(_MASKED) for name in names) and any(name.endswith(_CAUSAL) for name in names):
            ruled_out += _MASKED if self.config.fields.get("is_decoder") else _CAUSAL
        return [fit for fit in equals if not fit.architecture.name.endswith(ruled_out)]

    def as_named(self, source: ArchitectureSource, name: str) -> Match | None:
        """For one class, with no wrapper to remove."""
        return next(self._fits(source, name), None)

    def is_exact(self, fit: Match) -> bool:
        """Whether the model has all of its tensors and no others, or will once the gaps are filled."""
        found = fit.comparison
        is_sole = not (fit.rivals or (fit.part_of and not is_encoder_alone(fit)))
        return is_sole and self._faults(fit) == len(found.outside) and not found.is_misnamed

    def rank(self, fit: Match) -> tuple[object, ...]:
        """Lower is better."""
        found, prefix, name = fit.comparison, fit.spelling.prefix, fit.architecture.name
        is_other_class = name != self.config.class_name
        return (
            found.is_another_model,
            # Another class must account for everything. Otherwise the faults are told as those of the config's own.
            is_other_class and found.is_another_model,
            # To lack one tensor fewer is no reason to rename all the others.
            bool(prefix.removed and found.missing and not self.config.class_name),
            self._faults(fit),
            bool(prefix.added) and not self.circumstances.keeps_bare_names,
            is_other_class,
            len(found.tolerated),
            len(prefix.removed),
            usual_place(name),
        )

    def _settles_it(self, fit: Match) -> bool:
        prefix = fit.spelling.prefix
        is_as_meant = not prefix.removed and (not prefix.added or self.circumstances.keeps_bare_names)
        found = fit.comparison
        return is_as_meant and not (
            (found.mismatched_keys or found.leftover) if self.circumstances.expects_gaps else found.faults
        )

    def _may_replace(self, fit: Match, own: Match | None) -> bool:
        """It takes evidence to give up the config's own class: missing tensors may only have been frozen."""
        name, found = fit.architecture.name, fit.comparison
        if own is None or name == own.architecture.name:
            return True
        if found.unplaced > own.comparison.unplaced or _only_strips_base_prefix(fit, own):
            return False
        if not _holds_all(own):
            return True
        if own.comparison.missing == [own.architecture.head]:  # T5's bare model has the same names, less its head.
            return False
        is_decoder_alone = name.endswith("ForCausalLM") and _lacks_layers(own)
        return not (found.faults or self.circumstances.fills_gaps or is_decoder_alone)

    def _faults(self, fit: Match) -> int:
        found = fit.comparison
        fillable = fit.base.in_memory.tensors.keys() if fit.base and self.circumstances.fills_gaps else set()
        return found.faults - sum(name in fillable for name in (*found.missing, *found.missing_pooler))

    def _fits(self, source: ArchitectureSource, name: str) -> Iterator[Match]:
        architecture = source.describe(name, self.config)
        if architecture is None:
            return
        vocabulary = KnownKeys(architecture.untied_as_in(self.config))
        yield self._resized(self._fit(source, self.config, vocabulary, ""))
        for wrapper in vocabulary.likely_wrappers(self.tensors):
            if wrapper and not self._is_from_a_rename(wrapper):
                try:
                    yield self._resized(self._fit(source, self.config, vocabulary, wrapper))
                except AmbiguousError:  # Without that prefix, two tensors would have one name.
                    continue

    def _is_from_a_rename(self, prefix: str) -> bool:
        """A wrapper's prefix is removed, but what the user has written is not undone."""
        inside = (earlier for name, earlier in self.circumstances.renamed.items() if name.startswith(f"{prefix}."))
        return any(all(f".{prefix}." not in f".{name}" for name in earlier) for earlier in inside)

    def _fit(self, source: ArchitectureSource, config: Config, vocabulary: KnownKeys, wrapper: str) -> Match:
        given = self.circumstances
        spelling = map_keys(self.tensors, vocabulary, wrapper, saved_by_transformers=given.saved_by_transformers)
        base = self._spell_base(vocabulary)
        is_usual = self._usual_extras(source, vocabulary.architecture.name, base)
        comparison = compare(self.tensors, spelling, self._left_out(spelling), is_usual, given.quantized)
        return Match(source, config, spelling, comparison, base)

    def _usual_extras(self, source: ArchitectureSource, name: str, base: KeyMapping | None) -> Callable[[str], bool]:
        """Tells the tensors that such a model is published with, though its class passes them over."""
        depth, further = self.config.number("num_hidden_layers") or 0, self.config.number("num_nextn_predict_layers")
        # Such a layer joins the next token's embedding to the hidden state, which an ordinary one does not.
        joining = {roles.layer_of(key) for key in self.tensors if ".eh_proj." in key} if further else set()
        prediction_layers = joining.intersection(range(depth, depth + min(further or 0, len(self.tensors))))

        @cache
        def unused_in_base() -> set[str]:
            # Under the base's own config: a layer that only the run's config lacks is no extra.
            described = source.describe(name, self.base_config or self.config)
            is_own = name == self.config.class_name  # The base model's head is usual only in a class that has it.
            return (
                base.in_memory.tensors.keys() - described.parameters.keys() if base and described and is_own else set()
            )

        return lambda key: roles.layer_of(key) in prediction_layers or (base is not None and key in unused_in_base())

    def _left_out(self, spelling: KeyMapping) -> set[str]:
        if not self.circumstances.left_out:
            return set()
        everything = self.circumstances.left_out | self.tensors
        try:
            whole = map_keys(everything, spelling.vocabulary, spelling.prefix.removed, saved_by_transformers=False)
        except AmbiguousError:
            return set()
        return set(whole.in_memory.tensors)

    def _spell_base(self, vocabulary: KnownKeys) -> KeyMapping | None:
        if not self.base:
            return None
        try:
            return map_published_keys(self.base, vocabulary)
        except AmbiguousError:  # It holds some tensor in two forms.
            return None

    def _resized(self, fit: Match) -> Match:
        """The same fit under the vocabularies and the number of labels that end its conflicts, if there are such."""
        resized = fit
        for adapt in resizings(fit.config) if fit.comparison.mismatched_keys else ():
            config = adapt(resized.config, resized.architecture, resized.comparison)
            architecture = config and fit.source.describe(fit.architecture.name, config)
            if config and architecture:
                vocabulary = KnownKeys(architecture.untied_as_in(config))
                attempt = self._fit(fit.source, config, vocabulary, fit.spelling.prefix.removed)
                if len(attempt.comparison.mismatched_keys) < len(resized.comparison.mismatched_keys):
                    resized = attempt
        return fit if resized.comparison.mismatched_keys else resized


def is_encoder_alone(fit: Match) -> bool:
    """An encoder is often trained without its decoder."""
    return fit.architecture.name.endswith("EncoderModel")


def _holds_all(fit: Match) -> bool:
    """Whether every tensor has its place in the class, under the name that it has there."""
    return not (fit.comparison.leftover or fit.comparison.mismatched_keys or fit.spelling.prefix.added)


def _lacks_layers(fit: Match) -> bool:
    return any("#" in folded(name) for name in fit.comparison.missing)


def _only_strips_base_prefix(fit: Match, own: Match) -> bool:
    """`model.*` without a head is the config's own class with its head missing, and no wrapped bare model."""
    is_plausible = not (own.comparison.missing and own.comparison.leftover) and not own.spelling.prefix.added
    inner = f"{own.spelling.prefix.removed}.{own.architecture.base_prefix}".strip(".")
    return is_plausible and fit.spelling.prefix.removed == inner != ""


_TABLE = BuiltInTable()


@dataclass(frozen=True)
class Knowledge:
    config: Config
    transformers: InstalledTransformers
    headers: BaseHeaders | None
    """Those of --model, if it has weights that are not quantized."""

    def sources(self) -> list[ArchitectureSource]:
        """Cheapest first, except that transformers knows more of its classes than any headers show."""
        headers: list[ArchitectureSource] = [self.headers] if self.headers else []
        if self.config.library is Library.TRANSFORMERS:
            cached: list[ArchitectureSource] = [] if self.transformers.runs_own_code(self.config) else [_TABLE]
            return [*cached, self.transformers, *headers]
        return [*headers, InstalledDiffusers()] if self.config.library is Library.DIFFUSERS else headers

    def find_fit(self, search: Search) -> Match | None:
        """None if nobody knows the model."""
        if self.config.library is not Library.TRANSFORMERS:
            fit = self._by_headers(search)
            if self.config.library is Library.DIFFUSERS and (self.config.changes or not (fit and search.is_exact(fit))):
                return search.best(InstalledDiffusers()) or fit
            return fit
        fit = self._by_transformers(search, search.best)
        if fit and not search.is_exact(fit) and _may_be_another_class(fit, self.transformers):
            fit = None
        if fit is None:
            return None if self.rejection() else self._by_headers(search)
        return (self._of_a_part(search) if fit.comparison.is_another_model else None) or fit

    def refit(self, search: Search, earlier: Match) -> Match | None:
        """For tensors that have changed since the `earlier` fit, and for its class."""
        name = earlier.architecture.name
        if earlier.source is _TABLE:
            return self._by_transformers(search, lambda source: search.as_named(source, name))
        return search.as_named(earlier.source, name)

    def describe(self, fit: Match, config: Config) -> Architecture | None:
        """The fit's class under another config."""
        name = fit.architecture.name
        described = fit.source.describe(name, config)
        return self.transformers.describe(name, config) if described is None and fit.source is _TABLE else described

    def rejection(self) -> str | None:
        return self.transformers.rejection(self.config)

    def _by_transformers(self, search: Search, ask: Callable[[ArchitectureSource], Match | None]) -> Match | None:
        if not self.transformers.runs_own_code(search.config):
            with suppress(AmbiguousError):
                if (fit := ask(_TABLE)) and search.is_exact(fit) and _table_knows_the_rivals(fit, search.config):
                    return fit
        return ask(self.transformers)

    def _by_headers(self, search: Search) -> Match | None:
        if self.headers is None or (fit := search.best(self.headers)) is None:
            return None
        return fit if search.is_exact(fit) or self.headers.is_of(self.config) else None

    def _of_a_part(self, search: Search) -> Match | None:
        """One tower may have been trained alone, as AutoModelForCausalLM takes the text side of a multimodal model."""
        parts = [replace(search, config=config, base_config=None) for config in self.config.parts()]
        fits = [fit for part in parts if (fit := self._by_transformers(part, part.best)) and not fit.comparison.faults]
        return replace(fits[0], is_of_a_part=True) if len(fits) == 1 else None


def _table_knows_the_rivals(fit: Match, config: Config) -> bool:
    """To give up the config's own class, it must be certain that no other fits as well."""
    is_own = fit.architecture.name == config.class_name
    return is_own or all(_TABLE.describe(name, config) for name in _TABLE.classes(config))


def _may_be_another_class(fit: Match, transformers: InstalledTransformers) -> bool:
    """Whether a misfit may only show that the config names a class of its own, which differs from the library's.

    It takes names that the library's class does not have. Beside the model, those excuse a head but no layer.
    """
    config, found = fit.config, fit.comparison
    if transformers.runs_own_code(config):
        return False
    if not config.has_own_code and config.class_name in ("", *transformers.classes(config)):
        return False
    known = fit.spelling.vocabulary.known
    removed = f"{fit.spelling.prefix.removed}."
    if found.is_misnamed or any(folded(name.removeprefix(removed)) not in known for name in found.unexpected):
        return True
    return bool(found.outside) and not any("#" in folded(name) for name in found.missing)


_UNTRAINED = re.compile(r"teach|ref|ema|target|frozen", re.IGNORECASE)


def refuse_twins(fit: Match) -> None:
    """The one that fits best need not be the trained one, so any layer of a second model is enough."""
    prefix = fit.spelling.prefix
    layers = [name for name in prefix.outside if "#" in folded(name)]
    for other in fit.spelling.vocabulary.likely_wrappers(layers) if prefix.removed else ():
        if other and not f"{prefix.removed}.".startswith(f"{other}."):
            raise several_models([prefix.removed, other])


def several_models(prefixes: Iterable[str]) -> AmbiguousError:
    first, second, *_ = sorted(prefixes, key=lambda prefix: _UNTRAINED.search(prefix) is not None)
    return AmbiguousError(
        f"The checkpoint holds a model under '{first}.' and another under '{second}.'. Choose one, as with "
        f"--include '{first}.*', or keep both with --names stored.",
        Code.SEVERAL_MODELS,
    )
