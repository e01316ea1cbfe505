"""Finds the facts, with their formulas, that agree with every sample of a class."""

import ast
import re
from collections import defaultdict
from itertools import combinations

from fsdpconv.matching.fields import Fields
from fsdpconv.matching.formulas import NUMBERS, Unknown, evaluate
from scripts.model_table.samples import list_lengths

_NUMBERED_STEP = re.compile(r"([a-zA-Z_]*_|)([0-9]+)")


def tidy(formula):
    """Without the brackets and spaces that it can do without."""
    return re.sub(r" ([-+*/%<>=!]+) ", r"\1", ast.unparse(ast.parse(formula))) if isinstance(formula, str) else formula


class Inference:
    def __init__(self, samples, sections):
        self.samples = samples
        self._fields = [Fields(sample.stated, sections) for sample in samples]
        self.counts = {}
        self._instances = defaultdict(list)
        """By template: (sample's number, name, the numbers in its gaps)."""
        self._children = defaultdict(dict)
        self._descend("", [(number, "", {}, list(sample.parameters)) for number, sample in enumerate(samples)])

    def _value(self, formula, sample, numbers):
        try:
            return evaluate(formula, self._fields[sample].value, numbers) if isinstance(formula, str) else formula
        except Unknown:
            return Unknown

    def _descend(self, template, instances):
        """`instances` are the modules that have this template, each with the rest of the names below it."""
        self._instances[template] = [instance[:3] for instance in instances]
        gap = NUMBERS[template.count("{")] if template.count("{") < len(NUMBERS) else None
        stems = {match[1] for *_, rests in instances for rest in rests if (match := _numbered(rest))}
        folded = {stem: count for stem in sorted(stems) if gap and (count := self._count(stem, instances))}
        below = defaultdict(dict)
        for sample, name, numbers, rests in instances:
            for rest in filter(None, rests):
                step, _, deeper = rest.partition(".")
                match = _numbered(rest)
                is_folded = match is not None and match[1] in folded
                inner = numbers | {gap: int(match[2])} if is_folded else numbers
                key = f"{match[1]}{{{gap}}}" if is_folded else step
                child = below[key].setdefault((sample, name, step), (sample, _joined(name, step), inner, []))
                child[3].append(deeper)
        for key, children in below.items():
            child = _joined(template, key)
            self._children[template][child] = None
            if "{" in key:
                self.counts[child] = folded[key.partition("{")[0]]
            self._descend(child, list(children.values()))

    def _count(self, stem, instances):
        """The formula for a container's length. It counts only if some sample has shown that length to change."""
        lengths = [(sample, numbers, list_lengths(rests).get(stem, 0)) for sample, _, numbers, rests in instances]
        if len({length for *_, length in lengths} - {0}) < 2:
            return None
        changes = [sample.change for sample in self.samples if sample.change]
        plain = list(dict.fromkeys(name for name, value in changes if type(value) is int))
        lists = list(dict.fromkeys(name for name, value in changes if isinstance(value, list)))
        indices = [*lengths[0][1], *range(8)]
        candidates = [*plain, *(f"{name}[{index}]" for name in lists for index in indices)]
        candidates += [form.format(name) for form in ("{}-1", "{}+1", "2*{}") for name in plain]
        filled = [(sample, numbers, length) for sample, numbers, length in lengths if length]
        for formula in candidates:
            if all(self._value(formula, sample, numbers) == length for sample, numbers, length in filled):
                return formula
        return None

    def facts(self):
        for template in self._walk(""):
            if template in self.counts:
                yield ["count", template, self.counts[template]]
            condition = self._presence(template)
            if condition is not True:
                yield ["when", template, condition]
            if template not in self._children:
                yield ["tensor", template, self._sizes(template), self._traits(template)]

    def _walk(self, template):
        for child in self._children.get(template, ()):
            yield child
            yield from self._walk(child)

    def _presence(self, template):
        """True, or a formula, or None."""
        parent, _, step = template.rpartition(".")
        present = {(sample, name) for sample, name, _ in self._instances[template]}
        cases = []
        for sample, name, numbers in self._instances[parent]:
            if template not in self.counts:
                cases.append((sample, numbers, (sample, _joined(name, step)) in present))
                continue
            stem, _, gap = step.rstrip("}").partition("{")
            count = self._value(self.counts[template], sample, numbers)
            for number in range(count if type(count) is int else 0):
                cases.append((sample, numbers | {gap: number}, (sample, _joined(name, f"{stem}{number}")) in present))
        return self.condition(cases)

    def condition(self, cases):
        """The simplest test that is true in just the cases marked so. Each is (sample's number, numbers, mark)."""
        wanted = frozenset(index for index, case in enumerate(cases) if case[2])
        if len(wanted) == len(cases):
            return True
        truths = {}
        for atom in self._atoms(cases):
            values = [self._value(atom, sample, numbers) for sample, numbers, _ in cases]
            if Unknown not in values:
                truths.setdefault(frozenset(index for index, value in enumerate(values) if value), atom)
        return _combination(truths, wanted, len(cases))

    def _atoms(self, cases):
        """Tests of the fields whose change made a difference to these cases, and of the layer's number."""
        patterns = defaultdict(list)
        for sample, numbers, mark in cases:
            patterns[sample].append((tuple(numbers.values()), mark))
        gaps = list(cases[0][1])
        atoms = [f"{gap}{test}" for gap in gaps for test in ("==0", "!=0")]
        for number, sample in enumerate(self.samples):
            if sample.change and patterns.get(number) != patterns.get(0):
                atoms += _tests(*sample.change, self.samples[0].trace.read.get(sample.change[0]), gaps)
        for name, value in self.samples[0].trace.read.items():
            if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
                atoms += _tests(name, value, value, gaps)
        return dict.fromkeys(atoms)

    def _traits(self, template):
        sample, name, _ = self._instances[template][0]
        parameter = self.samples[sample].parameters[name]
        traits = {
            "buffer": parameter.is_buffer,
            "optional": parameter.is_optional,
            "fp32": list(parameter.fp32_instead_of),
        }
        return {key: value for key, value in traits.items() if value} | ({} if parameter.is_saved else {"saved": False})

    def _sizes(self, template):
        instances = self._instances[template]
        shapes = [self.samples[sample].parameters[name].shape for sample, name, _ in instances]
        if len({len(shape) for shape in shapes}) > 1:
            return None
        sizes = []
        for axis in range(len(shapes[0])):
            formulas = [self.samples[sample].sizes[name][axis] for sample, name, _ in instances]
            cases = [
                (sample, numbers, shape[axis]) for (sample, _, numbers), shape in zip(instances, shapes, strict=True)
            ]
            sizes.append(tidy(self._size(cases, formulas)))
        return sizes

    def _size(self, cases, formulas):
        """One formula if that will do; else a choice by a test; else None."""
        candidates = [_indexed(formula, case[1]) for formula, case in zip(formulas, cases, strict=True)]
        candidates = list(dict.fromkeys([*formulas[:1], *candidates]))[:8]
        right = {
            formula: {
                index
                for index, (sample, numbers, size) in enumerate(cases)
                if self._value(formula, sample, numbers) == size
            }
            for formula in candidates
        }
        for formula in candidates:
            if len(right[formula]) == len(cases):
                return formula
        # A plain number that changes with the sizes is a formula that was lost.
        resized = {index for index, case in enumerate(cases) if case[0] and not self.samples[case[0]].change}
        usable = [each for each in candidates if isinstance(each, str) or not resized or right[each] & resized]
        usable = [each for each in usable if isinstance(each, str) or each <= 8 or len(right[each]) > len(cases) / 2]
        # So is one that only a resized sample has.
        usable = [each for each in usable if right[each] - resized]
        for pair in combinations(usable, 2):
            if len(right[pair[0]] | right[pair[1]]) == len(cases):
                marked = [(*cases[index][:2], index in right[pair[0]]) for index in right[pair[0]] ^ right[pair[1]]]
                test = self.condition(marked)
                return f"({pair[0]}) if {test} else ({pair[1]})" if isinstance(test, str) else None
        return None


