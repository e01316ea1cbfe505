"""What a model that transformers has built is made of. The table is generated from this too."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

from fsdpconv.matching.architecture import Architecture, Parameter
from fsdpconv.matching.conversions import observe_conversions
from fsdpconv.matching.formulas import NUMBERS
from fsdpconv.model import roles
from fsdpconv.names.rules import Rule
from fsdpconv.names.templates import folded
from fsdpconv.regexes import regex

_TIE = "tie_word_embeddings"
# Speech models mask their input with this while they train, and most are published without it.
_ONLY_FOR_TRAINING = "masked_spec_embed"


def observe(model: Any, source: str) -> Architecture:
    state = state_of(model)
    conversions = observe_conversions(model, state)
    return Architecture(
        type(model).__name__,
        source,
        parameters_of(model, state),
        rules=fold_rules(conversions.rules),
        variants=fold_rules(conversions.variants),
        scopes={prefix: published for prefix, published in conversions.scopes.items() if prefix != published},
        ties=ties_of(model, state),
        can_untie=_can_untie(model),
        base_prefix=base_prefix_of(model),
        embedding=_token_table(model, state, "get_input_embeddings"),
        head=_token_table(model, state, "get_output_embeddings"),
        ignored=sorted(_ignored(model, "_keys_to_ignore_on_load_unexpected")),
        unpublishable=conversions.unpublishable,
        has_transposed_experts=any(getattr(module, "is_transposed", False) is True for module in model.modules()),
    )


def state_of(model: Any) -> dict[str, Any]:
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if hasattr(tensor, "shape")}


def base_prefix_of(model: Any) -> str:
    prefix: str = model.base_model_prefix
    return prefix if prefix in dict(model.named_children()) else ""


def _ignored(model: Any, attribute: str) -> list[str]:
    return list(getattr(model, attribute, None) or ())


def parameters_of(model: Any, state: dict[str, Any]) -> dict[str, Parameter]:
    trained = {id(parameter) for parameter in model.parameters()}
    unsaved = set(_ignored(model, "_keys_to_ignore_on_save"))
    optional, never_halved, never_rounded = (
        re.compile("|".join(pattern.replace("*", ".*") if is_glob else pattern for pattern in patterns) or "(?!)")
        for patterns, is_glob in (
            ([*_ignored(model, "_keys_to_ignore_on_load_missing"), _ONLY_FOR_TRAINING], False),
            (_ignored(model, "_keep_in_fp32_modules"), True),
            (_ignored(model, "_keep_in_fp32_modules_strict"), True),
        )
    )
    parameters = {}
    for name, tensor in state.items():
        dtypes = ("bfloat16", "float16") if never_rounded.search(name) else ()
        parameters[name] = Parameter(
            tuple(tensor.shape),
            is_buffer=id(tensor) not in trained,
            is_saved=name not in unsaved,
            # Some classes also excuse their head, which is right only while it is tied.
            is_optional=name in unsaved or (optional.search(name) is not None and not roles.is_head(name)),
            fp32_instead_of=dtypes or (("float16",) if never_halved.search(name) else ()),
        )
    return parameters


def ties_of(model: Any, state: dict[str, Any]) -> dict[str, str]:
    names_of = defaultdict(list)
    for name, tensor in state.items():
        names_of[id(tensor)].append(name)
    groups = [names for names in names_of.values() if len(names) > 1]
    shared = {name: state[name] for names in groups for name in names}
    try:
        from transformers.modeling_utils import remove_tied_weights_from_state_dict

        saved = set(remove_tied_weights_from_state_dict(shared, model))
    except (ImportError, RuntimeError):  # transformers 4, or sharing that the class does not declare.
        saved = set()
    ties: dict[str, str] = {}
    for names in groups:
        kept = next((name for name in names if name in saved), names[0])
        ties |= {name: kept for name in names if name != kept}
    return ties


def _can_untie(model: Any) -> bool:
    """Not if the flag is read while the model runs, or decides another field of the config."""
    for kind in {type(module) for module in model.modules()}:
        code = getattr(inspect.unwrap(kind.forward), "__code__", None)
        if code and _TIE in code.co_names:
            return False
    with suppress(Exception):  # Some configs cannot be made without arguments.
        tied, untied = (type(model.config)(**{_TIE: flag}).to_dict() for flag in (True, False))
        return all(key == _TIE or isinstance(value, dict) or untied.get(key) == value for key, value in tied.items())
    return True


def _token_table(model: Any, state: dict[str, Any], getter: str) -> str | None:
    with suppress(Exception):  # Classes without one raise NotImplementedError, AttributeError and more.
        wanted = getattr(model, getter)()
        if type(wanted).__name__.startswith("Conv") or wanted.weight.ndim != 2:
            return None
        names = (f"{name}.weight" for name, module in model.named_modules() if module is wanted)
        return next((name for name in names if name in state), None)
    return None


_NUMBERED_STEP = regex(r"(?:^|(?<=[._]))([0-9]+)(?=\.|$)")


def fold_rules(rules: Iterable[Rule]) -> list[Rule]:
    alike: dict[object, list[Rule]] = defaultdict(list)
    for rule in rules:
        alike[folded(rule.before[0])].append(rule)
    return [folded_rule for group in alike.values() for folded_rule in _fold(group)]


def _fold(group: list[Rule]) -> list[Rule]:
    """With as many gaps as can be had without two rules claiming one name. Earlier numbers are tried first."""
    count = min(len(_NUMBERED_STEP.findall(group[0].before[0])), len(NUMBERS))
    for size in range(count, 0, -1):
        for places in combinations(range(count), size):
            if (candidates := _with_gaps(group, places)) is not None:
                return candidates
    return group


def _with_gaps(group: list[Rule], places: Sequence[int]) -> list[Rule] | None:
    """`places` says which of the numbers in the names in memory become gaps."""
    instances: dict[tuple[str, ...], list[Rule]] = defaultdict(list)
    for rule in group:
        instances[tuple(_gapped(name, places) for name in rule.before)].append(rule)
    result = []
    for before, rules in instances.items():
        wanted = [[_NUMBERED_STEP.findall(rule.before[0])[place] for place in places] for rule in rules]
        after = [_template([rule.after[slot] for rule in rules], wanted) for slot in range(len(rules[0].after))]
        if None in after or len({repr(rule.ops) for rule in rules}) > 1:
            return None
        result.append(Rule(before, tuple(map(str, after)), rules[0].ops))
    return result


def _template(names: list[str], wanted: list[list[str]]) -> str | None:
    """The one template that gives each name from its wanted numbers, if there is one."""
    numbers = [_NUMBERED_STEP.findall(name) for name in names]
    if len({len(found) for found in numbers}) > 1:
        return None
    for places in combinations(range(len(numbers[0])), len(wanted[0])):
        templates = {_gapped(name, places) for name in names}
        if len(templates) == 1 and [[found[place] for place in places] for found in numbers] == wanted:
            return templates.pop()
    return None


def _gapped(name: str, places: Sequence[int]) -> str:
    pieces = _NUMBERED_STEP.split(name)
    for gap, place in zip(NUMBERS, places, strict=False):
        if 2 * place + 1 < len(pieces):
            pieces[2 * place + 1] = f"{{{gap}}}"
    return "".join(pieces)
