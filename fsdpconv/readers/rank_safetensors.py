"""The rank-local safetensors files of torch's HuggingFaceStorageWriter."""

import re
from collections import defaultdict

from fsdpconv import limits
from fsdpconv.containers.safetensors_file import open_safetensors
from fsdpconv.errors import DamagedError, parsing
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Candidate, Checkpoint
from fsdpconv.storage.base import Place
from fsdpconv.tensors.assembled import Piece, assemble
from fsdpconv.tensors.copies import Copies, CopyKind
from fsdpconv.tensors.lazy import LazyTensor, Shape
from fsdpconv.text import natural, some

NAME = re.compile(r"shard-([0-9]+)-model-([0-9]+)-of-([0-9]+)\.safetensors")
_ADVICE = "If each node saved to its own disk, pass every node's folder as SRC; otherwise those shards are lost."

_Boxes = dict[tuple[Shape, Shape], list[tuple[int, LazyTensor]]]


def find(folder: Place, names: list[str]) -> list[Candidate]:
    files = [folder / name for name in names if NAME.fullmatch(name)]
    return [Candidate(read, "shard-*.safetensors", [folder], files, True)] if files else []


def read(candidate: Candidate, notes: Notes) -> Checkpoint:
    checkpoint = Checkpoint("safetensors-ranks", files=len(candidate.files), ordered=False, shapes_inferred=True)
    tensors: dict[str, _Boxes] = defaultdict(lambda: defaultdict(list))
    present, series = set(), set()
    for place in sorted(candidate.files, key=lambda place: natural(place.name)):
        shard, part, parts = map(int, re.findall("[0-9]+", place.name))
        limits.enforce(shard * parts, limits.RANKS, "files", place)
        present.add((shard, part))
        series.add(parts)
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
                tensors[name][corner, tensor.shape].append((shard - 1, tensor))
    if len(series) > 1:
        raise DamagedError(f"{candidate} holds the files of several saves. Keep each in a folder of its own.")
    checkpoint.ranks = max(shard for shard, _ in present)
    with parsing(candidate):
        checkpoint.tensors = {(name,): _join(name, boxes) for name, boxes in tensors.items()}
    every_rank_shares = any(len(boxes) == checkpoint.ranks > 1 for boxes in tensors.values())
    if absent := _absent(present, checkpoint.ranks, series.pop(), every_rank_shares):
        checkpoint.problems.append(DamagedError(f"{candidate} is incomplete; missing: {some(absent)}. {_ADVICE}"))
    return checkpoint


def _absent(present: set[tuple[int, int]], ranks: int, parts: int, every_rank_shares: bool) -> list[str]:
    """A rank writes no file for a part of which it holds nothing, so only some absences are losses."""
    writers: dict[int, int] = defaultdict(int)
    for _, part in present:
        writers[part] += 1
    seen = {shard for shard, _ in present}
    return [
        f"shard-{shard:05}-model-{part:05}-of-{parts:05}.safetensors"
        for shard in range(1, ranks + 1)
        for part in range(1, parts + 1)
        if (shard, part) not in present
        and (shard not in seen or not writers[part] or (every_rank_shares and writers[part] == ranks - 1))
    ]


def _join(name: str, boxes: _Boxes) -> LazyTensor:
    pieces = [
        Piece(corner, copies[0][1] if len(copies) == 1 else Copies(copies, CopyKind.REPLICAS), copies[0][0])
        for (corner, _), copies in boxes.items()
    ]
    filled = [piece for piece in pieces if piece.tensor.numel] or pieces
    ends = [[at + size for at, size in zip(p.offsets, p.tensor.shape, strict=True)] for p in filled]
    shape = tuple(max(column) for column in zip(*ends, strict=True))
    return assemble(name, filled[0].tensor.dtype, shape, pieces, _ADVICE)
