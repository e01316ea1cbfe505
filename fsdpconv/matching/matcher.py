"""Finds the class that a model's tensors, or an adapter's, belong to.

Each class of the config's model type is compared with the tensors, behind each likely wrapper's prefix, and the best
match is taken. The config's own class comes first, so a sound checkpoint takes one comparison.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.matching.architecture import Architecture
from fsdpconv.matching.keys import KnownKeys, map_keys, map_published_keys
from fsdpconv.matching.leftovers import suspicious_leftovers
from fsdpconv.matching.match import Hints, Match, compare
from fsdpconv.matching.resizing import resizings
from fsdpconv.matching.sources import (
    ArchitectureSource,
    BaseHeaders,
    BuiltInTable,
    InstalledDiffusers,
    InstalledTransformers,
)
from fsdpconv.model import roles
from fsdpconv.model.classes import task_of
from fsdpconv.model.config import Config, Library
from fsdpconv.names.templates import folded
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import Tensors

_TABLE = BuiltInTable()
_MASKED, _CAUSAL = ("ForMaskedLM",), ("ForCausalLM", "LMHeadModel")
# Where several classes have the same tensors, the usual one comes first.
_USUAL_ORDER = (
    "ForConditionalGeneration",
    *_MASKED,
    *_CAUSAL,
    "ForSequenceClassification",
    "ForImageClassification",
    "ForTokenClassification",
    "Model",
)
_UNTRAINED = regex(r"teach|ref|ema|target|frozen", re.IGNORECASE)


@dataclass(frozen=True)
class Matcher:
    """For one config. It decides whom to ask what a class is made of."""

    config: Config
    transformers: InstalledTransformers
    base: Tensors = field(default_factory=dict)
    """The weights of --model, if it has any."""
    base_config: Config | None = None
    headers: BaseHeaders | None = None
    """The same weights as a stand-in for a class that no library knows."""

    def match(self, tensors: Tensors, hints: Hints) -> Match | None:
        """None if nobody knows the model."""
        search = _Search(self, tensors, hints)
        if self.config.library is not Library.TRANSFORMERS:
            match = search.by_headers()
            is_certain = match and search.is_exact(match) and not self.config.changes
            if self.config.library is Library.DIFFUSERS and not is_certain:
                return search.best(InstalledDiffusers()) or match
            return match
        match = search.by_transformers(search.best)
        is_exact = match and (match.source is _TABLE or search.is_exact(match))  # The table gives no other kind.
        if match is None or (not is_exact and self._may_be_a_custom_class(match)):
            return None if self.rejection() else search.by_headers()
        is_not_as_chosen = hints.is_class_chosen and match.architecture.name != self.config.class_name
        if match.comparison.is_another_model or is_not_as_chosen or (hints.is_adapter and match.comparison.extra_keys):
            # One tower may have been trained alone, as AutoModelForCausalLM takes the text side of a multimodal model.
            towers = []
            for config in self.config.parts():
                part = _Search(replace(self, config=config, base_config=None), tensors, hints)
                with suppress(AmbiguousError):  # To one tower, the other looks like a second model.
                    if (found := part.by_transformers(part.best)) and not found.comparison.faults:
                        towers.append(found)
            if hints.task == "CAUSAL_LM":  # Llama 4's two towers have the same names, and only one has a head.
                towers = [each for each in towers if each.architecture.head] or towers
            if len(towers) == 1:
                return replace(towers[0], is_of_a_tower=True)
        return match

    def compare_again(self, tensors: Tensors, hints: Hints, earlier: Match) -> Match:
        """With the same class, after tensors have been published, filled in or left out."""
        search = _Search(self, tensors, replace(hints, saved_by_transformers=True, fills_gaps=False))

        def compare_with(source: ArchitectureSource) -> Match | None:
            architecture = source.describe(earlier.architecture.name, self.config)
            return hints.excuse_unselected(search.attempt(source, architecture, "")) if architecture else None

        match = search.by_transformers(compare_with) if earlier.source is _TABLE else compare_with(earlier.source)
        if match is None:
            return hints.excuse_unselected(earlier)
        keys = replace(match.keys, prefix=earlier.keys.prefix)
        return replace(earlier, source=match.source, config=match.config, keys=keys, comparison=match.comparison)

    def describe(self, match: Match, config: Config) -> Architecture | None:
        """The match's class under another config."""
        name = match.architecture.name
        described = match.source.describe(name, config)
        return self.transformers.describe(name, config) if described is None and match.source is _TABLE else described

    def rejection(self) -> str | None:
        """Why transformers does not accept the config."""
        return self.transformers.rejection(self.config)

    def _may_be_a_custom_class(self, match: Match) -> bool:
        """Whether the faults may only show that the config names a class of its own, which differs from the library's.

        The sign is a name that the library's class does not have. A module beside the model, such as a head of the
        custom class's own, may explain a missing head, but not a missing layer.
        """
        config, found = match.config, match.comparison
        is_the_librarys = not config.has_own_code and config.class_name in ("", *self.transformers.classes(config))
        if is_the_librarys or self.transformers.runs_own_code(config):
            return False
        names = {folded(name.removeprefix(f"{match.keys.prefix.removed}.")) for name in found.unexpected_keys}
        if found.is_misnamed or not names <= match.keys.known_keys.known:
            return True
        return bool(found.outside) and not _has_layers(found.missing_keys)


