"""Decides which files of a numbered series to read, and reads them as one checkpoint."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache

from fsdpconv.errors import Error
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Checkpoint, dotted
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.series.file_names import is_i_of_n, names_a_rank
from fsdpconv.readers.series.grouping import require_promised, resolve_series
from fsdpconv.readers.series.merging import load_each, merge
from fsdpconv.readers.series.rank_file import RankFile
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.tensors.lazy import LazyTensor, same_bytes

_SLICED = regex(r"flat_param|_fsdp_shard|shard_metadata")


def read_series(format: str, candidate: Candidate, load: Callable[[Place], RankFile], notes: Notes) -> Checkpoint:
    load = cache(load)
    named, siblings = candidate.named, [file for file in candidate.files if file not in candidate.named]
    if len(named) > 1 or (named and not candidate.index and _stands_alone(load(named[0]))):
        candidate = replace(candidate, files=list(named))
    places, promised, problems = resolve_series(candidate)
    files, unopened = load_each(places, load)
    if any(file.sharded for file in files):
        format += "-ranks"
    checkpoint = merge(format, files, problems + unopened, notes)
    require_promised(checkpoint, promised, candidate.index)
    # DeepSpeed numbers its model file even where there is only one, and then says so in it.
    is_only_slice = ("mp_world_size",) in checkpoint.values and checkpoint.values["mp_world_size",].load() == 1
    if len(places) == 1 and names_a_rank(places[0]) and _stands_alone(files[0]) and not is_only_slice:
        checkpoint.doubts.append(
            f"{places[0]} is one rank's file. If it holds only shards or a pipeline stage, so does the result."
        )
    elif len(places) == 1 and siblings and _has_other_values(siblings[0], files[0], load):
        checkpoint.doubts.append(
            f"{siblings[0]} holds other values under the same names as {places[0]}. If they are the shards of one "
            "model, and no steps or epochs, the result is only a part of it."
        )
    return checkpoint


def _has_other_values(sibling: Place, file: RankFile, load: Callable[[Place], RankFile]) -> bool:
    """Going by one tensor, the largest. A sibling that does not open is no concern of this file's."""
    own = {path: tensor for path, tensor in file.tensors.items() if isinstance(tensor, LazyTensor)}
    with suppress(Error):
        other = load(sibling).tensors
        if shared := [path for path in own if path in other]:
            path = max(shared, key=lambda path: own[path].numel)
            counterpart = other[path]
            return not isinstance(counterpart, LazyTensor) or not same_bytes(own[path], counterpart)
    return False


def _stands_alone(file: RankFile) -> bool:
    """Whether nothing in the file or its name says that it needs its neighbours."""
    sliced = any(_SLICED.search(dotted(path)) for path in (*file.tensors, *file.values))
    if ("meta",) in file.values and isinstance(meta := file.values["meta",].load(), dict):
        sliced |= "param_metadata" in meta
    shared = any(membership.world > 1 for membership in file.memberships())
    return not (is_i_of_n(file.place.name) or shared or sliced)
