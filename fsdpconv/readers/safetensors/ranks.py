"""The rank-local safetensors files of torch's HuggingFaceStorageWriter."""

import re
from collections import defaultdict

from fsdpconv import limits
from fsdpconv.codes import Code
from fsdpconv.containers.safetensors_file import open_safetensors
from fsdpconv.errors import DamagedError, parsing
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.format import Candidate, Format
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.tensors.assembled import Piece, assemble
from fsdpconv.tensors.copies import merge_replicas
from fsdpconv.tensors.lazy import LazyTensor, Unreadable
from fsdpconv.text import natural, rank_list, some

_NAME = regex(r"shard-([0-9]+)-model-([0-9]+)-of-([0-9]+)\.safetensors")
_ADVICE = "If each node saved to its own disk, pass every node's folder as SRC; otherwise those shards are lost."


def _claim(folder: Place, names: list[str]) -> list[Candidate]:
    files = [folder / name for name in names if _NAME.fullmatch(name)]
    if not files:
        return []
    # The writer may leave an index for the files that consolidation would make, and has not.
    is_consolidated = any(name.endswith(".safetensors") and not _NAME.fullmatch(name) for name in names)
    indexes = () if is_consolidated else tuple(name for name in names if name.endswith(".safetensors.index.json"))
    return [Candidate(RANK_SAFETENSORS, "shard-*.safetensors", [folder], files, sharded=True, other_files=indexes)]


def _read(candidate: Candidate, notes: Notes) -> Checkpoint:
    checkpoint = Checkpoint("safetensors-ranks", files=len(candidate.files), ordered=False, shapes_inferred=True)
    tensors: dict[str, list[Piece]] = defaultdict(list)
    present, series = set(), set()
    for place in sorted(candidate.files, key=lambda place: natural(place.name)):
        shard, number, count = map(int, re.findall("[0-9]+", place.name))
        limits.enforce(shard * count, limits.RANKS, "files", place)
        present.add((shard, number))
        series.add(count)
        checkpoint.rank_files[shard - 1] = str(place)
        try:
            opened = open_safetensors(place.open())
        except DamagedError as error:
            checkpoint.problems.append(error)
            continue
        with parsing(place):
            for name, tensor in opened.tensors.items():
                corner = opened.shard_offsets[name]
                if len(corner) != len(tensor.shape) and tensor.numel:
                    raise ValueError(f"{name} has offsets of the wrong length")
                tensors[name].append(Piece(corner, tensor, shard - 1))
    if len(series) > 1:
        raise DamagedError(f"{candidate} holds the files of several saves. Keep each in a folder of its own.")
    checkpoint.ranks = max(shard for shard, _ in present)
    distinct = {name: merge_replicas(pieces) for name, pieces in tensors.items()}
    with parsing(candidate):
        checkpoint.tensors = {(name,): _join(name, pieces) for name, pieces in distinct.items()}
    every_rank_shares = any(len(pieces) == checkpoint.ranks > 1 for pieces in distinct.values())
    # A rank whose tensors another has saved writes nothing at all. One that had shards leaves gaps in them.
    silent = set(range(1, checkpoint.ranks + 1)) - {shard for shard, _ in present}
    is_whole = not any(isinstance(tensor, Unreadable) for tensor in checkpoint.tensors.values())
    excused = silent if is_whole else set()
    if absent := _absent(present, checkpoint.ranks, series.pop(), every_rank_shares, excused):
        checkpoint.problems.append(
            DamagedError(f"{candidate} is incomplete; missing: {some(absent)}. {_ADVICE}", Code.INCOMPLETE)
        )
    elif silent:
        ranks = rank_list([shard - 1 for shard in silent])
        checkpoint.doubts.append(f"There is no file of {ranks}: it had nothing to write, or whole tensors are lost.")
    return checkpoint


def _absent(
    present: set[tuple[int, int]], ranks: int, count: int, every_rank_shares: bool, excused: set[int]
) -> list[str]:
    """A rank writes no file of a number for which it holds nothing, so only some absences are losses."""
    writers: dict[int, int] = defaultdict(int)
    for _, number in present:
        writers[number] += 1
    seen = {shard for shard, _ in present}
    return [
        f"shard-{shard:05}-model-{number:05}-of-{count:05}.safetensors"
        for shard in range(1, ranks + 1)
        for number in range(1, count + 1)
        if (shard, number) not in present
        and shard not in excused
        and (shard not in seen or not writers[number] or (every_rank_shares and writers[number] == ranks - 1))
    ]


def _join(name: str, pieces: list[Piece]) -> LazyTensor:
    """No whole shape is stored, so it is taken to end where the furthest shard does."""
    filled = [piece for piece in pieces if piece.tensor.numel] or pieces
    ends = [[at + size for at, size in zip(p.offsets, p.tensor.shape, strict=True)] for p in filled]
    shape = tuple(max(column) for column in zip(*ends, strict=True))
    return assemble(name, filled[0].tensor.dtype, shape, pieces, _ADVICE)


RANK_SAFETENSORS = Format("safetensors-ranks", _claim, _read)
