"""Facts about model types, as tables. scripts/survey_transformers.py writes transformers5.json."""

import json
from functools import cache
from pathlib import Path
from typing import Any


@cache
def _survey() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(Path(__file__).with_name("transformers5.json").read_bytes())
    return table


def is_renamed(model_type: str) -> bool:
    """Whether transformers 5 holds the weights under other names than it publishes them."""
    return model_type in _survey()["renamed"]


def is_reordered(model_type: str) -> bool:
    """Whether transformers 4 and 5 list other parameters, or the same in another order."""
    return model_type in _survey()["reordered"] or is_renamed(model_type)


def is_tied_by_default(model_type: str) -> bool:
    return model_type in _survey()["tied_by_default"]


def is_known_to_4(model_type: str) -> bool:
    return model_type in _survey()["defaults_in_4"]


def defaults_in_4(model_type: str) -> dict[str, Any]:
    """Of the fields that transformers 5 saves in another form."""
    return dict(_survey()["defaults_in_4"].get(model_type, {}))


def names_in_4(model_type: str) -> dict[str, str]:
    """Of the fields that transformers 5 saves under another name."""
    return dict(_survey()["names_in_4"].get(model_type, {}))


def defaults_only_in_5(model_type: str) -> dict[str, Any]:
    """Of the fields that only transformers 5 has. At its default, each gives what 4 computes."""
    return dict(_survey()["defaults_only_in_5"].get(model_type, {}))
