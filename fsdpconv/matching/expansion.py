"""Works out one class of the table for one config."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fsdpconv import limits
from fsdpconv.matching import table
from fsdpconv.matching.architecture import Architecture, Parameter
from fsdpconv.matching.fields import Fields
from fsdpconv.matching.formulas import Unknown, evaluate, uses_numbers
from fsdpconv.names import ops
from fsdpconv.names.rules import Rule


class _Node:
    """A module or tensor in the tree of templates."""

    def __init__(self) -> None:
        self.children: dict[str, _Node] = defaultdict(_Node)
        self.facts: dict[str, list[Any]] = {}


def describe(entry: table.Entry, name: str, stated: dict[str, Any]) -> Architecture | None:
    """None unless the formulas give every tensor and every size."""
    try:
        return _Expansion(Fields(stated, entry["sections"]), _facts_of(entry, name)).of(name, entry["classes"][name])
    except Unknown:
        return None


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
    def __init__(self, fields: Fields, facts: dict[str, list[list[Any]]]) -> None:
        self._fields, self._facts = fields, facts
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
        parameters = dict(self._walk(root, "", {}))
        ties = {alias: kept for alias, kept, formula in self._facts["tie"] if self._value(formula, {})}
        return Architecture(
            name,
            "the built-in table",
            parameters,
            rules=self._rules("rule"),
            variants=self._rules("variant"),
            scopes=dict(self._facts["scope"]),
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

    def _walk(self, node: _Node, path: str, numbers: dict[str, int]) -> Iterator[tuple[str, Parameter]]:
        self._visits += 1
        limits.enforce(self._visits, limits.TENSORS, "tensors", "config.json")
        if "when" in node.facts and not self._value(node.facts["when"][0], numbers):
            return
        if "tensor" in node.facts:
            yield path, self._parameter(numbers, *node.facts["tensor"])
        for step, child, inner_numbers in self._children(node, numbers):
            yield from self._walk(child, f"{path}.{step}" if path else step, inner_numbers)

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

    def _parameter(self, numbers: dict[str, int], sizes: list[Any] | None, traits: dict[str, Any]) -> Parameter:
        if sizes is None:
            raise Unknown
        return Parameter(
            tuple(self._size(size, numbers) for size in sizes),
            is_buffer=traits.get("buffer", False),
            is_saved=traits.get("saved", True),
            is_optional=traits.get("optional", False),
            fp32_instead_of=tuple(traits.get("fp32", ())),
        )

    def _size(self, formula: Any, numbers: dict[str, int]) -> int:
        size = self._value(formula, numbers)
        if type(size) is not int or size < 1:
            raise Unknown
        return size

    def _rules(self, kind: str) -> list[Rule]:
        rules = []
        for before, after, operations in self._facts[kind]:
            made = [getattr(ops, name)(*map(self._argument, arguments)) for name, *arguments in operations]
            rules.append(Rule(tuple(before), tuple(after), tuple(made)))
        return rules

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return tuple(map(self._argument, argument))
        return self._size(argument, {}) if isinstance(argument, str) else argument
