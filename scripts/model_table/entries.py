"""One model type's entry of the table. Its format is described in fsdpconv/matching/table.py."""

import dataclasses
import json
import re
from contextlib import suppress

import transformers

from fsdpconv.matching import observation
from fsdpconv.matching.observation import fold_rules
from fsdpconv.model.classes import classes_of, config_class_for
from fsdpconv.model.meta import config_of
from scripts.model_table import samples, tracing
from scripts.model_table.inference import Inference, tidy
from scripts.model_table.trying import tried_values


def entry_for(model_type):
    """None unless the facts of every class give just what transformers builds from the usual config."""
    entry, harmless = {"sections": {}, "classes": {}, "facts": []}, {}
    for name in classes_of(model_type):
        usual = _add_class(entry, model_type, getattr(transformers, name), harmless)
    entry["tried"] = tried_values(entry, usual)
    return entry if entry["tried"] else None


def _add_class(entry, model_type, kind, harmless):
    """Gives the usual config: the default one, with few layers."""
    fields = samples.with_few_layers(json.loads(config_class_for(kind, model_type)().to_json_string(use_diff=False)))
    first, model = samples.build(kind, fields)
    for path, section in tracing.sections_of(config_of(kind, fields)):
        entry["sections"].setdefault(path, _section(section))
    # A field that is harmless in the bare model may matter to a head, so the changes go by what was read.
    seen = harmless.setdefault(repr(sorted(first.trace.read)), set())
    varied = [first, *samples.vary(kind, fields, first, model.config, seen)]
    inference = Inference(varied, entry["sections"])
    facts = [*inference.facts(), *_ties(inference), *_conversions(kind, model, varied)]
    observed = observation.observe(samples.build(kind, fields)[1], "")
    about = {
        "base": observed.base_prefix,
        "embedding": observed.embedding,
        "head": observed.head,
        "ignored": observed.ignored,
        "unpublishable": observed.unpublishable,
        "transposed_experts": observed.has_transposed_experts,
    }
    about = {key: value for key, value in about.items() if value} | ({} if observed.can_untie else {"can_untie": False})
    entry["classes"][kind.__name__] = about | {"facts": _pooled(entry["facts"], facts, observed.base_prefix)}
    return fields


def _ties(inference):
    pairs = dict.fromkeys(pair for sample in inference.samples for pair in sample.ties.items())
    for alias, kept in pairs:
        cases = [
            (number, {}, sample.ties.get(alias) == kept)
            for number, sample in enumerate(inference.samples)
            if alias in sample.parameters
        ]
        yield ["tie", alias, kept, inference.condition(cases)]


def _conversions(kind, model, varied):
    """From the first sample, and from each that has names of its own."""
    first = samples.conversions_of(model)
    rules, variants = ({rule.before: rule for rule in found} for found in (first.rules, first.variants))
    seen = {_masked(name) for name in varied[0].parameters}
    for sample in varied[1:]:
        names = {_masked(name) for name in sample.parameters}
        if names - seen:
            seen |= names
            further = samples.conversions_of(samples.build(kind, sample.stated)[1])
            rules = {rule.before: rule for rule in further.rules} | rules
    sizes = {name: size for sample in reversed(varied) for name, size in sample.sizes.items()}
    for label, found in (("rule", rules), ("variant", variants)):
        for rule in fold_rules(_with_formulas(rule, sizes) for rule in found.values()):
            yield [label, list(rule.before), list(rule.after), list(rule.ops)]
    for prefix, published in first.scopes.items():
        if prefix != published:
            yield ["scope", prefix, published]


def _masked(name):
    return re.sub(r"[0-9]+", "#", name, count=1)


def _with_formulas(rule, sizes):
    """The rule with its operations as JSON. A join is in the ratio of its tensors' sizes, whatever those are."""
    operations = []
    for op in rule.ops:
        arguments = [_argument(argument) for argument in op]
        if type(op).__name__ == "Join" and len(op.shares) == len(rule.before):
            formulas = [tidy(sizes[name][op.axis]) for name in rule.before]
            arguments[1] = formulas if len(set(formulas)) > 1 else [1] * len(formulas)
        operations.append([type(op).__name__, *arguments])
    return rule._replace(ops=tuple(operations))


def _argument(argument):
    if isinstance(argument, tuple):
        return [_argument(item) for item in argument]
    return tidy(argument.formula) if hasattr(argument, "formula") else argument


def _pooled(pool, facts, base):
    """Add the facts that the pool lacks, and give all their places as ranges."""

    def marked(kind, name):
        if isinstance(name, list):
            return [marked(kind, each) for each in name]
        if not base:
            return name if kind == "scope" else f"@{name}"
        return f"@{name.removeprefix(f'{base}.')}" if name.startswith(f"{base}.") else name

    places = {json.dumps(fact): place for place, fact in enumerate(pool)}
    ranges = []
    for kind, *fact in facts:
        names = 2 if kind in ("rule", "variant", "tie", "scope") else 1
        fact = [kind, *(marked(kind, name) for name in fact[:names]), *fact[names:]]
        place = places.setdefault(json.dumps(fact), len(pool))
        if place == len(pool):
            pool.append(fact)
        if ranges and ranges[-1][1] == place:
            ranges[-1][1] += 1
        else:
            ranges.append([place, place + 1])
    return ranges


def _section(config):
    """What a config class makes of the fields that config.json leaves out."""
    kind = type(config)
    usual = config
    with suppress(Exception):
        usual = kind()
    declared = {each.name: each.default for each in dataclasses.fields(kind)}
    derived = {}
    with suppress(Exception):
        given = {name: tracing.traced(value, name) for name, value in declared.items() if type(value) is int}
        for name, value in vars(kind(**given)).items():
            if hasattr(value, "formula") and kind.attribute_map.get(value.formula, value.formula) != name:
                derived[name] = tidy(value.formula)
    defaults = {name: value for name, value in usual.to_dict().items() if not isinstance(value, dict)}
    defaults = {"num_labels": usual.num_labels} | {name: value for name, value in defaults.items() if value is not None}
    # A list of layers' kinds is usually worked out from other fields, in ways that cannot be traced.
    unsettled = [
        name
        for name, value in defaults.items()
        if isinstance(value, list)
        and value
        and declared.get(name) is None
        and not all(type(item) is int for item in value)
    ]
    return {
        "defaults": {name: value for name, value in defaults.items() if name not in (*derived, *unsettled)},
        "derived": derived,
        "aliases": dict(kind.attribute_map),
        "unsettled": unsettled,
    }
