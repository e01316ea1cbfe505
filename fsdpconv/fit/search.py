"""Finds the class, the prefix, the vocabulary and the labels under which some tensors fit best."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fsdpconv.errors import AmbiguousError
from fsdpconv.fit.authorities import Authority
from fsdpconv.fit.comparison import compare
from fsdpconv.fit.fit import Circumstances, Fit
from fsdpconv.fit.resizing import resizings
from fsdpconv.fit.spelling import Spelling, Vocabulary, spell, spell_published
from fsdpconv.fit.twins import refuse_twins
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


def usual_place(name: str) -> int:
    return next((place for place, ending in enumerate(_USUAL_ORDER) if name.endswith(ending)), len(_USUAL_ORDER))


@dataclass(frozen=True)
class Search:
    tensors: Tensors
    config: Config
    circumstances: Circumstances
    base: Tensors
    """The weights of --model, if it has any."""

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
        fits = sorted((fit for fit in fits if self._may_replace(fit, own_fit)), key=self.rank)
        if not fits:
            return None
        best = fits[0]
        refuse_twins(best)
        equals = [fit.architecture.name for fit in fits[1:] if self.rank(fit)[:-1] == self.rank(best)[:-1]]
        rivals = tuple(name for name in dict.fromkeys(equals) if name != best.architecture.name)
        is_part = best.architecture.name != own and own_fit and _holds_all(own_fit) and _lacks_layers(own_fit)
        return replace(best, rivals=rivals, part_of=own if is_part else None)

    def as_named(self, authority: Authority, name: str) -> Fit | None:
        """For one class, with no wrapper to remove."""
        return next(self._fits(authority, name), None)

    def is_good(self, fit: Fit) -> bool:
        """Whether nobody else need be asked."""
        found = fit.comparison
        if self.circumstances.expects_gaps:
            return not (found.conflicts or found.leftover)
        return self.circumstances.is_quantized or not found.faults

    def rank(self, fit: Fit) -> tuple[object, ...]:
        """Lower is better."""
        found, prefix, name = fit.comparison, fit.spelling.prefix, fit.architecture.name
        is_other_class = name != self.config.class_name
        return (
            found.is_another_model and not self.circumstances.is_quantized,
            # Another class must account for everything. Otherwise the faults are told as those of the config's own.
            is_other_class and (found.is_another_model or self._is_hindered_by_packing(fit)),
            # To lack one tensor fewer is no reason to rename all the others.
            bool(prefix.removed and found.missing and not self.config.class_name),
            self._faults(fit),
            bool(prefix.added) and not self.circumstances.keeps_bare_names,
            is_other_class,
            len(found.tolerated),
            len(prefix.removed),
            self._unusualness(name),
        )

    def _is_hindered_by_packing(self, fit: Fit) -> bool:
        return self.circumstances.is_quantized and bool(fit.comparison.missing)

    def _unusualness(self, name: str) -> int:
        if "critic" in self.circumstances.place.lower() and name.endswith("ForTokenClassification"):
            return -1  # A critic gives a value for each token.
        if self.config.fields.get("is_decoder") and name.endswith(("ForCausalLM", "LMHeadModel")):
            return -1
        return usual_place(name)

    def _settles_it(self, fit: Fit) -> bool:
        prefix = fit.spelling.prefix
        is_as_meant = not prefix.removed and (not prefix.added or self.circumstances.keeps_bare_names)
        return is_as_meant and self.is_good(fit) and not (self.circumstances.is_quantized and fit.comparison.missing)

    def _may_replace(self, fit: Fit, own: Fit | None) -> bool:
        """It takes evidence to give up the config's own class: missing tensors may only have been frozen."""
        name, found = fit.architecture.name, fit.comparison
        if own is None or name == own.architecture.name:
            return True
        if found.unplaced > own.comparison.unplaced or _only_strips_base_prefix(fit, own):
            return False
        if not _holds_all(own):
            return True
        is_decoder_alone = name.endswith("ForCausalLM") and _lacks_layers(own)
        return not (found.faults or self.circumstances.fills_gaps or is_decoder_alone)

    def _faults(self, fit: Fit) -> int:
        found = fit.comparison
        fillable = fit.base.in_memory.tensors.keys() if fit.base and self.circumstances.fills_gaps else set()
        return found.faults - sum(name in fillable for name in (*found.missing, *found.missing_buffers))

    def _fits(self, authority: Authority, name: str) -> Iterator[Fit]:
        architecture = authority.describe(name, self.config)
        if architecture is None:
            return
        vocabulary = Vocabulary(architecture)
        yield self._resized(self._fit(authority, self.config, vocabulary, ""))
        for wrapper in vocabulary.likely_wrappers(self.tensors):
            if wrapper:
                try:
                    yield self._resized(self._fit(authority, self.config, vocabulary, wrapper))
                except AmbiguousError:  # Without that prefix, two tensors would have one name.
                    continue

    def _fit(self, authority: Authority, config: Config, vocabulary: Vocabulary, wrapper: str) -> Fit:
        given = self.circumstances
        spelling = spell(self.tensors, vocabulary, wrapper, saved_by_transformers=given.saved_by_transformers)
        base = self._spell_base(vocabulary)
        # The base model's head is usual only in a class that has it.
        is_own = vocabulary.architecture.name == self.config.class_name
        in_base = base.in_memory.tensors.keys() if base and is_own else ()
        comparison = compare(self.tensors, spelling, self._left_out(spelling), in_base)
        return Fit(authority, config, spelling, comparison, base)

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
                attempt = self._fit(fit.authority, config, Vocabulary(architecture), fit.spelling.prefix.removed)
                if len(attempt.comparison.conflicts) < len(resized.comparison.conflicts):
                    resized = attempt
        return fit if resized.comparison.conflicts else resized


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
