"""What the numbers in a file's name count."""

import re

from fsdpconv import limits
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.text import natural

_WORKER = r"rank|shard|node|host|worker|machine|proc|process|gpu"
# rank3, shard_03, tp1
_RANK = regex(rf"(?:{_WORKER}|(?<![a-z])(?:r|[dtpem]p))[-_.]?([0-9]+)", re.IGNORECASE)
_I_OF_N = regex(r"([0-9]+)[-_]of[-_]([0-9]+)")
# world_size_8, or the 8 of rank-3-of-8
_WORLD = regex(r"world_?size[-_]?([0-9]+)|rank[-_]?[0-9]+[-_]of[-_]([0-9]+)")
# What stands before the numbers of step_100, fp16 and v2
_NOT_A_RANK = regex(r"(?:step|epoch|iter|iteration|checkpoint|ckpt|size|fp|bf|int|v)[-_=.]?$", re.IGNORECASE)
# rank_3, mp_rank_00, pp_01
_WORKER_FOLDER = regex(rf"((global|local|[dtpem]p)[-_])?({_WORKER})[-_.]?[0-9]+|[pt]p_[0-9]+", re.IGNORECASE)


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


def whole_series(name: str) -> list[str] | None:
    """Every name of the series, for a name such as `model-00002-of-00005.bin` that counts files and not ranks."""
    match = _I_OF_N.search(name)
    if not match or _RANK.search(name):
        return None
    number, count = match[1], int(match[2])
    limits.enforce(count, limits.RANKS, "files", name)
    lowest = min(int(number), 1)
    width = len(number) if number.startswith("0") else 1
    before, after = name[: match.start(1)], name[match.end(1) :]
    return [f"{before}{lowest + position:0{width}}{after}" for position in range(count)]
