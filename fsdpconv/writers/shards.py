"""Streams a shard's tensors to its file, or compares them with it."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from pathlib import Path

from fsdpconv.errors import OutputError
from fsdpconv.parallel import ThreadPool
from fsdpconv.tensors.lazy import BLOCK, LARGE_BLOCK, WHOLE
from fsdpconv.writers.disk import OutputFile
from fsdpconv.writers.plan import Shard

_SPAN = 32 << 20
_CRUMB = 16 << 10
_threads = threading.local()


class _Differs(Exception):
    pass


def _stream(shard: Shard, consume: Callable[[int, memoryview], None], pool: ThreadPool) -> None:
    """Hand `consume` every block of the file, with its offset. A block may hold many small tensors."""
    tensors = [tensor for tensor in shard.tensors.values() if tensor.numel]
    starts = list(accumulate((tensor.nbytes for tensor in tensors), initial=len(shard.header)))

    def spans() -> Iterator[tuple[int, int, int]]:
        """(start, stop, block size) of each task. Blocks are aligned in the file, so that no page is written twice."""
        start, block = starts[0], BLOCK
        for tensor, stop in zip(tensors, starts[1:], strict=True):
            hint = tensor.block_hint()
            block = max(block, min(hint, LARGE_BLOCK))
            while (cut := start - start % _SPAN + _SPAN) <= stop:
                cut = stop if hint == WHOLE else cut
                yield start, cut, block
                start, block = cut, min(hint, LARGE_BLOCK)
        yield start, starts[-1], block

    def run(span: tuple[int, int, int]) -> None:
        position, stop, block = span
        if len(getattr(_threads, "buffer", b"")) < min(block, stop - position):
            _threads.buffer = memoryview(bytearray(min(block, starts[-1])))
        index = bisect_right(starts, position) - 1
        while position < stop:
            first, end = position, min(stop, position - position % block + block)
            while position < end:
                tensor, reach = tensors[index], min(end, starts[index + 1])
                tensor.fill(
                    (position - starts[index]) // tensor.dtype.size, _threads.buffer[position - first : reach - first]
                )
                position = reach
                index += position == starts[index + 1]
            consume(first, _threads.buffer[: end - first])
            pool.advance(end - first)

    consume(0, memoryview(shard.header))
    pool.advance(len(shard.header))
    # Threads that make only tiny reads spend their time handing the interpreter's lock to each other.
    pieces = sum(len(tensor.inputs()) or 1 for tensor in tensors)
    is_crumbs = starts[-1] < pieces * _CRUMB and not any(tensor.block_hint() > BLOCK for tensor in tensors[:1])
    pool.map(run, spans(), most=1 if is_crumbs and pool.chosen_by_default else None)


def write_shard(shard: Shard, path: Path, pool: ThreadPool) -> None:
    with OutputFile(path, shard.size) as file:
        _stream(shard, file.write, pool)
    _open_with_library(shard, path)


def _open_with_library(shard: Shard, path: Path) -> None:
    """The reader that users will use has the last word on the header."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as opened:
            sound = len(opened.keys()) == len(shard.tensors)
    except SafetensorError as error:
        raise OutputError(
            f"safetensors cannot open the {shard.name} just written ({error}). Is it up to date?"
        ) from error
    except (MemoryError, OSError):  # It maps the file, which a FUSE mount or an address-space limit may forbid.
        return
    if not sound:
        raise OutputError(f"safetensors finds other tensors in {shard.name} than were written.")


def holds_shard(shard: Shard, path: Path, pool: ThreadPool) -> bool:
    """Whether the file has exactly the bytes that writing would give it."""

    def compare(offset: int, block: memoryview) -> None:
        with open(path, "rb") as file:
            file.seek(offset)
            if file.read(len(block)) != block.tobytes():
                raise _Differs

    try:
        if path.stat().st_size != shard.size:
            return False
        _stream(shard, compare, pool)
    except (_Differs, FileNotFoundError):
        return False
    return True
