"""The steps in a run's folder, going by names. Whether each is whole is for `pipeline/runs.py` to say."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from fsdpconv.errors import AmbiguousError, SourceError
from fsdpconv.readers.finding.hints import is_named_as_state
from fsdpconv.readers.finding.search import is_searched, search
from fsdpconv.readers.formats import candidates_in
from fsdpconv.storage.base import Place
from fsdpconv.text import natural, some

_DEEPEST = 4
# What a name counts, best first: epoch=2-step=500, checkpoint-500, ep2-ba500, then 0000500, then epoch_2.
_COUNTERS = (
    re.compile(
        r"(?:step|iter|iteration|(?<![a-z])ba)s?[-_=.]?([0-9]{1,18})|(?:checkpoint|ckpt)[-_=.]?([0-9]{1,18})", re.I
    ),
    re.compile(r"^([0-9]{1,18})(?:\.\w+)?$"),
    re.compile(r"(?<![a-z])(?:epoch|ep)[-_=.]?([0-9]{1,18})", re.I),
)
_TEMPORARY = re.compile(r"(^|[-_.])(tmp|temp|unfinished|incomplete)([-_.]|$)", re.I)
_EXTENSION = re.compile(r"([-_.]?rank[-_]?\*)?\.[a-z]+$")


class Entry(NamedTuple):
    """A folder, or a file, that is named for a step."""

    number: int
    name: str
    """For the folder of its result."""
    path: tuple[str, ...]
    """From the run's folder."""
    counter: int
    is_file: bool = False

    @property
    def is_temporary(self) -> bool:
        return _TEMPORARY.search(self.name) is not None

    def place_in(self, run: Place) -> Place:
        return reduce(lambda place, name: place / name, self.path, run)


def step_number(name: str) -> tuple[int, int] | None:
    """The number, and which kind of counter it is."""
    for counter, pattern in enumerate(_COUNTERS):
        if matches := list(pattern.finditer(name)):
            return int(matches[-1][matches[-1].lastindex or 1]), counter
    return None


def steps_in(run: Place, out: Place | None = None) -> list[Entry]:
    """In ascending order, from the nearest folder at or below `run` that has any. `out` holds no steps."""
    level: list[tuple[Place, tuple[str, ...]]] = [(run, ())] if run.is_dir() else []
    for _ in range(_DEEPEST):
        listings = [(folder, path, *folder.listing_if_allowed()) for folder, path in level]
        holders = [found for listing in listings if (found := _steps_among(run, *listing, out))]
        trained = [found for found in holders if not _are_results(found, run)]
        if len(holders := trained or holders) > 1:
            folders = (posixpath.join(*found[0].path[:-1]) for found in holders)
            raise AmbiguousError(
                f"{run} holds the steps of several runs, in {some(folders)}. Pass one of those as SRC."
            )
        if holders:
            return holders[0]
        level = [
            (folder / name, (*path, name))
            for folder, path, subfolders, _ in listings
            for name in sorted(subfolders, key=natural)
            if is_searched(name) and (out is None or (folder / name).identity() != out.identity())
        ]
    return []


def _steps_among(
    run: Place, folder: Place, path: tuple[str, ...], subfolders: list[str], files: list[str], out: Place | None
) -> list[Entry]:
    entries = [entry for entry in _entries(folder, path, subfolders, files) if not _is(entry.place_in(run), out)]
    for counter in range(len(_COUNTERS)):
        alike = sorted((entry for entry in entries if entry.counter == counter), key=lambda entry: entry.number)
        if any(_holds_checkpoint(entry.place_in(run)) for entry in alike):
            return _one_for_each_number(alike)
    return []


def _is(place: Place, other: Place | None) -> bool:
    return other is not None and place.identity() == other.identity()


def _entries(folder: Place, path: tuple[str, ...], subfolders: list[str], files: list[str]) -> Iterator[Entry]:
    for name in filter(is_searched, subfolders):
        if found := step_number(name):
            yield Entry(found[0], name, (*path, name), found[1])
    for candidate in candidates_in(folder, files):
        if (
            not candidate.whole_folder
            and not is_named_as_state(candidate)
            and (found := step_number(candidate.pattern))
        ):
            name = _EXTENSION.sub("", candidate.pattern).replace("*", "")
            yield Entry(found[0], name, (*path, candidate.place.name), found[1], is_file=True)


def _holds_checkpoint(place: Place) -> bool:
    try:
        return bool(search([place]))
    except SourceError:
        return False


def _are_results(entries: list[Entry], run: Place) -> bool:
    place = entries[0].place_in(run)
    return _holds_checkpoint(place) and all(candidate.format.is_output for candidate in search([place]))


def _one_for_each_number(entries: list[Entry]) -> list[Entry]:
    """Beside step100 there may be a step100-unsharded. The one that is named like most others is the run's own."""

    def form(entry: Entry) -> str:
        return re.sub(r"[0-9.]+", "#", entry.name)

    usual = Counter(map(form, entries))
    best_last = sorted(
        entries, key=lambda entry: (not entry.is_temporary, usual[form(entry)], -len(entry.name), entry.name)
    )
    return sorted({entry.number: entry for entry in best_last}.values())
