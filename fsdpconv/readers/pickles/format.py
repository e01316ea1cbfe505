"""Files that torch.save wrote: one, a series of .bin shards, or one for each rank."""

import re
from functools import partial

from fsdpconv.containers.torch_file import has_torch_magic, open_torch_file
from fsdpconv.containers.unpickler import collector_paused
from fsdpconv.errors import parsing
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Checkpoint, Value, dotted
from fsdpconv.readers.format import Candidate, Format
from fsdpconv.readers.pickles import meta, olmo
from fsdpconv.readers.pickles.local_shards import ShardReader
from fsdpconv.readers.pickles.self_described import restore_parameters
from fsdpconv.readers.pickles.tree import Tree, plain_value
from fsdpconv.readers.series.grouping import INDEX_SUFFIX, group_files
from fsdpconv.readers.series.rank_file import RankFile
from fsdpconv.readers.series.reading import read_series
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place

_EXTENSION = regex(r"\.(pt|pth|bin|ckpt|pkl|pth\.tar|pt\.tar)$", re.IGNORECASE)


def _claim(folder: Place, names: list[str]) -> list[Candidate]:
    return group_files(PICKLES, folder, [name for name in names if _EXTENSION.search(name.removesuffix(INDEX_SUFFIX))])


def _read(candidate: Candidate, notes: Notes) -> Checkpoint:
    with collector_paused():
        checkpoint = read_series("torch", candidate, load_file, notes)
    with parsing(candidate):
        olmo.restore(checkpoint)
    meta.join_slices(checkpoint)
    restore_parameters(checkpoint)
    return checkpoint


def load_file(place: Place) -> RankFile:
    with place.open().browsing(), parsing(place):
        source = open_torch_file(place.open())
        tree, reader = Tree(source), ShardReader(source)
        tensors = {path: reader.read(record, dotted(path)) for path, record in tree.tensors.items()}
        values = {
            path: Value([partial(plain_value, value, source, dotted(path))], tree.holds_tensor(value))
            for path, value in tree.values.items()
        }
    source.root = None  # Each rank's records describe all ranks, which adds up on a large job.
    return RankFile(place, tensors, values, tree.module_order)


PICKLES = Format("torch", _claim, _read, has_torch_magic, shares_extensions=True)
