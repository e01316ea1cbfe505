"""fairseq2's pp_NN/tp_NN/sdp_NN.pt: plain tensors, each a rank's rows of one that is cut along its first axis."""

import re
from collections import defaultdict

from fsdpconv.codes import Code
from fsdpconv.containers.unpickler import collector_paused
from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Checkpoint, KeyPath, dotted
from fsdpconv.readers.format import Candidate, Format
from fsdpconv.readers.pickles.format import load_file
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.tensors.assembled import concatenate
from fsdpconv.tensors.copies import CopyKind, one_or_copies
from fsdpconv.tensors.lazy import LazyTensor, Unreadable

_FILE = regex(r"sdp_([0-9]{2,6})\.pt")
_STAGE = regex(r"pp_([0-9]{2,6})")
_SLICE = regex(r"tp_([0-9]{2,6})")


def _claim(folder: Place, names: list[str]) -> list[Candidate]:
    files = [folder / name for name in names if _FILE.fullmatch(name)]
    if not (files and _SLICE.fullmatch(folder.name) and _STAGE.fullmatch(folder.parent.name)):
        return []
    return [Candidate(FAIRSEQ2, f"{folder.parent.parent.name}-sdp_*.pt", [folder], files, sharded=True)]


def _numbered(pattern: re.Pattern[str], folder: Place, names: list[str]) -> dict[int, Place]:
    return {int(match[1]): folder / match[0] for match in map(pattern.fullmatch, names) if match}


def _files(candidate: Candidate) -> list[list[Place]]:
    """By pipeline stage and rank. Whichever folder was pointed at, the others belong to it."""
    found: dict[tuple[int, int], Place] = {}
    for root in {folder.parent.parent.identity(): folder.parent.parent for folder in candidate.folders}.values():
        for stage, stage_folder in _numbered(_STAGE, root, root.listing()[0]).items():
            for number, folder in _numbered(_SLICE, stage_folder, stage_folder.listing()[0]).items():
                if number:
                    raise UnsupportedError(
                        f"{root} was saved by fairseq2 with tensor parallelism, and only the model's code knows the "
                        "axes that its tensors are cut along. Export it with fairseq2."
                    )
                found |= {(stage, rank): file for rank, file in _numbered(_FILE, folder, folder.listing()[1]).items()}
    stages, ranks = (1 + max(numbers) for numbers in zip(*found, strict=True))
    absent = next(((s, r) for s in range(stages) for r in range(ranks) if (s, r) not in found), None)
    if absent:
        raise DamagedError(
            f"{candidate} is incomplete: pp_{absent[0]:02}/tp_00/sdp_{absent[1]:02}.pt is missing. If each node saved "
            "to its own disk, pass every node's folder as SRC. Otherwise those shards are lost.",
            Code.INCOMPLETE,
        )
    return [[found[stage, rank] for rank in range(ranks)] for stage in range(stages)]


def _read(candidate: Candidate, notes: Notes) -> Checkpoint:
    stages = _files(candidate)
    ranks = len(stages[0])
    checkpoint = Checkpoint("fairseq2", files=len(stages) * ranks, ranks=ranks, shapes_inferred=True)
    checkpoint.rank_files = {rank: str(place) for rank, place in enumerate(stages[0])}
    for places in stages:
        shards: dict[KeyPath, list[tuple[int, LazyTensor]]] = defaultdict(list)
        with collector_paused():
            for rank, file in enumerate(map(load_file, places)):
                checkpoint.values = file.values | checkpoint.values
                for path, tensor in file.tensors.items():
                    if not isinstance(tensor, LazyTensor):
                        raise UnsupportedError(f"{file.place} holds DTensors, which fairseq2's files do not.")
                    shards[path].append((rank, tensor))
        checkpoint.tensors = {path: _joined(dotted(path), each) for path, each in shards.items()} | checkpoint.tensors
    return checkpoint


def _joined(name: str, shards: list[tuple[int, LazyTensor]]) -> LazyTensor:
    if unreadable := next((tensor for _, tensor in shards if isinstance(tensor, Unreadable)), None):
        return unreadable
    if len(shards) == 1 or not all(tensor.shape for _, tensor in shards):
        return one_or_copies(shards, CopyKind.BESIDE_SHARDS)
    return concatenate(name, shards)


FAIRSEQ2 = Format("fairseq2", _claim, _read)