def _combination(truths, wanted, count):
    """Of a few tests, joined by `and` or by `or`. `truths` has each test by the cases that it is true in."""
    necessary = [truth for truth in truths if truth >= wanted and len(truth) < count]
    sufficient = [truth for truth in truths if truth and truth <= wanted]
    for size in (1, 2, 3, 4):
        for group in combinations(necessary[:20], size):
            if frozenset.intersection(*group) == wanted:
                return tidy(" and ".join(truths[truth] for truth in group))
        for group in combinations(sufficient[:20], size):
            if frozenset.union(*group) == wanted:
                return tidy(" or ".join(truths[truth] for truth in group))
    return None


def _numbered(rest):
    return _NUMBERED_STEP.fullmatch(rest.partition(".")[0])


def _joined(module, step):
    return f"{module}.{step}" if module else step


def _indexed(formula, numbers):
    """`sizes[3]` in layer 3 is `sizes[i]`."""
    for gap, number in numbers.items():
        formula = formula.replace(f"[{number}]", f"[{gap}]") if isinstance(formula, str) else formula
    return formula


def _tests(name, value, usual, gaps):
    if isinstance(value, str):
        return [f"{name}{test}{str.__str__(text)!r}" for text in (value, usual) if text for test in ("==", "!=")]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        kinds = sorted(map(str.__str__, set(value)))
        return [f"{name}[{at}]{test}{kind!r}" for at in gaps for kind in kinds for test in ("==", "!=")]
    if isinstance(value, list):
        return [f"{gap} {test} {name}" for gap in gaps for test in ("in", "not in")]
    tests = [name, f"not {name}", f"{name} is None", f"{name} is not None"]
    if type(value) is int and usual is not None:
        tests += [f"{name}>=2", f"{name}<2"]
        forms = ("{0}>={1}", "{0}<{1}", "{0}+1=={1}", "{0}+1!={1}")
        forms += tuple(f"({{1}} and {term}%{{1}}{test}0)" for term in ("({0}+1)", "{0}") for test in ("==", "!="))
        tests += [form.format(gap, name) for gap in gaps for form in forms]
    return tests
