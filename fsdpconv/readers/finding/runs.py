"""The steps in a run's folder, going by names. Whether each is whole is for `pipeline/runs.py` to say."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from fsdpconv.errors import AmbiguousError, SourceError
from fsdpconv.readers.finding.hints import is_named_as_state
from fsdpconv.readers.finding.search import is_searched, search
from fsdpconv.readers.finding.step_names import StepName, parse_step
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.formats import candidates_in
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.text import natural, some

_DEEPEST = 4
_EXTENSION = regex(r"([-_.]?rank[-_]?\*)?\.[a-z]+$")
_DERIVED = regex(r"(?<![a-z])(ema|swa|avg|average|best|hf|merged|export|unsharded|universal)(?![a-z])", re.I)


class Entry(NamedTuple):
    """A folder, or a file, that is named for a step."""

    step: StepName
    name: str
    """For the folder of its result."""
    path: tuple[str, ...]
    """From the run's folder."""
    is_file: bool = False

    @property
    def number(self) -> int:
        return self.step.number

    def place_in(self, run: Place) -> Place:
        return reduce(lambda place, name: place / name, self.path, run)


class Series(NamedTuple):
    steps: list[Entry]
    """In the order of time."""
    others: list[Entry]
    """Checkpoints beside them that are named in another way, or repeat a step."""
    is_of_results: bool = False
    """Whether they are safetensors alone, as we write them."""


def steps_in(run: Place, out: Place | None = None) -> Series:
    """From the nearest folder at or below `run` that has any. `out` holds no steps."""
    level: list[tuple[Place, tuple[str, ...]]] = [(run, ())] if run.is_dir() else []
    for _ in range(_DEEPEST):
        listings = [(folder, path, *folder.listing_if_allowed()) for folder, path in level]
        found = [series for listing in listings if (series := _series(run, _entries(*listing, out))).steps]
        found = [series for series in found if not series.is_of_results] or found
        if len(found) > 1:
            folders = some(posixpath.join(*series.steps[0].path[:-1]) for series in found)
            raise AmbiguousError(f"{run} holds the steps of several runs, in {folders}. Pass one of those as SRC.")
        if found:
            return found[0]
        level = [
            (folder / name, (*path, name))
            for folder, path, subfolders, _ in listings
            for name in sorted(subfolders, key=natural)
            if _counts(folder / name, out)
        ]
    return Series([], [])


def _counts(folder: Place, out: Place | None) -> bool:
    return is_searched(folder.name) and (out is None or folder.identity() != out.identity())


def _entries(
    folder: Place, path: tuple[str, ...], subfolders: list[str], files: list[str], out: Place | None
) -> Iterator[Entry]:
    for name in subfolders:
        if (step := parse_step(name)) and _counts(folder / name, out):
            yield Entry(step, name, (*path, name))
    for candidate in candidates_in(folder, files):
        name = _EXTENSION.sub("", candidate.pattern).replace("*", "")
        if not candidate.whole_folder and not is_named_as_state(candidate) and (step := parse_step(name)):
            yield Entry(step, name, (*path, candidate.place.name), is_file=True)


def _series(run: Place, entries: Iterator[Entry]) -> Series:
    """A run names all its checkpoints alike. Exports, averages and evaluations lie beside them under other names."""
    forms = defaultdict(list)
    for entry in sorted(entries):
        forms[entry.step.form].append(entry)
    samples = {form: next(filter(None, (_candidates(e.place_in(run)) for e in forms[form])), []) for form in forms}

    def is_result(form: str) -> bool:
        return all(candidate.format.is_output for candidate in samples[form])

    def unlikeliness(form: str) -> tuple[object, ...]:
        return (
            bool(_DERIVED.search(form)),
            is_result(form),
            forms[form][0].step.counts_epochs,
            -len(forms[form]),
            len(form),
            form,
        )

    ranked = sorted(filter(samples.get, forms), key=unlikeliness)
    if not ranked:
        return Series([], [])
    finished_last = sorted(forms[ranked[0]], key=lambda entry: not entry.step.is_temporary)
    steps = sorted({entry.step.order: entry for entry in finished_last}.values())
    others = [entry for form in ranked for entry in forms[form] if entry not in steps]
    return Series(steps, others, is_result(ranked[0]))


def _candidates(place: Place) -> list[Candidate]:
    try:
        return search([place])
    except SourceError:
        return []
