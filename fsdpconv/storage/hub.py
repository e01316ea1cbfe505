"""Ranges of files on the Hub, whose own file system reads megabytes past every range that it is asked for."""

import re
from typing import Any

_SECONDS_OF_SILENCE = 60
_AT_COMMIT = re.compile(r"@[0-9a-f]{40}/")


def serves(system: Any) -> bool:
    return type(system).__name__ == "HfFileSystem"


def is_pinned(system: Any, path: str) -> bool:
    """Whether the path names a commit, whose files cannot change."""
    return serves(system) and _AT_COMMIT.search(path) is not None


def fetch(system: Any, path: str, start: int, stop: int) -> bytes:
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    response = get_session().get(system.url(path), headers=headers, timeout=_SECONDS_OF_SILENCE)
    if response.status_code == 404:
        raise FileNotFoundError(path)
    hf_raise_for_status(response)
    return bytes(response.content)
