"""Finds the class, the prefix, the vocabulary and the labels under which some tensors fit best."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from fsdpconv.errors import AmbiguousError
from fsdpconv.fit.authorities import Authority
from fsdpconv.fit.comparison import compare
from fsdpconv.fit.fit import Circumstances, Fit
from fsdpconv.fit.resizing import resizings
from fsdpconv.fit.spelling import Spelling, Vocabulary, spell, spell_published
from fsdpconv.fit.twins import refuse_twins
from fsdpconv.model import roles
from fsdpconv.model.config import Config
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

    def best(self, authority: Authority) -> Fit | None:
        """Among the classes that the authority knows."""
        own = self.config.class_name
        classes = sorted(authority.classes(self.config), key=lambda name: name != own)
        fits: list[Fit] = []
        for name in classes[:1] if self.circumstances.is_class_chosen and own in classes else classes:
            for fit in self._fits(authority, name):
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

    def _not_ruled_out(self, equals: list[Fit]) -> list[Fit]:
        """Of classes with the same tensors, those that the config leaves."""
        names = [fit.architecture.name for fit in equals]
        ruled_out: tuple[str, ...] = ("Backbone",) if any(name.endswith("Model") for name in names) else ()
        if any(name.endswith(_MASKED) for name in names) and any(name.endswith(_CAUSAL) for name in names):
            ruled_out += _MASKED if self.config.fields.get("is_decoder") else _CAUSAL
        return [fit for fit in equals if not fit.architecture.name.endswith(ruled_out)]

    def as_named(self, authority: Authority, name: str) -> Fit | None:
        """For one class, with no wrapper to remove."""
        return next(self._fits(authority, name), None)

    def is_exact(self, fit: Fit) -> bool:
        """Whether the model has all of its tensors and no others, or will once the gaps are filled."""
        found = fit.comparison
        is_sole = not (fit.rivals or (fit.part_of and not is_encoder_alone(fit)))
        return is_sole and self._faults(fit) == len(found.outside) and not found.is_misnamed

    def rank(self, fit: Fit) -> tuple[object, ...]:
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

    def _settles_it(self, fit: Fit) -> bool:
        prefix = fit.spelling.prefix
        is_as_meant = not prefix.removed and (not prefix.added or self.circumstances.keeps_bare_names)
        found = fit.comparison
        return is_as_meant and not (
            (found.conflicts or found.leftover) if self.circumstances.expects_gaps else found.faults
        )

    def _may_replace(self, fit: Fit, own: Fit | None) -> bool:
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

    def _faults(self, fit: Fit) -> int:
        found = fit.comparison
        fillable = fit.base.in_memory.tensors.keys() if fit.base and self.circumstances.fills_gaps else set()
        return found.faults - sum(name in fillable for name in (*found.missing, *found.missing_pooler))

    def _fits(self, authority: Authority, name: str) -> Iterator[Fit]:
        architecture = authority.describe(name, self.config)
        if architecture is None:
            return
        vocabulary = Vocabulary(architecture.untied_as_in(self.config))
        yield self._resized(self._fit(authority, self.config, vocabulary, ""))
        for wrapper in vocabulary.likely_wrappers(self.tensors):
            if wrapper and not self._is_from_a_rename(wrapper):
                try:
                    yield self._resized(self._fit(authority, self.config, vocabulary, wrapper))
                except AmbiguousError:  # Without that prefix, two tensors would have one name.
                    continue

    def _is_from_a_rename(self, prefix: str) -> bool:
        """A wrapper's prefix is removed, but what the user has written is not undone."""
        inside = (earlier for name, earlier in self.circumstances.renamed.items() if name.startswith(f"{prefix}."))
        return any(all(f".{prefix}." not in f".{name}" for name in earlier) for earlier in inside)

    def _fit(self, authority: Authority, config: Config, vocabulary: Vocabulary, wrapper: str) -> Fit:
        given = self.circumstances
        spelling = spell(self.tensors, vocabulary, wrapper, saved_by_transformers=given.saved_by_transformers)
        base = self._spell_base(vocabulary)
        is_usual = self._usual_extras(authority, vocabulary.architecture.name, base)
        comparison = compare(self.tensors, spelling, self._left_out(spelling), is_usual, given.quantized)
        return Fit(authority, config, spelling, comparison, base)

    def _usual_extras(self, authority: Authority, name: str, base: Spelling | None) -> Callable[[str], bool]:
        """Tells the tensors that such a model is published with, though its class passes them over."""
        depth, further = self.config.number("num_hidden_layers") or 0, self.config.number("num_nextn_predict_layers")
        # Such a layer joins the next token's embedding to the hidden state, which an ordinary one does not.
        joining = {roles.layer_of(key) for key in self.tensors if ".eh_proj." in key} if further else set()
        prediction_layers = joining.intersection(range(depth, depth + min(further or 0, len(self.tensors))))

        @cache
        def unused_in_base() -> set[str]:
            # Under the base's own config: a layer that only the run's config lacks is no extra.
            described = authority.describe(name, self.base_config or self.config)
            is_own = name == self.config.class_name  # The base model's head is usual only in a class that has it.
            return (
                base.in_memory.tensors.keys() - described.parameters.keys() if base and described and is_own else set()
            )

        return lambda key: roles.layer_of(key) in prediction_layers or (base is not None and key in unused_in_base())

    def _left_out(self, spelling: Spelling) -> set[str]:
        if not self.circumstances.left_out:
            return set()
        everything = self.circumstances.left_out | self.tensors
        try:
            whole = spell(everything, spelling.vocabulary, spelling.prefix.removed, saved_by_transformers=False)
        except AmbiguousError:
            return set()
        return set(whole.in_memory.tensors)

    def _spell_base(self, vocabulary: Vocabulary) -> Spelling | None:
        if not self.base:
            return None
        try:
            return spell_published(self.base, vocabulary)
        except AmbiguousError:  # It holds some tensor in two forms.
            return None

    def _resized(self, fit: Fit) -> Fit:
        """The same fit under the vocabularies and the number of labels that end its conflicts, if there are such."""
        resized = fit
        for adapt in resizings(fit.config) if fit.comparison.conflicts else ():
            config = adapt(resized.config, resized.architecture, resized.comparison)
            architecture = config and fit.authority.describe(fit.architecture.name, config)
            if config and architecture:
                vocabulary = Vocabulary(architecture.untied_as_in(config))
                attempt = self._fit(fit.authority, config, vocabulary, fit.spelling.prefix.removed)
                if len(attempt.comparison.conflicts) < len(resized.comparison.conflicts):
                    resized = attempt
        return fit if resized.comparison.conflicts else resized


def is_encoder_alone(fit: Fit) -> bool:
    """An encoder is often trained without its decoder."""
    return fit.architecture.name.endswith("EncoderModel")


def _holds_all(fit: Fit) -> bool:
    """Whether every tensor has its place in the class, under the name that it has there."""
    return not (fit.comparison.leftover or fit.comparison.conflicts or fit.spelling.prefix.added)


def _lacks_layers(fit: Fit) -> bool:
    return any("#" in folded(name) for name in fit.comparison.missing)


def _only_strips_base_prefix(fit: Fit, own: Fit) -> bool:
    """`model.*` without a head is the config's own class with its head missing, and no wrapped bare model."""
    is_plausible = not (own.comparison.missing and own.comparison.leftover) and not own.spelling.prefix.added
    inner = f"{own.spelling.prefix.removed}.{own.architecture.base_prefix}".strip(".")
    return is_plausible and fit.spelling.prefix.removed == inner != ""
