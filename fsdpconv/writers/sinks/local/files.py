"""A planned file on disk: writing it, and comparing it with what is there."""

from pathlib import Path

from fsdpconv.parallel import ThreadPool
from fsdpconv.writers.plan import PlannedFile
from fsdpconv.writers.sinks.local.disk import OutputFile
from fsdpconv.writers.streaming import stream


class _Differs(Exception):
    pass


def write_file(file: PlannedFile, path: Path, pool: ThreadPool) -> None:
    if file.data is None:
        with OutputFile(path, file.size) as output:
            stream(file, output.write, pool)
    else:
        path.write_bytes(file.data)
    if file.validate:
        file.validate(path)


def is_copy_of(file: PlannedFile, path: Path, pool: ThreadPool | None = None) -> bool:
    """Whether `path` has exactly the bytes that writing would give it."""

    def compare(offset: int, block: memoryview) -> None:
        with open(path, "rb") as opened:
            opened.seek(offset)
            if opened.read(len(block)) != block.tobytes():
                raise _Differs

    try:
        if not path.is_file() or path.stat().st_size != file.size:
            return False
        if file.data is not None:
            return path.read_bytes() == file.data
        stream(file, compare, pool or ThreadPool(None))
    except (_Differs, FileNotFoundError):
        return False
    return True
