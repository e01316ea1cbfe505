"""Which numbered files belong together, going by their names and by any index."""

from collections import defaultdict
from typing import NamedTuple

from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError, Error, parsing
from fsdpconv.readers.checkpoint import Checkpoint, contained, dotted
from fsdpconv.readers.format import Candidate, Format
from fsdpconv.readers.series.file_names import is_i_of_n, names_a_rank, pattern_of, whole_series
from fsdpconv.storage.base import Place
from fsdpconv.text import natural, some

INDEX_SUFFIX = ".index.json"


def group_files(format: Format, folder: Place, names: list[str]) -> list[Candidate]:
    """One candidate for each index file, and for each series of numbered files that no index speaks for."""
    groups: dict[str, list[str]] = defaultdict(list)
    candidates = []
    for name in sorted(names, key=natural):
        if not name.endswith(INDEX_SUFFIX):
            groups[pattern_of(name)].append(name)
    for name in sorted(name for name in names if name.endswith(INDEX_SUFFIX)):
        stem, _, extension = name.removesuffix(INDEX_SUFFIX).rpartition(".")
        series = [p for p in groups if p.startswith(f"{stem}-*") and p.endswith(extension)]
        if not series and f"{stem}.{extension}" in groups:
            series = [f"{stem}.{extension}"]
        files = [folder / member for pattern in series for member in groups.pop(pattern)]
        shared = series[0] if len(series) == 1 else f"{stem}-*.{extension}"
        candidates.append(Candidate(format, shared, [folder], files, sharded=False, index=folder / name))
    for pattern, members in groups.items():
        files = [folder / name for name in members]
        sharded = names_a_rank(files[0]) or (len(files) > 1 and not is_i_of_n(members[0]))
        candidates.append(Candidate(format, pattern, [folder], files, sharded))
    return candidates


class Series(NamedTuple):
    files: list[Place]
    promised: list[str]
    """The tensors that an index lists."""
    problems: list[Error]


def resolve_series(candidate: Candidate) -> Series:
    """The files to read, and what the index or the names show to be missing."""
    promised: list[str] = []
    if candidate.index:
        with parsing(candidate.index):
            weight_map = candidate.index.open().read_json()["weight_map"]
            names = sorted({contained(name, candidate.index) for name in weight_map.values()}, key=natural)
            promised = list(weight_map)
    else:
        names = whole_series(candidate.files[0].name) or []
        if not names:
            return Series(candidate.files, [], [])
    files, missing = [], []
    for name in names:
        places = [folder / name for folder in candidate.folders if (folder / name).is_file()]
        files += places
        if not places:
            missing.append(name)
    if not files:
        raise _lost_files(missing or ["every file"], candidate)
    return Series(files, promised, [_lost_files(missing, candidate.folders[0])] if missing else [])


def _lost_files(names: list[str], where: object) -> DamagedError:
    return DamagedError(
        f"{where} is incomplete: {some(names)} {'is' if len(names) == 1 else 'are'} missing. Copy what is missing "
        "from where the checkpoint was saved; without it, those weights are lost.",
        Code.INCOMPLETE,
    )


def require_promised(checkpoint: Checkpoint, promised: list[str], index: object) -> None:
    present = {dotted(path) for path in (*checkpoint.tensors, *checkpoint.values)}
    absent = [name for name in promised if name not in present]
    if absent and not checkpoint.problems:
        checkpoint.problems.append(
            DamagedError(f"{index} lists {some(absent)}, missing from its files. They are from different saves.")
        )
