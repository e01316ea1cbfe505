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
_END = "eos_token_id"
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

    for place in _places(config, path):
        depth = next((depth for depth, key in enumerate(place) if key in _ROPE), None)
        if depth is not None and place[:depth] in dict(config.sections()):
            config = _with_rope(config, place[:depth], place[depth:], value)
            continue
        config = config.with_field(place, value)
        section = config.section(place[:-1])
        for name in _names_of(place[-1], section):
            config = config.with_field((*place[:-1], name), value) if name in section else config
    return config


def _places(config: Config, path: FieldPath) -> list[FieldPath]:
    """A multimodal model takes its language model's fields from that one's section."""
    name, inner = path[0], (*config.text_path, *path)
    if not config.text_path or name in _OF_THE_WHOLE:
        return [path]
    if name in _ROPE and _ROPE & config.text.keys():
        return [path, inner] if _ROPE & config.fields.keys() else [inner]
    is_the_texts = name not in config.fields and any(each in config.text for each in _names_of(name, config.text))
    return [path, inner] if len(path) == 1 and (is_the_texts or (name == _END and name in config.text)) else [path]


def _names_of(name: str, section: dict[str, Any]) -> tuple[str, ...]:
    renamed = families.names_in_4(str(section.get("model_type"))).items()
    return next((names for names in (*_SYNONYMS, *renamed) if name in names), (name,))


def _with_rope(config: Config, section: FieldPath, path: FieldPath, value: Any) -> Config:
    """The form that the setting is in first says all that the config does. Then both are made from that."""
    fields, before, is_of_5 = config.section(section), config.rope(section), path[0] == rope.PARAMETERS
    if not is_of_5 and not fields.get(rope.PARAMETERS):
        return config.with_field((*section, *path), value)
    if not is_of_5 and not rope.has_form_of_4(fields, before):
        example = ".".join((*section, rope.PARAMETERS, next(iter(before)), rope.THETA))
        raise UsageError(
            f"--set-config {path[0]} does not say which layers it is for, and config.json has other settings for each "
            f"kind. Name one, as in {example}."
        )

    def with_fields(fields: rope.Fields) -> Config:
        return reduce(lambda each, name: each.with_field((*section, name), fields[name]), fields, config)

    if path == (rope.PARAMETERS,) and value is None:  # The older form takes over.
        return with_fields(rope.in_form_of_4(fields, before) | {rope.PARAMETERS: None})
    complete = with_fields(rope.in_form_of_5(fields, before) if is_of_5 else rope.in_form_of_4(fields, before))
    edited = complete.with_field((*section, *path), value).section(section)
    other_form = rope.FIELDS_OF_4 if is_of_5 else {rope.PARAMETERS}
    after = rope.settings({name: edited[name] for name in edited.keys() - other_form}, by_4=False)
    if value is not None:  # To give a scaling alone keeps the base.
        after = {kind: each | rope.unscaled(before.get(kind, {})) | rope.unscaled(each) for kind, each in after.items()}

    # An older field that the new settings have no value for would bring the old value back.
    stale = dict.fromkeys(rope.FIELDS_OF_4 & fields.keys() - {rope.SCALING})
    older = stale | rope.in_form_of_4(fields, after) if rope.FIELDS_OF_4 & edited.keys() else stale
    return with_fields(rope.in_form_of_5(fields, after) | older)
