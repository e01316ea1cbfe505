"""--step and --last: which of a run's checkpoints are whole, and which the user means."""

import hashlib
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial, reduce
from typing import NamedTuple

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError, SourceError, UnsupportedError
from fsdpconv.locations import local_path
from fsdpconv.notes import Notes
from fsdpconv.readers.finding import neighbours
from fsdpconv.readers.finding.hints import is_named_as_state
from fsdpconv.readers.finding.locate import locate
from fsdpconv.readers.finding.runs import Entry, steps_in
from fsdpconv.readers.finding.step_names import step_number
from fsdpconv.readers.format import Candidate
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.text import number_ranges, some

# Trainers write these after the weights. A step that lacks one which the step before it has is not finished.
_WRITTEN_LATE = regex(r"trainer_state\.json|huggingface|config\.json|metadata\.json|latest|.*(optim_states\.pt)")
# In these, beside the steps, they name the last one that they have finished.
_TRACKERS = ("latest_checkpointed_iteration.txt", "latest")
_STEPS_IN_FLIGHT = 3


class State(Enum):
    WHOLE = "whole"
    UNFINISHED = "unfinished"
    DAMAGED = "damaged"


class Condition(NamedTuple):
    state: State
    reason: str = ""


@dataclass(frozen=True)
class Run:
    """Several sources are the run's folders on several nodes."""

    sources: list[str]
    steps: list[Entry]
    others: list[Entry]
    key: str | None

    @classmethod
    def at(cls, sources: list[str], key: str | None, out: str | None = None) -> "Run":
        with OpenFiles() as files:
            for source in sources:
                if not ((place := files.place(source)).is_dir() or place.is_file()):
                    raise SourceError(f"{place} does not exist.")
            found = [steps_in(files.place(source), files.place(out) if out else None) for source in sources]
        steps = sorted({entry.name: entry for series in found for entry in series.steps}.values())
        if len(sources) > 1 and steps and not set.intersection(*({e.name for e in series.steps} for series in found)):
            raise AmbiguousError(
                f"{some(sources)} have no step in common, so they are not one run's folders on its nodes."
            )
        return cls(sources, steps, found[0].others, key)

    def identity(self) -> str:
        """A word that is the same for every job on this run, and gives nothing away."""
        places = sorted(
            os.path.realpath(path) if (path := local_path(each)) else each.rstrip("/") for each in self.sources
        )
        return hashlib.sha256(repr(places).encode()).hexdigest()[:16]

    def tell_of_others(self, notes: Notes) -> None:
        if self.others:
            orders = {step.step.order for step in self.steps}
            are_repeats = all(other.step.order in orders for other in self.others)
            say = notes.tell if are_repeats else partial(notes.report, Code.SKIPPED_STEP)
            names = some(other.name for other in self.others)
            say(f"Took the steps that are named like {self.steps[-1].name}, and left out {names}. Any can be SRC.")

    def places(self, step: Entry, files: OpenFiles) -> list[Place]:
        places = [step.place_in(files.place(source)) for source in self.sources]
        return [place for place in places if place.is_dir() or place.is_file()] or places[:1]

    def folders_above(self, step: Entry, files: OpenFiles) -> list[Place]:
        """From the step's parent up to the run's folder. A trainer may save its config and tokenizer there, once."""
        roots = [files.place(source) for source in self.sources]
        paths = [step.path[:depth] for depth in reversed(range(len(step.path)))]
        folders = (reduce(operator.truediv, path, root) for path in paths for root in roots)
        return [folder for folder in folders if folder.is_dir()]

    def numbered(self, number: int) -> Entry:
        found = [step for step in self.steps if step.number == number]
        if len(found) > 1:
            raise AmbiguousError(f"{some(step.name for step in found)} are all step {number}. Pass one of them as SRC.")
        if found:
            return found[0]
        numbers = number_ranges(step.number for step in self.steps)
        raise AmbiguousError(f"{self.sources[0]} has no step {number}. It has: {numbers}.")

    def require_steps(self) -> None:
        if not self.steps:
            raise SourceError(
                f"{self.sources[0]} has no steps, such as checkpoint-500 or global_step_10. Pass the run's folder."
            )

    def newest_first(self, steps: list[Entry] | None = None) -> Iterator[tuple[Entry, Condition]]:
        """Only a step that no whole one follows can still be being saved."""
        is_newest = steps is None or steps[-1:] == self.steps[-1:]
        for step in reversed(self.steps if steps is None else steps):
            condition = self.condition(step, is_newest=is_newest)
            is_newest = is_newest and condition.state is not State.WHOLE
            yield step, condition

    def condition(self, step: Entry, *, is_newest: bool) -> Condition:
        """Going by metadata alone."""
        with OpenFiles() as files:
            places = self.places(step, files)
            if step.step.is_temporary:
                return Condition(State.UNFINISHED, "It has a temporary name.")
            candidate, fault = _first_fault(places, self.key)
            # DCP writes its table of contents last, so files that are short of it will not grow.
            is_sealed = candidate is not None and any(file.name == ".metadata" for file in candidate.files)
            if fault:
                return Condition(State.UNFINISHED if is_newest and not is_sealed else State.DAMAGED, fault)
            sign = self._sign_of_saving(step, files) if is_newest else None
            sign = sign or (self._half_there(step, candidate, files, is_newest) if candidate else None)
        return Condition(State.UNFINISHED, sign) if sign else Condition(State.WHOLE)

    def _half_there(self, step: Entry, candidate: Candidate, files: OpenFiles, is_newest: bool) -> str | None:
        """A job that died and was restarted leaves such a step among whole ones, so it need not be the newest."""
        name, index = neighbours.name_of(candidate), self.steps.index(step)
        if neighbours.is_second_model(candidate) and (
            self._has_a_first_model or neighbours.needs_a_first_model(candidate, is_alone=len(self.steps) == 1)
        ):
            return f"It has only {name}, which trainers save beside the model."
        own = neighbours.weight_sets(self.places(step, files))
        # Several steps in a row may be on their way, and must not speak for each other.
        for other in reversed(self.steps[max(index - _STEPS_IN_FLIGHT, 0) : index + 2]):
            theirs = neighbours.weight_sets(self.places(other, files)) if other != step else {}
            if name in theirs and neighbours.has_fewer_ranks(candidate, theirs[name]):
                return f"It lacks the files of some ranks, which {other.name} has."
            # What an older step lacks, the user may have pruned.
            absent = [each for key, each in theirs.items() if key not in own and name in theirs and is_newest]
            if lacking := next((each for each in absent if neighbours.may_be_the_model(each, candidate)), None):
                return f"It lacks {neighbours.name_of(lacking) or 'weights at its top'}, which {other.name} has."
        return None

    @cached_property
    def _has_a_first_model(self) -> bool:
        """Whether any step has weights that are no critic's, EMA's or the like."""
        with OpenFiles() as files:
            sets = (neighbours.weight_sets(self.places(step, files)) for step in self.steps)
            return any(not neighbours.is_second_model(each) for found in sets for each in found.values())

    def _sign_of_saving(self, step: Entry, files: OpenFiles) -> str | None:
        place = self.places(step, files)[0]
        for tracker in (place.parent / name for name in _TRACKERS):
            named = step_number(tracker.open().read(0, 256).decode("latin1").strip()) if tracker.is_file() else None
            if named is not None and named < step.number:
                return f"{tracker} still names step {named}."
        earlier = self.steps[: self.steps.index(step)]
        if earlier and not step.is_file and step == self.steps[-1]:
            lacking = _late_files(self.places(earlier[-1], files)) - _late_files(self.places(step, files))
            return f"It has no {min(lacking)} yet, as {earlier[-1].name} has." if lacking else None
        return None

    def latest(self, count: int, notes: Notes, until: int | None = None) -> list[Entry]:
        """The last whole steps, in ascending order."""
        chosen: list[Entry] = []
        self.tell_of_others(notes)
        steps = self.steps if until is None else self.steps[: self.steps.index(self.numbered(until)) + 1]
        reason = ""
        for step, (state, reason) in self.newest_first(steps):
            if state is State.WHOLE:
                chosen.insert(0, step)
            else:
                say = notes.tell if state is State.UNFINISHED else partial(notes.report, Code.SKIPPED_STEP)
                say(f"Skipped {step.name}, which is {state.value}. {reason}")
            if len(chosen) == count:
                return chosen
        if chosen:
            raise AmbiguousError(
                f"--last {count} asks for more than the {len(chosen)} whole steps in {self.sources[0]}."
            )
        raise DamagedError(f"No step in {self.sources[0]} is whole. {reason}")


