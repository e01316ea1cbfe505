"""How one set of tensors names those of a class: behind which prefix, and in which forms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fsdpconv.errors import UnsupportedError
from fsdpconv.matching.architecture import Architecture
from fsdpconv.matching.forms import Form, Forms, forms_of
from fsdpconv.names.naming import Naming
from fsdpconv.names.rules import Rule, Table, Translation, rule
from fsdpconv.names.templates import Template, folded
from fsdpconv.quantization.detection import is_quantization_state
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import MetaTensor, Tensors

# Old spellings that every release of transformers reads.
_LEGACY_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}

Choice = Mapping[int, Form]
"""The form that some of a class's tensors have, by their places in `KnownKeys.forms`."""


class KnownKeys:
    """Every name under which a class's tensors are met."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.forms = forms_of(architecture)
        self.in_memory = {folded(name) for name in architecture.parameters}
        self.elsewhere = {
            folded(name) for each in self.forms for form in (each.published, *each.others) for name in form.names
        }
        self.known = self.in_memory | self.elsewhere

    def likely_wrappers(self, names: Collection[str]) -> list[str]:
        return likely_wrappers(names, self.known, self.architecture.base_prefix)

    def modernised(self, name: str) -> str:
        for old, new in _LEGACY_ENDINGS.items():
            if name.endswith(old) and folded(name) not in self.known:
                return name.removesuffix(old) + new
        return name

    def from_memory(self, choice: Choice) -> Table:
        """To the chosen forms, or else the usual published ones."""
        return Table([each.memory.rule_to(choice.get(n, each.published)) for n, each in enumerate(self.forms)])


@dataclass(frozen=True)
class KeyMapping:
    known_keys: KnownKeys
    prefix: Prefix
    order: list[tuple[int, Form]]
    """Every form, in the order in which they are tried. That decides where a tensor and its transpose share a name."""
    used: Choice
    legacy: list[Rule]
    in_memory: Translation
    """The tensors as the class would hold them. Only their shapes are real."""
    unknown: list[str]
    """The names, without the prefix, that are none of the class's."""
    rules_used: Collection[int]
    """By their places in `order`."""

    def is_as_in(self, target: Choice) -> bool:
        """Whether `naming` would change nothing."""
        forms, used = self.known_keys.forms, (self.order[place] for place in self.rules_used)
        is_alike = all(form == target.get(number, forms[number].published) for number, form in used)
        return is_alike and not (self.prefix.rules or self.legacy or self.unknown)

    def naming(self, target: Choice, *, modernise: bool = False) -> Naming:
        """The rules from these names to the `target` forms, or else the usual published ones."""
        forms = self.known_keys.forms
        order = sorted(self.order, key=lambda item: self.used.get(item[0]) is not item[1])
        rules = [form.rule_to(target.get(number, forms[number].published)) for number, form in order]
        in_use = [form.rule_to(target.get(number, forms[number].published)) for number, form in self.used.items()]
        unknown = self.unknown if modernise else [*self.unknown, *(each.before[0] for each in self.legacy)]
        stages = (self.prefix.rules, self.legacy if modernise else (), rules + _following(unknown, in_use))
        return Naming("transformers", stages, obstacle=_obstacle(self.unknown, in_use))


def map_keys(tensors: Tensors, known_keys: KnownKeys, wrapper: str, *, saved_by_transformers: bool) -> KeyMapping:
    """`saved_by_transformers` decides where names and shapes leave it open whether the tensors are as published."""
    architecture = known_keys.architecture
    prefix = changing(wrapper, tensors, known_keys.known, architecture.base_prefix)
    unwrapped = Table(prefix.rules).translate(_meta_tensors(tensors))
    legacy = [rule(name, new) for name in unwrapped.tensors if (new := known_keys.modernised(name)) != name]
    modern = unwrapped.followed_by(Table(legacy).translate(unwrapped.tensors)) if legacy else unwrapped
    order = _order_of_forms(modern.tensors, known_keys, saved_by_transformers)
    last = Table([form.rule_to(known_keys.forms[number].memory) for number, form in order]).translate(modern.tensors)
    used = dict(order[position] for position in sorted(last.rules_used, reverse=True))
    unknown = [name for name in last.unmatched if name not in architecture.parameters]
    return KeyMapping(known_keys, prefix, order, used, legacy, modern.followed_by(last), unknown, last.rules_used)


def map_published_keys(tensors: Tensors, known_keys: KnownKeys) -> KeyMapping:
    """For the weights of a published model, which may be of another class of the same type."""
    wrapper = next(iter(known_keys.likely_wrappers(tensors)), "")
    return map_keys(tensors, known_keys, wrapper, saved_by_transformers=True)


def _meta_tensors(tensors: Tensors) -> Tensors:
    """Of one dtype, since tensors that are only being compared can be joined whatever theirs are."""
    return {name: MetaTensor(F32, tensor.shape) for name, tensor in tensors.items()}


