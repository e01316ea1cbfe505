"""Ordinary safetensors files: a Hugging Face folder, or a single file."""

from fsdpconv.containers.safetensors_file import has_safetensors_magic, open_safetensors
from fsdpconv.errors import DamagedError
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.format import Candidate, Format
from fsdpconv.readers.series.grouping import INDEX_SUFFIX, group_files
from fsdpconv.readers.series.rank_file import RankFile
from fsdpconv.readers.series.reading import read_series
from fsdpconv.storage.base import Place


def _claim(folder: Place, names: list[str]) -> list[Candidate]:
    ours = [name for name in names if name.removesuffix(INDEX_SUFFIX).endswith(".safetensors")]
    return group_files(SAFETENSORS, folder, ours)


def _read(candidate: Candidate, notes: Notes) -> Checkpoint:
    checkpoint = read_series("safetensors", candidate, _load, notes)
    checkpoint.ordered, checkpoint.published = False, True
    return checkpoint


def _load(place: Place) -> RankFile:
    opened = open_safetensors(place.open())
    if any(any(offsets) for offsets in opened.shard_offsets.values()):
        raise DamagedError(
            f"{place} holds one rank's shards. Give it back its name, shard-NNNNN-model-NNNNN-of-NNNNN.safetensors, "
            "and put the other ranks' files beside it."
        )
    return RankFile(place, {(name,): tensor for name, tensor in opened.tensors.items()})


SAFETENSORS = Format("safetensors", _claim, _read, has_safetensors_magic, is_output=True)
