"""Which numbered files belong together, going by their names."""

import re
from collections import defaultdict
from collections.abc import Callable

from fsdpconv import limits
from fsdpconv.errors import DamagedError, Error, parsing
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Candidate, Checkpoint, contained, dotted
from fsdpconv.storage.base import Place
from fsdpconv.text import natural, some

_WORKER = r"rank|shard|node|host|worker|machine|proc|process|gpu"
_RANK = re.compile(rf"(?:{_WORKER}|(?<![a-z])(?:r|[dtpem]p))[-_.]?([0-9]+)", re.IGNORECASE)
_I_OF_N = re.compile(r"([0-9]+)[-_]of[-_]([0-9]+)")
_WORLD = re.compile(r"world_?size[-_]?([0-9]+)|rank[-_]?[0-9]+[-_]of[-_]([0-9]+)")
_NOT_A_RANK = re.compile(r"(?:step|epoch|iter|iteration|checkpoint|ckpt|size|fp|bf|int|v)[-_=.]?$", re.IGNORECASE)
_WORKER_FOLDER = re.compile(rf"(?:(?:global|local|[dtpem]p)[-_])?(?:{_WORKER})[-_.]?[0-9]+", re.IGNORECASE)
INDEX_SUFFIX = ".index.json"


def _counters(name: str) -> list[tuple[int, int]]:
    """Where the numbers that count ranks or shards stand in a file name."""
    if spans := [match.span(1) for match in _RANK.finditer(name)]:
        return spans
    if match := _I_OF_N.search(name):
        return [match.span(1)]
    numbers = [match.span() for match in re.finditer(r"[0-9]+", name)]
    return [span for span in numbers if not _NOT_A_RANK.search(name[: span[0]])][-1:]


def pattern_of(name: str) -> str:
    for start, stop in reversed(_counters(name)):
        name = f"{name[:start]}*{name[stop:]}"
    return name


def names_a_rank(place: Place) -> bool:
    return bool(_RANK.search(place.name)) or is_worker_folder(place.parent.name)


def is_worker_folder(name: str) -> bool:
    return _WORKER_FOLDER.fullmatch(name) is not None


def is_i_of_n(name: str) -> bool:
    """Whether the name says "I of N"."""
    return _I_OF_N.search(name) is not None


def stated_world(name: str) -> int:
    match = _WORLD.search(name)
    world = int(match[1] or match[2]) if match else 0
    limits.enforce(world, limits.RANKS, "ranks", name)
    return world


def numbered(files: list[Place]) -> list[tuple[int, Place]]:
    """The files in numeric order, each with the number in its name or its folder's name, or else its position."""
    by_name = len({file.name for file in files}) == len(files)
    ordered = sorted(files, key=lambda file: natural(file.name if by_name else str(file)))
    numbers = []
    for file in ordered:
        name = file.name if by_name else file.parent.name
        spans = _counters(name)
        numbers.append(int(name[slice(*spans[0])]) if len(spans) == 1 else -1)
    if -1 in numbers or len(set(numbers)) < len(numbers):
        numbers = list(range(len(ordered)))
    return list(zip(numbers, ordered, strict=True))


def group_files(folder: Place, names: list[str], read: Callable[[Candidate, Notes], Checkpoint]) -> list[Candidate]:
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
        candidates.append(Candidate(read, shared, [folder], files, False, index=folder / name))
    for pattern, members in groups.items():
        files = [folder / name for name in members]
        sharded = names_a_rank(files[0]) or (len(files) > 1 and not is_i_of_n(members[0]))
        candidates.append(Candidate(read, pattern, [folder], files, sharded))
    return candidates


def _lost_files(names: list[str], where: object) -> DamagedError:
    return DamagedError(
        f"{where} is incomplete: {some(names)} {'is' if len(names) == 1 else 'are'} missing. Copy what is missing "
        "from where the checkpoint was saved; without it, those weights are lost."
    )


def resolve_series(candidate: Candidate) -> tuple[list[Place], list[str], list[Error]]:
    """The files to read, the tensors that an index promises, and what is missing of either."""
    promised: list[str] = []
    if candidate.index:
        with parsing(candidate.index):
            weight_map = candidate.index.open().read_json()["weight_map"]
            names = sorted({contained(name, candidate.index) for name in weight_map.values()}, key=natural)
            promised = list(weight_map)
    elif (match := _I_OF_N.search(first := candidate.files[0].name)) and not _RANK.search(first):
        count = int(match[2])
        limits.enforce(count, limits.RANKS, "files", first)
        lowest = min(int(match[1]), 1)
        width = len(match[1]) if match[1].startswith("0") else 1
        names = [f"{first[: match.start(1)]}{n + lowest:0{width}}{first[match.end(1) :]}" for n in range(count)]
    else:
        return candidate.files, [], []
    found = {name: [f / name for f in candidate.folders if (f / name).is_file()] for name in names}
    missing = [name for name, places in found.items() if not places]
    files = [place for places in found.values() for place in places]
    if not files:
        raise _lost_files(missing or ["every file"], candidate)
    return files, promised, [_lost_files(missing, candidate.folders[0])] if missing else []


def require_promised(checkpoint: Checkpoint, promised: list[str], index: object) -> None:
    present = {dotted(path) for path in (*checkpoint.tensors, *checkpoint.values)}
    absent = [name for name in promised if name not in present]
    if absent and not checkpoint.problems:
        checkpoint.problems.append(
            DamagedError(f"{index} lists {some(absent)}, missing from its files. They are from different saves.")
        )
