"""--set-config. A setting that has several names or forms changes in all that the config has."""

import json
import re
from functools import reduce
from typing import Any

from fsdpconv import jsonfile
from fsdpconv.errors import UsageError
from fsdpconv.model import families, rope
from fsdpconv.model.config import DTYPE_FIELDS, Config, FieldPath

_OF_THE_WHOLE = ("model_type", "architectures")
_SYNONYMS = (DTYPE_FIELDS, ("num_nextn_predict_layers", "num_mtp_layers"))
# transformers 5 saves the `layer_types` that it has made of these, and that would then overrule them.
_DECIDING_LAYER_TYPES = (
    "use_sliding_window",
    "max_window_layers",
    "sliding_window_pattern",
    "global_attn_every_n_layers",
)
_KINDS_OF_SCALING = ("rope_type", "type")
_ROPE = {rope.PARAMETERS, *rope.FIELDS_OF_4}


def parse_setting(setting: str) -> tuple[FieldPath, Any]:
    """A word that is no JSON is taken as text, since shells eat quotes."""
    key, separator, text = setting.partition("=")
    path = tuple(key.strip().split("."))
    if not separator or not all(path):
        raise UsageError(f"--set-config takes KEY=JSON, such as text_config.vocab_size=32000, not {setting!r}.")
    try:
        return path, json.loads(text)
    except (ValueError, RecursionError) as error:
        if re.fullmatch(r"[A-Za-z_][\w./-]*", text) and text not in ("True", "False", "None"):
            return path, text
        raise UsageError(
            f"--set-config {key}: {text!r} is not JSON ({error}). Write true, false and null so, and put the whole "
            "argument in single quotes if it has double ones."
        ) from error


def with_setting(config: Config, setting: str) -> Config:
    path, value = parse_setting(setting)
    old: Any = config.fields
    for key in path:
        old = old.get(key) if isinstance(old, dict) else None
    if type(old) in (int, float, bool) and isinstance(value, str):
        raise UsageError(f"--set-config {setting} gives text, where config.json has {jsonfile.inline(old)}.")

    for place in _places(config, path, value):
        depth = next((depth for depth, key in enumerate(place) if key in _ROPE), None)
        if depth is not None and place[:depth] in dict(config.sections()):
            config = _with_rope(config, place[:depth], place[depth:], value)
            continue
        config = config.with_field(place, value)
        section = config.section(place[:-1])
        for name in _names_of(place[-1], section):
            config = config.with_field((*place[:-1], name), value) if name in section else config
        if place[-1] in _DECIDING_LAYER_TYPES and not config.has_changed("layer_types"):
            config = config.with_field((*place[:-1], "layer_types"), None)
    return config


def _places(config: Config, path: FieldPath, value: Any) -> list[FieldPath]:
    """A multimodal model takes its language model's fields from that one's section, which may leave out defaults."""
    name, inner = path[0], (*config.text_path, *path)
    if not config.text_path:  # Some have them at the top, where transformers 5 would save a section.
        return [path[1:] if name == "text_config" and path[1:] and "vision_config" in config.fields else path]
    if name in _ROPE:
        return [path, inner] if _ROPE & config.fields.keys() else [inner]
    is_stated = any(each in config.text for each in _names_of(name, config.text))
    is_of_the_top = name in _OF_THE_WHOLE or isinstance(value, dict) or (name in config.fields and not is_stated)
    return [path] if len(path) > 1 or is_of_the_top else [path, inner]


def _names_of(name: str, section: dict[str, Any]) -> tuple[str, ...]:
    renamed = families.names_in_4(str(section.get("model_type"))).items()
    return next((names for names in (*_SYNONYMS, *renamed) if name in names), (name,))


def _with_rope(config: Config, section: FieldPath, path: FieldPath, value: Any) -> Config:
    """The form that the setting is in first says all that the config does. Then both are made from that."""
    fields, before, is_of_5 = config.section(section), config.rope(section), path[0] == rope.PARAMETERS
    path = (rope.name_in_4(fields, path[0]), *path[1:])
    is_for_some_layers = rope.EVERY_LAYER not in before and is_of_5 and path[1:2] != () and path[1] not in before
    if is_for_some_layers or not (is_of_5 or rope.has_form_of_4(fields, before) or not fields.get(rope.PARAMETERS)):
        example = ".".join((*section, rope.PARAMETERS, next(iter(before)), rope.THETA))
        raise UsageError(
            f"--set-config {'.'.join(path)} does not say which layers it is for, and config.json has other settings "
            f"for each kind. Name one, as in {example}."
        )

    def with_fields(fields: rope.Fields) -> Config:
        return reduce(lambda each, name: each.with_field((*section, name), fields[name]), fields, config)

    if path == (rope.PARAMETERS,) and value is None:  # The older form takes over.
        return with_fields(rope.in_form_of_4(fields, before) | {rope.PARAMETERS: None})
    complete = with_fields(rope.in_form_of_5(fields, before) if is_of_5 else rope.in_form_of_4(fields, before))
    if path[-1] in (rope.PARAMETERS, rope.SCALING) and not isinstance(value, dict | None):
        raise UsageError(f"--set-config {path[-1]} takes a JSON object, or null.")
    for leaf in _KINDS_OF_SCALING if path[-1] in _KINDS_OF_SCALING else path[-1:]:
        complete = complete.with_field((*section, *path[:-1], leaf), value)
    edited = complete.section(section)
    other_form = rope.FIELDS_OF_4 if is_of_5 else {rope.PARAMETERS}
    after = rope.settings({name: edited[name] for name in edited.keys() - other_form}, by_4=False)
    if value is not None:  # To give a scaling alone keeps the base.
        after = {kind: each | rope.unscaled(before.get(kind, {})) | rope.unscaled(each) for kind, each in after.items()}

    # Phi-3 states this length beside the others, and both releases prefer that.
    length = value if path[-1] == rope.ORIGINAL_LENGTH else isinstance(value, dict) and value.get(rope.ORIGINAL_LENGTH)
    beside = {rope.ORIGINAL_LENGTH: length} if length and rope.ORIGINAL_LENGTH in fields else {}
    # An older field that the new settings have no value for would bring the old value back.
    stale = dict.fromkeys(rope.FIELDS_OF_4 & fields.keys() - {rope.SCALING})
    older = stale | rope.in_form_of_4(fields | beside, after) if rope.FIELDS_OF_4 & (fields | edited).keys() else stale
    newer = rope.in_form_of_5(fields, after) if is_of_5 or fields.get(rope.PARAMETERS) else {}
    return with_fields(newer | older | beside)