def match_layout(tensors: Tensors, architecture: Architecture) -> Match:
    """For a model that --layout describes, and no config."""
    keys = map_keys(tensors, KnownKeys(architecture), "", saved_by_transformers=False)
    config = Config({}, {}, architecture.source, beside_checkpoint=False)
    return Match(_TABLE, config, keys, compare(tensors, keys, Hints(), lambda name: False), None)


class _Rank(NamedTuple):
    """Lower is better, and an earlier field outweighs the later ones."""

    is_another_model: bool
    is_a_worse_guess: bool
    """Another class must account for everything, and a prefix is not removed just to lack one tensor fewer."""
    faults: int
    is_for_another_task: bool
    adds_prefix: bool
    is_other_class: bool
    tolerated: int
    prefix_length: int


@dataclass(frozen=True)
class _Search:
    """For one set of tensors."""

    matcher: Matcher
    tensors: Tensors
    hints: Hints

    def by_transformers(self, ask: Callable[[ArchitectureSource], Match | None]) -> Match | None:
        """The built-in table spares the import, but may only accept an exact match."""
        config, transformers = self.matcher.config, self.matcher.transformers
        with suppress(AmbiguousError):
            if not transformers.runs_own_code(config) and (match := ask(_TABLE)) and self.is_exact(match):
                # To give up the config's own class, it must be certain that no other matches as well.
                is_own = match.architecture.name == config.class_name
                if not match.leftovers and (is_own or all(_TABLE.describe(n, config) for n in _TABLE.classes(config))):
                    return match
        return ask(transformers)

    def by_headers(self) -> Match | None:
        headers = self.matcher.headers
        match = self.best(headers) if headers else None
        return match if headers and match and (self.is_exact(match) or headers.is_of(self.matcher.config)) else None

    def is_exact(self, match: Match) -> bool:
        """Whether it has all the tensors that were asked for and no others, or will once the gaps are filled."""
        match = self.hints.excuse_unselected(match)
        has_rivals = match.equal_classes and not match.comparison.left_out  # A selection suits many classes.
        is_sole = not (has_rivals or (match.part_of and not is_encoder_alone(match)))
        return is_sole and self._faults(match) == len(match.comparison.outside) and not match.comparison.is_misnamed

    def best(self, source: ArchitectureSource) -> Match | None:
        """Among the classes that the source knows."""
        config, base_config, own = self.matcher.config, self.matcher.base_config, self.matcher.config.class_name
        classes = sorted(source.classes(config), key=lambda name: (name != own, _usual_place(name)))
        rank = partial(self._rank, {task_of(name) for name in classes})
        matches = []
        for name in [own] if self.hints.is_class_chosen and own in classes else classes:
            for match in self._attempts(source, name):
                if name == own and self._is_decisive(match, rank(match)):
                    return replace(match, leftovers=suspicious_leftovers(match, None, [], self.hints))
                matches.append(match)
        known = [match.architecture for match in matches]

        # It takes evidence to give up the config's own class, or the base's if a run's config names none.
        meant = own or (base_config.class_name if base_config else "")
        own_match = min((each for each in matches if each.architecture.name == meant), key=rank, default=None)
        if own_match and not rank(own_match).is_for_another_task:
            matches = [each for each in matches if not _only_strips_base_prefix(each, own_match)]
        if own_match and own:
            matches = [each for each in matches if self._may_replace(each, own_match)]
        if not matches:
            return None
        lowest = min(map(rank, matches))
        equals = [each for each in matches if rank(each) == lowest]
        best, *others = _not_ruled_out(sorted(equals, key=lambda each: _usual_place(each.architecture.name)), config)
        if self.hints.is_adapter:  # It is too small a part of a model to show the rest.
            return best

        _refuse_a_second_model(best)
        best = replace(best, leftovers=suspicious_leftovers(best, own_match, known, self.hints))
        name = best.architecture.name
        equal = dict.fromkeys(each.architecture.name for each in others if each.architecture.name != name)
        # Without its pooler, a sequence classifier has the tensors of a token classifier.
        is_part = own_match and _holds_all(own_match) and name != own
        is_part = is_part and own_match and (_has_layers(own_match.comparison.missing_keys) or "Classification" in own)
        return replace(best, equal_classes=tuple(equal), part_of=own if own and is_part else None)

    def _attempts(self, source: ArchitectureSource, name: str) -> Iterator[Match]:
        """With one class, behind each likely prefix. The likeliest comes first."""
        architecture = source.describe(name, self.matcher.config)
        if architecture is None:
            return
        for wrapper in dict.fromkeys([*KnownKeys(architecture).likely_wrappers(self.tensors), ""]):
            if not wrapper:
                yield self.attempt(source, architecture, "")
            elif not self._is_from_a_rename(wrapper):
                with suppress(AmbiguousError):  # Without that prefix, two tensors would have one name.
                    yield self.attempt(source, architecture, wrapper)

    def attempt(self, source: ArchitectureSource, architecture: Architecture, wrapper: str) -> Match:
        """Under the vocabulary size and the labels that make the shapes match, if there are such."""
        first = match = self._compare(source, self.matcher.config, architecture, wrapper)
        for resize in resizings(first.config) if _wrong_sizes(first) else ():
            config = resize(match.config, match.architecture, match.comparison)
            resized = config and source.describe(architecture.name, config)
            if config and resized:
                other = self._compare(source, config, resized, wrapper)
                match = min(match, other, key=_wrong_sizes)
        return first if match.comparison.mismatched_keys else match

    def _compare(self, source: ArchitectureSource, config: Config, architecture: Architecture, wrapper: str) -> Match:
        matcher, known_keys = self.matcher, KnownKeys(architecture.untied_as_in(config))
        keys = map_keys(self.tensors, known_keys, wrapper, saved_by_transformers=self.hints.saved_by_transformers)
        base_keys = None
        if matcher.base:
            with suppress(AmbiguousError):  # It holds some tensor in two forms.
                base_keys = map_published_keys(matcher.base, known_keys)

        # A prediction layer joins the next token's embedding to the hidden state, which an ordinary one does not.
        depth, further = config.number("num_hidden_layers") or 0, config.number("num_nextn_predict_layers") or 0
        joining = {roles.layer_of(key) or 0 for key in self.tensors if ".eh_proj." in key} if further else set()
        prediction_layers = {layer for layer in joining if depth <= layer < depth + further}

        @cache
        def unused_in_base() -> set[str]:
            # The base model's head is usual only in a class that has it.
            if base_keys is None or architecture.name != matcher.config.class_name:
                return set()
            # Under the base's own config: a layer that only the run's config lacks is no extra.
            described = source.describe(architecture.name, matcher.base_config or matcher.config)
            return base_keys.in_memory.tensors.keys() - described.parameters.keys() if described else set()

        def is_usual(key: str) -> bool:
            return roles.layer_of(key) in prediction_layers or key in unused_in_base()

        return Match(source, config, keys, compare(self.tensors, keys, self.hints, is_usual), base_keys)

    def _is_from_a_rename(self, prefix: str) -> bool:
        """A wrapper's prefix is removed, but what the user has written is not undone."""
        inside = (earlier for name, earlier in self.hints.renamed.items() if name.startswith(f"{prefix}."))
        return any(all(f".{prefix}." not in f".{name}" for name in earlier) for earlier in inside)

    def _faults(self, match: Match) -> int:
        """Not counting what --fill-missing will mend."""
        found = match.comparison
        fillable = match.base_keys.in_memory.tensors if match.base_keys and self.hints.fills_gaps else {}
        return found.faults - sum(name in fillable for name in (*found.missing_keys, *found.missing_pooler))

    def _rank(self, tasks: set[str | None], match: Match) -> _Rank:
        """`tasks` are those that the model type has classes for."""
        found, prefix, name, task = match.comparison, match.keys.prefix, match.architecture.name, self.hints.task
        own = self.matcher.config.class_name
        if own:
            is_a_worse_guess = name != own and found.is_another_model
        else:
            is_a_worse_guess = bool(prefix.removed and found.missing_keys)
        return _Rank(
            found.is_another_model,
            is_a_worse_guess,
            self._faults(match),
            # CAUSAL_LM is also given to multimodal classes, so it tells nothing.
            is_for_another_task=task in tasks - {None, "CAUSAL_LM"} and task != task_of(name),
            adds_prefix=bool(prefix.added) and not self.hints.keeps_bare_names,
            is_other_class=name != own,
            tolerated=len(found.tolerated),
            prefix_length=len(prefix.removed),
        )

    def _is_decisive(self, match: Match, rank: _Rank) -> bool:
        """Whether no other class or prefix could do better than this match with the config's own class."""
        found = match.comparison
        if rank.adds_prefix or rank.is_for_another_task or found.extra_keys:
            return False
        if match.keys.prefix.removed:
            return not found.faults
        # Classes differ in their heads, so all would find the same wrong shapes in the layers.
        are_of_layers = all(roles.layer_of(name) is not None for name in found.mismatched_keys)
        missing = set(found.missing_keys + found.missing_pooler)
        if found.mismatched_keys:
            missing = {name for name in missing if roles.layer_of(name) is None}
        return are_of_layers and (self.hints.expects_gaps or not missing)

    def _may_replace(self, match: Match, own: Match) -> bool:
        """Whether another class may take the place of the config's own, whose missing tensors may have been frozen."""
        name, found, missing = match.architecture.name, match.comparison, own.comparison.missing_keys
        if name == own.architecture.name:
            return True
        if found.unused_weights > own.comparison.unused_weights:
            return False
        if not _holds_all(own):
            return True
        lacks_only_the_head = missing == [own.architecture.head]  # T5's bare model has all the other names.
        is_decoder_alone = name.endswith("ForCausalLM") and _has_layers(missing)
        return not (found.faults or self.hints.fills_gaps or lacks_only_the_head or is_decoder_alone)


