"""One rank's data file that has been copied over another's. Its CRCs are right, and its length often is."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial

from zlib_ng.zlib_ng import crc32

from fsdpconv.errors import Error
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.storage.base import File
from fsdpconv.tensors.assembled import Assembled
from fsdpconv.tensors.lazy import BLOCK, Deferred, LazyTensor
from fsdpconv.tensors.stored import Leaf

_SAMPLE, _SAMPLES = 2048, 8
_LEAST_VARIETY = 16


def twins(files: Iterable[File], checkpoint: Checkpoint) -> list[File]:
    """Some files that are the same byte for byte, though they should hold different shards of varied values."""
    groups = _split([[file for file in files if not file.remote]], lambda file: file.size)
    for number in range(_SAMPLES):  # The first, the file's end, has the last item's CRC and nearly always decides.
        groups = _split(groups, partial(_sample, number))
    groups = _that_should_differ(groups, checkpoint)  # Asked first too, since it may spare reading them whole.
    return next(iter(_that_should_differ(_split(groups, _crc), checkpoint)), [])


def _split(groups: list[list[File]], key: Callable[[File], Hashable]) -> list[list[File]]:
    alike = defaultdict(list)
    for number, group in enumerate(groups):
        for file in group:
            alike[number, key(file)].append(file)
    return [group for group in alike.values() if len(group) > 1]


def _sample(number: int, file: File) -> bytes:
    return file.read(max(0, file.size - file.size * number // _SAMPLES - _SAMPLE), _SAMPLE)


def _crc(file: File) -> int:
    crc = 0
    for start in range(0, file.size, BLOCK):
        crc = crc32(file.read(start, BLOCK), crc)
    return crc


def _that_should_differ(groups: list[list[File]], checkpoint: Checkpoint) -> list[list[File]]:
    """The groups whose files hold different shards of several tensors with varied values.

    Shards of constants are rightly the same. So are tied weights and cloned experts, where each item has its own file.
    """
    if not groups:
        return []
    group_of = {file: number for number, group in enumerate(groups) for file in group}
    varied: Counter[int] = Counter()
    for tensor in checkpoint.tensors.values():
        with suppress(Error):  # Damage is reported if the tensor is wanted.
            shards = defaultdict(list)
            for file, shard in _shards(tensor).items():
                if file in group_of:
                    shards[group_of[file]].append(shard)
            varied.update(number for number, each in shards.items() if len(each) > 1 and _is_varied(each[0]))
    return [group for number, group in enumerate(groups) if varied[number] > 1]


def _shards(tensor: LazyTensor) -> dict[File, Leaf]:
    whole = tensor.build() if isinstance(tensor, Deferred) else tensor
    pieces = whole.pieces if isinstance(whole, Assembled) and whole.dtype.is_float else ()
    return {shard.extent()[0]: shard for _, shard, _ in pieces if isinstance(shard, Leaf)}


def _is_varied(shard: Leaf) -> bool:
    return len(set(shard.read(0, min(shard.numel, _SAMPLE)))) >= _LEAST_VARIETY
