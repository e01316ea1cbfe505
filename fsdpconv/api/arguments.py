"""The arguments that only some jobs take."""

import os
from pathlib import Path

from fsdpconv.errors import UsageError
from fsdpconv.locations import Location, PathLike, local_path
from fsdpconv.text import parse_size


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= 1024:
        raise UsageError("--threads must be between 1 and 1024.")


def local_output(out: PathLike) -> Path:
    path = local_path(out)
    if not path:
        raise UsageError(f"A local path is needed to write to, and not {str(Location(out))!r}.")
    return Path(os.path.realpath(path))


def shard_size(given: int | str) -> int:
    size = parse_size(given) if isinstance(given, str) else given
    if not size or size < 0:
        raise UsageError(f"--max-shard-size must be a size such as 5GB or 500MiB, not {given!r}.")
    return size