def _usual_place(name: str) -> int:
    return next((place for place, ending in enumerate(_USUAL_ORDER) if name.endswith(ending)), len(_USUAL_ORDER))


def _wrong_sizes(match: Match) -> int:
    return len(match.comparison.mismatched_keys) + len(match.comparison.short_stacks)


def _has_layers(names: Iterable[str]) -> bool:
    return any("#" in folded(name) for name in names)


def _holds_all(match: Match) -> bool:
    """Whether every tensor has its place in the class, under the name that it has there."""
    return not (match.comparison.extra_keys or match.comparison.mismatched_keys or match.keys.prefix.added)


def is_encoder_alone(match: Match) -> bool:
    """An encoder is often trained without its decoder."""
    return match.architecture.name.endswith("EncoderModel")


def _only_strips_base_prefix(match: Match, own: Match) -> bool:
    """`model.*` without a head is the config's own class with its head missing, and no wrapped bare model."""
    is_plausible = not (own.comparison.missing_keys and own.comparison.extra_keys) and not own.keys.prefix.added
    inner = f"{own.keys.prefix.removed}.{own.architecture.base_prefix}".strip(".")
    is_other_class = match.architecture.name != own.architecture.name
    return is_other_class and is_plausible and match.keys.prefix.removed == inner != ""