def _order_of_forms(tensors: Tensors, known_keys: KnownKeys, saved_by_transformers: bool) -> list[tuple[int, Form]]:
    examples = {folded(name): name for name in tensors}
    only_in_memory = len(examples.keys() & known_keys.in_memory - known_keys.elsewhere - _unchanged(known_keys))
    only_elsewhere = len(examples.keys() & known_keys.elsewhere - known_keys.in_memory)
    is_published = saved_by_transformers if only_in_memory == only_elsewhere else only_elsewhere > only_in_memory
    ranked = []
    for number, forms in enumerate(known_keys.forms):
        likeliest = (forms.published, forms.memory) if is_published else (forms.memory, forms.published)
        for rank, form in enumerate((*likeliest, *forms.others)):
            example = examples.get(folded(form.names[0]))
            is_ruled_out = example is not None and _shape_rules_out(form, forms, example, tensors, known_keys)
            ranked.append(((is_ruled_out, rank), number, form))
    return [(number, form) for _, number, form in sorted(ranked, key=lambda item: item[0])]


def _unchanged(known_keys: KnownKeys) -> set[str]:
    return known_keys.in_memory - {folded(name) for forms in known_keys.forms for name in forms.memory.names}


def _shape_rules_out(form: Form, forms: Forms, name: str, tensors: Tensors, known_keys: KnownKeys) -> bool:
    """Where two forms have one name, as a tensor and its transpose may, the shape can tell them apart."""
    namesakes = [other for other in (forms.memory, forms.published, *forms.others) if other.names == form.names]
    if len(namesakes) < 2 or len(form.names) > 1:
        return False
    translation = Table([form.rule_to(forms.memory)]).translate({name: tensors[name]})
    parameters = known_keys.architecture.parameters
    misshapen = [
        key for key, t in translation.tensors.items() if key in parameters and parameters[key].shape != t.shape
    ]
    return bool(translation.mismatched or misshapen)


def _following(names: Iterable[str], rules: list[Rule]) -> list[Rule]:
    """Tensors that the class does not know, such as a weight's scales, move with the module that they are in."""
    moves = {}
    for each in rules:
        if not each.ops and each.before != each.after:
            for before, after in zip(each.before, each.after, strict=True):
                old, new = before.split("."), after.split(".")
                while min(len(old), len(new)) > 1 and old[-1] == new[-1]:
                    old, new = old[:-1], new[:-1]
                moves[f"{'.'.join(old)}.*"] = f"{'.'.join(new)}.*"
    table = Table([rule(old, moves[old]) for old in sorted(moves, key=len, reverse=True)])
    moved = table.translate(dict.fromkeys(names, MetaTensor(F32, ()))).sources
    return [rule(sources[0], name) for name, sources in moved.items()]


def _obstacle(unknown: list[str], rules: list[Rule]) -> UnsupportedError | None:
    """A tensor that is cut up or joined cannot take its scales along."""
    reshaped = [Template(name) for each in rules if each.ops for name in each.before]
    for name in unknown:
        if not reshaped or not is_quantization_state(name):
            continue
        stems = [name[:end] for end, letter in enumerate(name) if letter in "._"]
        if any(template.match(stem) is not None for template in reshaped for stem in stems):
            return UnsupportedError(
                f"{name} belongs to a tensor that is published in another shape, and cannot follow it. "
                "Use --names stored."
            )
    return None


_DEEPEST = 5
_MOST_CANDIDATES = 4


class Prefix(NamedTuple):
    """Both are dotted names, or empty."""

    removed: str = ""
    added: str = ""
    rules: tuple[Rule, ...] = ()
    outside: tuple[str, ...] = ()
    """The names that do not start with `removed`, and stay as they are."""


def likely_wrappers(names: Collection[str], known: Container[str], base: str) -> list[str]:
    """The prefixes behind which most names are `known`, with the class's `base` prefix or without. Best first."""
    votes: Counter[str] = Counter()
    for name in {(*name.split(".", 2)[:2], folded(name)): name for name in names}.values():
        steps = name.split(".")
        for depth in range(min(len(steps), _DEEPEST)):
            rest = folded(".".join(steps[depth:]))
            # A name that needs the base prefix back counts a little less, so that it is not removed to be added.
            votes[".".join(steps[:depth])] += 3 if rest in known else 2 if f"{folded(base)}.{rest}" in known else 0
    most = max(votes.values(), default=0)
    return [prefix for prefix, count in votes.most_common(_MOST_CANDIDATES) if count and 3 * count >= most]


def changing(removed: str, names: Collection[str], known: Container[str], base: str) -> Prefix:
    """Remove `removed`, and add `base` to each top module that is known only under it."""
    start = f"{removed}." if removed else ""
    inside = [name.removeprefix(start) for name in names if name.startswith(start)]
    outside = tuple(name for name in names if not name.startswith(start))
    balance: Counter[str] = Counter()
    for top, rest in {(name.partition(".")[0], folded(name)) for name in inside}:
        balance[top] += (bool(base) and f"{folded(base)}.{rest}" in known) - (rest in known)
    moved = [top for top, count in balance.items() if count > 0]
    rules = [rule(f"{start}{top}.*", f"{base}.{top}.*") for top in moved]
    if removed:
        rules += [rule(f"{start}{top}.*", f"{top}.*") for top in balance if top not in moved]
        rules += [rule(f"{top}.*", f"{top}.*") for top in dict.fromkeys(name.partition(".")[0] for name in outside)]
        rules.append(rule(f"{start}*", "*"))  # For the way back, with tensors that the checkpoint lacks.
    return Prefix(removed, base if moved else "", tuple(rules), outside)
