"""JSON files as users save them, and as transformers writes them."""

import json
from typing import Any

from fsdpconv.errors import DamagedError


def parse(data: bytes, where: object) -> Any:
    """JSON in UTF-8 or UTF-16, with or without a byte order mark."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result and result[key] != value:
                raise ValueError(f"{key!r} is given twice, with different values")
            result[key] = value
        return result

    try:
        return json.loads(data, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{where} is not valid JSON: {error}. Correct it, or copy it again.") from error


def parse_object(data: bytes, where: object) -> dict[str, Any]:
    parsed = parse(data, where)
    if not isinstance(parsed, dict):
        raise DamagedError(f"{where} should hold a JSON object, but holds a {type(parsed).__name__}.")
    return parsed


def render(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def inline(value: object) -> str:
    return json.dumps(value)
