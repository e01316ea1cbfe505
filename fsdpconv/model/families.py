"""Facts about model types, as tables. scripts/survey_transformers.py writes transformers5.json."""

import json
from functools import cache
from pathlib import Path


@cache
def _survey() -> dict[str, list[str]]:
    table: dict[str, list[str]] = json.loads(Path(__file__).with_name("transformers5.json").read_bytes())
    return table


def is_renamed(model_type: str) -> bool:
    """Whether transformers 5 holds the weights under other names than it publishes them."""
    return model_type in _survey()["renamed"]


def is_reordered(model_type: str) -> bool:
    """Whether transformers 4 and 5 list other parameters, or the same in another order."""
    return model_type in _survey()["reordered"] or is_renamed(model_type)


def is_tied_by_default(model_type: str) -> bool:
    return model_type in _survey()["tied_by_default"]