def _not_ruled_out(equals: list[Match], config: Config) -> list[Match]:
    """Of classes with the same tensors, those that the config leaves."""
    names = [each.architecture.name for each in equals]
    ruled_out: tuple[str, ...] = ("Backbone",) if any(name.endswith("Model") for name in names) else ()
    if any(name.endswith(_MASKED) for name in names) and any(name.endswith(_CAUSAL) for name in names):
        ruled_out += _MASKED if config.fields.get("is_decoder") else _CAUSAL
    return [each for each in equals if not each.architecture.name.endswith(ruled_out)]


def _refuse_a_second_model(match: Match) -> None:
    """Such as a policy's reference. The one that matches best need not be the trained one, so any layer is enough."""
    prefix = match.keys.prefix
    layers = [name for name in prefix.outside if "#" in folded(name)]
    for other in match.keys.known_keys.likely_wrappers(layers):
        if other and not f"{prefix.removed}.".startswith(f"{other}."):
            raise several_models([prefix.removed, other])


def several_models(prefixes: Iterable[str]) -> AmbiguousError:
    first, second, *_ = sorted(prefixes, key=lambda prefix: _UNTRAINED.search(prefix) is not None)
    return AmbiguousError(
        f"The checkpoint holds a model under '{first}.' and another under '{second}.'. Choose one, as with "
        f"--include '{first}.*', or keep both with --names stored.",
        Code.SEVERAL_MODELS,
    )