def _first_fault(places: list[Place], key: str | None) -> tuple[Candidate | None, str | None]:
    candidate = None
    try:
        candidate = locate(places, Notes(quiet=True), key, is_step=True)
        if key is None and is_named_as_state(candidate):
            return candidate, f"{places[0]} has training state, but no weights."
        checkpoint = candidate.read()
    except (DamagedError, SourceError) as error:
        return candidate, str(error)
    except (AmbiguousError, UnsupportedError):  # No sign of damage. A conversion will say what it lacks.
        return None, None
    return candidate, next(map(str, (*checkpoint.problems, *checkpoint.partial_damage)), None)


def _late_files(places: list[Place]) -> set[str]:
    listings = [place.listing_if_allowed() for place in places if place.is_dir()]
    matches = (_WRITTEN_LATE.fullmatch(name) for folders, files in listings for name in (*folders, *files))
    return {match[1] or match[0] for match in matches if match}


def chosen_step(run: Run, step: int | str, files: OpenFiles, notes: Notes) -> Entry | None:
    """For `latest` or a number. None for a source that is one checkpoint, and so its own latest step."""
    if not run.steps:
        if step != "latest" and step_number(files.place(run.sources[0]).name) != step:
            run.require_steps()
        return None
    if isinstance(step, int):
        return run.numbered(step)
    (latest,) = run.latest(1, notes)
    notes.tell(f"Took {latest.name}, the latest whole step.")
    return latest
