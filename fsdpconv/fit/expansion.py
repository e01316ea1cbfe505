"""Works out one class of the table for one config."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fsdpconv import limits
from fsdpconv.fit import table
from fsdpconv.fit.architecture import Architecture, Parameter, Size
from fsdpconv.fit.fields import Fields
from fsdpconv.fit.formulas import Unknown, evaluate, uses_numbers
from fsdpconv.fit.nesting import with_submodel
from fsdpconv.names import ops
from fsdpconv.names.rules import Rule

Entries = Callable[[str], table.Entry | None]
_MOST_NESTING = 4
_MOST_FIXED_MEMBERS = 6


class _Node:
    """A module or tensor in the tree of templates."""

    def __init__(self) -> None:
        self.children: dict[str, _Node] = defaultdict(_Node)
        self.facts: dict[str, list[Any]] = {}


class _Submodel(NamedTuple):
    prefix: str
    published_prefix: str
    section: str
    role: str | None


def describe(
    entry: table.Entry, name: str, stated: dict[str, Any], entries: Entries = table.entry, depth: int = 0
) -> Architecture | None:
    """None if the config does not settle how many layers there are, or nests a model that the table lacks."""
    about, facts = entry["classes"][name], _facts_of(entry, name)
    submodels = [_Submodel(*fact) for fact in facts["submodel"]]
    sections, swapped = dict(entry["sections"]), {}
    for submodel in submodels:
        section = Fields(stated, {}).section(tuple(submodel.section.split(".")))
        model_type = section.get("model_type")
        if submodel.role and section is not stated and model_type not in (None, sections[submodel.section]["type"]):
            inner = entries(model_type) if isinstance(model_type, str) and depth < _MOST_NESTING else None
            if inner is None or submodel.role not in inner["roles"]:
                return None
            sections[submodel.section] = inner["sections"][""]
            swapped[submodel] = describe(inner, inner["roles"][submodel.role], section, entries, depth + 1)
    try:
        architecture = _Expansion(Fields(stated, sections), facts, {each.prefix for each in swapped}).of(name, about)
    except Unknown:
        return None
    scopes = {each.prefix: each.published_prefix for each in submodels if each.prefix != each.published_prefix}
    for submodel, inner_architecture in swapped.items():
        if inner_architecture is None:
            return None
        architecture = with_submodel(architecture, submodel.prefix, submodel.published_prefix, inner_architecture)
    return replace(architecture, scopes=scopes)


def _facts_of(entry: table.Entry, name: str) -> dict[str, list[list[Any]]]:
    about = entry["classes"][name]
    base = f"{about['base']}." if about.get("base") else ""

    def spelled(value: Any) -> Any:
        if isinstance(value, list):
            return [spelled(item) for item in value]
        return base + value[1:] if isinstance(value, str) and value.startswith("@") else value

    facts = defaultdict(list)
    for first, stop in about["facts"]:
        for kind, *fact in entry["facts"][first:stop]:
            facts[kind].append(spelled(fact))
    return facts


class _Expansion:
    def __init__(self, fields: Fields, facts: dict[str, list[list[Any]]], skipped: set[str]) -> None:
        self._fields, self._facts, self._skipped = fields, facts, skipped
        self._values: dict[str, Any] = {}
        self._visits = 0

    def of(self, name: str, about: dict[str, Any]) -> Architecture:
        root = _Node()
        for kind in ("tensor", "count", "when"):
            for template, *fact in self._facts[kind]:
                node = root
                for step in template.split("."):
                    node = node.children[step]
                node.facts[kind] = fact
        parameters = dict(self._walk(root, "", {}, None))
        ties = {alias: kept for alias, kept, formula in self._facts["tie"] if self._value(formula, {})}
        # Where it is not known which layers there are, nor is it known which of them share their weights.
        if any(parameters[kept].needed_with not in (None, kept) for kept in ties.values() if kept in parameters):
            raise Unknown
        return Architecture(
            name,
            "the built-in table",
            parameters,
            rules=self._rules("rule"),
            variants=self._rules("variant"),
            ties=ties,
            can_untie=about.get("can_untie", True),
            base_prefix=about.get("base", ""),
            embedding=about.get("embedding"),
            head=about.get("head"),
            ignored=about.get("ignored", ()),
            unpublishable=about.get("unpublishable", ()),
            has_transposed_experts=about.get("transposed_experts", False),
        )

    def _value(self, formula: Any, numbers: dict[str, int]) -> Any:
        if formula is None:
            raise Unknown
        if not isinstance(formula, str):
            return formula
        if uses_numbers(formula):
            return evaluate(formula, self._fields.value, numbers)
        if formula not in self._values:
            self._values[formula] = evaluate(formula, self._fields.value)
        return self._values[formula]

    def _walk(
        self, node: _Node, path: str, numbers: dict[str, int], needed_with: str | None
    ) -> Iterator[tuple[str, Parameter]]:
        self._visits += 1
        limits.enforce(self._visits, limits.TENSORS, "tensors", "config.json")
        if "when" in node.facts:
            try:
                if not self._value(node.facts["when"][0], numbers):
                    return
            except Unknown:
                needed_with = path
        if "tensor" in node.facts:
            yield path, self._parameter(path, numbers, needed_with, *node.facts["tensor"])
        if path not in self._skipped:
            # Layers for whose number no formula was found are listed one by one, and a model may have fewer.
            is_uncounted = sum(step.isdigit() for step in node.children) > _MOST_FIXED_MEMBERS
            for step, child, inner_numbers in self._children(node, numbers):
                name = f"{path}.{step}" if path else step
                yield from self._walk(child, name, inner_numbers, name if is_uncounted and step != "0" else needed_with)

    def _children(self, node: _Node, numbers: dict[str, int]) -> Iterator[tuple[str, _Node, dict[str, int]]]:
        for step, child in node.children.items():
            if "count" not in child.facts:
                yield step, child, numbers
                continue
            count = self._value(child.facts["count"][0], numbers)
            if not isinstance(count, int):
                raise Unknown
            stem, _, gap = step.partition("{")
            for number in range(count):
                yield f"{stem}{number}", child, numbers | {gap.rstrip("}"): number}

    def _parameter(
        self,
        name: str,
        numbers: dict[str, int],
        needed_with: str | None,
        sizes: list[Any] | None,
        traits: dict[str, Any],
    ) -> Parameter:
        return Parameter(
            None if sizes is None else tuple(self._size(size, numbers) for size in sizes),
            is_buffer=traits.get("buffer", False),
            is_saved=traits.get("saved", True),
            needed_with=name if traits.get("optional") else needed_with,
            fp32_instead_of=tuple(traits.get("fp32", ())),
        )

    def _size(self, formula: Any, numbers: dict[str, int]) -> Size:
        try:
            size = self._value(formula, numbers)
        except Unknown:
            return ()
        sizes = size if isinstance(size, tuple) else (size,)
        if not all(type(each) is int and each > 0 for each in sizes):
            return ()
        return sizes[0] if len(set(sizes)) == 1 else sizes

    def _rules(self, kind: str) -> list[Rule]:
        rules = []
        for before, after, operations in self._facts[kind]:
            if not any(before[0].startswith(f"{prefix}.") for prefix in self._skipped):
                made = [getattr(ops, name)(*map(self._argument, arguments)) for name, *arguments in operations]
                rules.append(Rule(tuple(before), tuple(after), tuple(made)))
        return rules

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return tuple(map(self._argument, argument))
        if not isinstance(argument, str):
            return argument
        value = self._value(argument, {})
        if type(value) is not int or value < 1:
            raise Unknown
        return value
