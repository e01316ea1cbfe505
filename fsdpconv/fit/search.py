"""Finds the class, the prefix, the vocabulary and the labels under which some tensors fit best."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fsdpconv.errors import AmbiguousError
from fsdpconv.fit.architecture import Architecture
from fsdpconv.fit.authorities import Authority
from fsdpconv.fit.comparison import Comparison, compare
from fsdpconv.fit.fit import Circumstances, Fit
from fsdpconv.fit.spelling import Spelling, Vocabulary, spell, spell_published
from fsdpconv.model.config import Config
from fsdpconv.tensors.lazy import Tensors

_MOST_LABELS = 1 << 20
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

    def best(self, authority: Authority, names: Sequence[str] | None = None) -> Fit | None:
        """Among the classes that the authority knows, or those in `names`."""
        own = self.config.class_name
        classes = sorted(authority.classes(self.config) if names is None else names, key=lambda name: name != own)
        fits: list[Fit] = []
        for name in classes:
            for fit in self._fits(authority, name):
                fits.append(fit)
                if name == own and self._settles_it(fit):
                    return fit
        fits = sorted((fit for fit in fits if not self._only_strips_own_prefix(fit, fits)), key=self.rank)
        if not fits:
            return None
        self._refuse_twins(fits)
        equals = [fit.architecture.name for fit in fits[1:] if self.rank(fit)[:-1] == self.rank(fits[0])[:-1]]
        return replace(
            fits[0], rivals=tuple(name for name in dict.fromkeys(equals) if name != fits[0].architecture.name)
        )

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
            found.faults,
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

    def _only_strips_own_prefix(self, fit: Fit, fits: list[Fit]) -> bool:
        """`model.*` without a head is the config's own class with its head missing, and no wrapped bare model."""
        own = [other for other in fits if other.architecture.name == self.config.class_name]
        removed = fit.spelling.prefix.removed
        return fit.architecture.name != self.config.class_name and any(
            not (other.comparison.missing and other.comparison.leftover)
            and not other.spelling.prefix.added
            and removed == f"{other.spelling.prefix.removed}.{other.architecture.base_prefix}".strip(".") != ""
            for other in own
        )

    def _refuse_twins(self, fits: list[Fit]) -> None:
        """A policy beside its reference model, or a student beside its teacher."""
        first = fits[0].spelling.prefix.removed
        if not first or fits[0].comparison.missing or fits[0].comparison.conflicts:
            return
        for other in fits[1:]:
            second, found = other.spelling.prefix.removed, other.comparison
            is_apart = second and not f"{first}.".startswith(f"{second}.") and not f"{second}.".startswith(f"{first}.")
            if is_apart and not (found.missing or found.conflicts):
                raise AmbiguousError(
                    f"The checkpoint holds a whole model under '{first}.' and another under '{second}.'. Choose one, "
                    f"as with --include '{first}.*', or keep both with --names stored."
                )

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
        """The same fit under the vocabulary and the number of labels that end its conflicts, if there are such."""
        resized = fit
        for adapt in (_with_vocabulary, _with_labels):
            config = adapt(resized.config, resized.architecture, resized.comparison)
            architecture = config and fit.authority.describe(fit.architecture.name, config)
            if config and architecture:
                attempt = self._fit(fit.authority, config, Vocabulary(architecture), fit.spelling.prefix.removed)
                if len(attempt.comparison.conflicts) < len(resized.comparison.conflicts):
                    resized = attempt
        return fit if resized.comparison.conflicts else resized


def _surpluses(architecture: Architecture, comparison: Comparison) -> dict[str, int]:
    """For each tensor that is of another size along just one axis, by how much."""
    found = {}
    for name, shape in comparison.conflicts.items():
        wanted = architecture.parameters[name].outline().shape if name in architecture.parameters else ()
        differences = [size - want for size, want in zip(shape, wanted, strict=False) if size != want]
        if len(shape) == len(wanted) and len(differences) == 1:
            found[name] = differences[0]
    return found


def _with_vocabulary(config: Config, architecture: Architecture, comparison: Comparison) -> Config | None:
    embedding, surpluses = architecture.embedding, _surpluses(architecture, comparison)
    tables = [name for name in surpluses if embedding in (name, architecture.ties.get(name))]
    if not embedding or not tables:
        return None
    stated = config.number("vocab_size") or architecture.parameters[embedding].outline().shape[0]
    return config.with_vocabulary(stated + surpluses[tables[0]]) if stated + surpluses[tables[0]] > 0 else None


def _with_labels(config: Config, architecture: Architecture, comparison: Comparison) -> Config | None:
    surpluses = _surpluses(architecture, comparison)
    if not surpluses or len(surpluses) < len(comparison.conflicts):
        return None
    count = config.label_count + min(surpluses.values(), key=abs)
    return config.with_labels(count) if 0 < count <= _MOST_LABELS else None
