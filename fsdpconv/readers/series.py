"""Decides which files of a numbered series to read, and reads them as one checkpoint."""

import re
from collections.abc import Callable
from functools import cache

from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Candidate, Checkpoint, dotted
from fsdpconv.readers.file_groups import is_part, names_a_rank, require_promised, resolve_series
from fsdpconv.readers.merging import RankFile, load_each, merge
from fsdpconv.storage.base import Place

_SLICED = re.compile(r"flat_param|_fsdp_shard|shard_metadata|param_metadata|^meta$")


def read_series(format: str, candidate: Candidate, load: Callable[[Place], RankFile], notes: Notes) -> Checkpoint:
    load = cache(load)
    if len(candidate.named) > 1:
        candidate.files = candidate.named
    elif candidate.named and not candidate.index and _stands_alone(load(candidate.named[0])):
        if len(candidate.files) > 1 and names_a_rank(candidate.named[0]):
            notes.warn(
                f"Read {candidate.named[0]} alone, as asked. If it holds one rank's shards or one pipeline stage, "
                "the result is not the whole model."
            )
        candidate.files = candidate.named
    places, promised, problems = resolve_series(candidate)
    files, unopened = load_each(places, load)
    if any(file.sharded for file in files):
        format = "torch-ranks"
    checkpoint = merge(format, files, problems + unopened, notes)
    require_promised(checkpoint, promised, candidate.index)
    return checkpoint


def _stands_alone(file: RankFile) -> bool:
    """Whether nothing in the file or its name says that it needs its neighbours."""
    sliced = any(_SLICED.search(dotted(path)) for path in (*file.tensors, *file.values))
    shared = any(membership.world > 1 for membership in file.memberships())
    return not (is_part(file.place.name) or shared or sliced)
