"""The model that an adapter was put into, under the names that it had then."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fsdpconv.lora.split import PeftTensors
from fsdpconv.matching import keys
from fsdpconv.matching.architecture import Architecture
from fsdpconv.matching.forms import Form
from fsdpconv.matching.keys import Choice, KnownKeys, map_published_keys
from fsdpconv.matching.matcher import usual_place
from fsdpconv.matching.sources import ArchitectureSource, BaseHeaders
from fsdpconv.model.config import Config
from fsdpconv.names.naming import translate
from fsdpconv.names.rules import Table, Translation
from fsdpconv.names.templates import folded
from fsdpconv.tensors.lazy import Shape, Tensors

# PEFT's tasks, by the endings of the classes that they are for.
TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}


@dataclass(frozen=True)
class AdaptedModel:
    vocabulary: KnownKeys
    prefix: keys.Prefix
    """Leads from the adapter's names to the class's."""
    forms: Choice
    """An adapter from transformers 4 has the published forms, and one from 5 those in memory."""
    is_ordered: bool
    """Whether the tensors are known in the model's own order."""

    @property
    def architecture(self) -> Architecture:
        return self.vocabulary.architecture

    @property
    def task(self) -> str | None:
        return _task_of(self.architecture.name)

    @property
    def has_old_names(self) -> bool:
        """Whether the adapter has transformers 4's, where 5 has others."""
        return any(form is not self.vocabulary.forms[number].memory for number, form in self.forms.items())

    @cached_property
    def _to_adapter(self) -> Table:
        return Table([rule.inverse() for rule in self.prefix.rules])

    @cached_property
    def _meta_tensors(self) -> Translation:
        meta_tensors: Tensors = {
            name: parameter.meta_tensor() for name, parameter in self.architecture.parameters.items()
        }
        return translate([self.vocabulary.from_memory(self.forms), self._to_adapter], meta_tensors)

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
        naming = map_published_keys(base, self.vocabulary).naming(self.forms, modernise=True)
        return self._to_adapter.translate(naming.to_published(base).tensors).tensors


def _task_of(name: str) -> str | None:
    return next((task for ending, task in TASKS.items() if name.endswith(ending)), None)


def find_adapted_model(
    peft: PeftTensors, config: Config, task: object, sources: Sequence[ArchitectureSource]
) -> AdaptedModel | None:
    """The class that has a place for most of the tensors, by their names. `task` is the one that PEFT was given."""
    best: tuple[tuple[int, ...], AdaptedModel] | None = None
    for source in sources:
        for name in sorted(source.classes(config), key=lambda name: name != config.class_name):
            architecture = source.describe(name, config)
            for rank, model in _attempts(peft, architecture, config, task, source) if architecture else ():
                best = (rank, model) if best is None or rank < best[0] else best
            if best and not any(best[0][:-1]):
                break
        if best and not best[0][0]:
            break
    return best[1] if best else None


def _attempts(
    peft: PeftTensors, architecture: Architecture, config: Config, task: object, source: ArchitectureSource
) -> Iterable[tuple[tuple[int, ...], AdaptedModel]]:
    """With each a rank, of which lower is better."""
    vocabulary = KnownKeys(architecture)
    modules = {name.rpartition(".")[0] for name in vocabulary.known}
    known = vocabulary.known | {f"{module}.*" for module in modules}
    weights = (name for name in (*peft.base, *peft.saved) if name.endswith((".weight", ".bias")))
    names = [*(f"{module}.*" for module in (*peft.adapted_modules, *peft.tokens)), *weights]
    for wrapper in dict.fromkeys(["", *keys.likely_wrappers(names, known, architecture.base_prefix)]):
        prefix = keys.changing(wrapper, names, known, architecture.base_prefix)
        inside = {folded(_in_class(name, prefix, known)) for name in names}
        is_other_task = (
            task in TASKS.values() and task != _task_of(architecture.name) and _has_task(source, config, task)
        )
        rank = (
            len(inside - known),
            is_other_task,
            bool(prefix.added),
            architecture.name != config.class_name,
            len(wrapper) if wrapper not in peft.wrappers else 0,
            usual_place(architecture.name),
        )
        is_ordered = not isinstance(source, BaseHeaders)
        yield rank, AdaptedModel(vocabulary, prefix, _forms_in_use(inside, vocabulary), is_ordered)


def _has_task(source: ArchitectureSource, config: Config, task: object) -> bool:
    """PEFT's CAUSAL_LM is also given to multimodal classes, so it tells nothing."""
    return task != "CAUSAL_LM" and any(_task_of(name) == task for name in source.classes(config))


def _in_class(name: str, prefix: keys.Prefix, known: Collection[str]) -> str:
    name = name.removeprefix(f"{prefix.removed}.")
    return f"{prefix.added}.{name}" if prefix.added and folded(name) not in known else name


def _forms_in_use(names: set[str], vocabulary: KnownKeys) -> Choice:
    """`names` are folded. Tensors that the adapter does not touch take after those that it does."""

    def is_used(name: str) -> bool:
        return folded(name) in names or f"{folded(name).rpartition('.')[0]}.*" in names

    used: dict[int, Form] = {}
    for number, forms in enumerate(vocabulary.forms):
        for form in (forms.memory, forms.published, *forms.others):
            if any(map(is_used, form.names)):
                used.setdefault(number, form)
    is_old = any(form is not vocabulary.forms[number].memory for number, form in used.items())
    return {n: used.get(n, forms.published if is_old else forms.memory) for n, forms in enumerate(vocabulary.forms)}
