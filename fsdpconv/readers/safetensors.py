"""Ordinary safetensors files: a Hugging Face folder, or a single file."""

from fsdpconv.containers.safetensors_file import open_safetensors
from fsdpconv.errors import DamagedError
from fsdpconv.notes import Notes
from fsdpconv.readers import rank_safetensors
from fsdpconv.readers.checkpoint import Candidate, Checkpoint
from fsdpconv.readers.file_groups import INDEX_SUFFIX, group_files
from fsdpconv.readers.merging import RankFile
from fsdpconv.readers.series import read_series
from fsdpconv.storage.base import Place


def find(folder: Place, names: list[str]) -> list[Candidate]:
    ours = [name for name in names if name.removesuffix(INDEX_SUFFIX).endswith(".safetensors")]
    plain = [name for name in ours if not rank_safetensors.NAME.fullmatch(name)]
    if len(plain) < len(ours):  # The writer may leave an index for the files that consolidation would make.
        plain = plain if any(name.endswith(".safetensors") for name in plain) else []
    return group_files(folder, plain, read)


def read(candidate: Candidate, notes: Notes) -> Checkpoint:
    checkpoint = read_series("safetensors", candidate, _load, notes)
    checkpoint.ordered = False
    return checkpoint


def _load(place: Place) -> RankFile:
    opened = open_safetensors(place.open())
    if any(any(offsets) for offsets in opened.shard_offsets.values()):
        raise DamagedError(
            f"{place} holds one rank's shards. Give it back its name, shard-NNNNN-model-NNNNN-of-NNNNN.safetensors, "
            "and put the other ranks' files beside it."
        )
    return RankFile(place, {(name,): tensor for name, tensor in opened.tensors.items()})
