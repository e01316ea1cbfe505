"""A planned file on disk: writing it, and comparing it with what is there."""

from pathlib import Path

from zlib_ng.zlib_ng import crc32

from fsdpconv.parallel import ThreadPool
from fsdpconv.writers.plan import PlannedFile
from fsdpconv.writers.sinks.local.disk import OutputFile
from fsdpconv.writers.streaming import has_contents, stream

Digest = list[tuple[int, int, int]]
"""The offset, length and CRC of each block that was written."""


def write_file(
    file: PlannedFile, path: Path, pool: ThreadPool, digest: Digest | None = None, *, will_flush: bool = False
) -> None:
    def write(offset: int, block: memoryview) -> None:
        if digest is not None:
            digest.append((offset, len(block), crc32(block)))
        output.write(offset, block)

    with OutputFile(path, file.size, will_flush=will_flush) as output:
        if file.data is None:
            stream(file, write, pool)
        else:
            write(0, memoryview(file.data))
    if file.validate:
        file.validate(path)


def reads_back(path: Path, digest: Digest, pool: ThreadPool) -> bool:
    """Whether the file has what was written to it. The source is not read again."""

    def matches(blocks: Digest) -> bool:
        with open(path, "rb") as opened:
            for offset, length, crc in blocks:
                opened.seek(offset)
                if crc32(opened.read(length)) != crc:
                    return False
                pool.advance(length)
        return True

    digest = sorted(digest)
    return all(pool.map(matches, (digest[first : first + 32] for first in range(0, len(digest), 32)), most=2))


def is_copy_of(file: PlannedFile, path: Path, pool: ThreadPool | None = None) -> bool:
    """Whether `path` has exactly the bytes that writing would give it."""

    def read(offset: int, length: int) -> bytes:
        with open(path, "rb") as opened:
            opened.seek(offset)
            return opened.read(length)

    try:
        if not path.is_file() or path.stat().st_size != file.size:
            return False
        if file.data is not None:
            return path.read_bytes() == file.data
        return has_contents(file, read, pool or ThreadPool(None))
    except FileNotFoundError:
        return False
