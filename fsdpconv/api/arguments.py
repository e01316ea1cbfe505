"""The arguments that only some jobs take."""

import os
from pathlib import Path

from fsdpconv.errors import UsageError
from fsdpconv.storage.open_files import PathLike, is_url
from fsdpconv.text import parse_size


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= 1024:
        raise UsageError("--threads must be between 1 and 1024.")


def local_output(out: PathLike) -> Path:
    path = os.fspath(out).removeprefix("file://")
    if is_url(path) or not path:
        raise UsageError(f"A local path is needed to write to, and not {path!r}.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def shard_size(given: int | str) -> int:
    size = parse_size(given) if isinstance(given, str) else given
    if not size or size < 0:
        raise UsageError(f"--max-shard-size must be a size such as 5GB or 500MiB, not {given!r}.")
    return size
