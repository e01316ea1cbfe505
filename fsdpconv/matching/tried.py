"""Whether the table may speak for a config: only if every field has a kind of value that the generator has tried.

The generator gives each kind of value to transformers, alone and in random combinations, and records those for which
transformers builds just what the table says. `"hidden_size": ["count", "absent"]` thus admits any whole number from 2
up, or no such field. It does not admit `"4096"`, which transformers rejects.
"""

import json
import math
from collections.abc import Collection
from typing import Any

from fsdpconv.matching import table
from fsdpconv.matching.fields import Fields
from fsdpconv.matching.formulas import Unknown
from fsdpconv.model.meta import inert

ABSENT, TEXT, ANYTHING = "absent", "text", "anything"
_LARGEST_COUNT = 1 << 24

# How published configs relate their sizes. Models reject some other combinations, so the generator tries none.
_MULTIPLES = (
    ("hidden_size", "num_attention_heads"),
    ("hidden_size", "decoder_attention_heads"),
    ("num_attention_heads", "num_key_value_heads"),
)


def kind_of(value: Any) -> str:
    """What values have in common that transformers should treat alike. Text, flags, 0 and 1 stand for themselves."""
    if type(value) is int and 1 < value <= _LARGEST_COUNT:
        return "count"
    if type(value) is float and 0 < value < math.inf and value != 1:
        return "fraction" if value < 1 else "factor"
    if isinstance(value, list):
        return f"[{'|'.join(sorted(set(map(kind_of, value))))}]"
    if not isinstance(value, dict):
        return json.dumps(value)
    if value and value.keys() == set(map(str, range(len(value)))) and set(map(type, value.values())) == {str}:
        return "labels" if len(value) > 1 else "label"
    if set(map(type, value.values())) == {int} and set(value.values()) <= set(range(len(value) + 1)):
        return "label numbers"
    return f"{{{','.join(f'{key}:{kind_of(value[key])}' for key in sorted(value))}}}"


def exactly(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def was_tried(entry: table.Entry, stated: dict[str, Any]) -> bool:
    """`stated` is the contents of config.json."""
    fields = Fields(inert(stated), entry["sections"])
    for dotted, tried in entry["tried"].items():
        path = tuple(filter(None, dotted.split(".")))
        section = fields.section(path)
        subsections = {key for key in section if ".".join((*path, key)) in entry["tried"]}
        for name in (section.keys() | tried.keys()) - subsections:
            if not _is_among(section, name, tried.get(name, ())):
                return False
        if not section or not _has_usual_proportions(fields, path):
            return False
    return True


def _is_among(section: dict[str, Any], name: str, kinds: Collection[str]) -> bool:
    if name not in section:
        return ABSENT in kinds
    value = section[name]
    if ANYTHING in kinds or (TEXT in kinds and isinstance(value, str)):
        return True
    if name == "architectures":  # Any class may be named: the caller looks it up.
        return value is None or (isinstance(value, list) and all(isinstance(each, str) for each in value))
    return kind_of(value) in kinds or exactly(value) in kinds


def _has_usual_proportions(fields: Fields, path: tuple[str, ...]) -> bool:
    def number(name: str) -> int | None:
        try:
            value = fields.value((*path, name))
        except Unknown:
            return None
        return value if type(value) is int else None

    for whole, part in ((number(first), number(second)) for first, second in _MULTIPLES):
        if whole and part and whole % part:
            return False
    width, heads = number("hidden_size"), number("num_attention_heads")
    if (number("head_dim") or (width // heads if width and heads else 0)) % 2:  # RoPE rotates pairs.
        return False
    padding, vocabulary = number("pad_token_id"), number("vocab_size")
    if padding and vocabulary and padding >= vocabulary:
        return False
    by_layer = [value for name, value in fields.section(path).items() if name.endswith("layer_types") and value]
    return all(isinstance(value, list) and len(value) == number("num_hidden_layers") for value in by_layer)
