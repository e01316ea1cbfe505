"""What a sink is, and the one way in which a plan gets into one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fsdpconv.notes import Notes
from fsdpconv.text import plural
from fsdpconv.writers.plan import Part, Plan, PlannedFile


class Outcome(NamedTuple):
    complete: bool
    """Whether OUT is in place."""
    awaited: Sequence[int] = ()
    """The parts that other workers have yet to finish."""


@dataclass(frozen=True)
class SinkOptions:
    """How a plan is to be written."""

    fingerprint: str
    part: Part
    resume: bool = False
    fsync: bool = True
    read_back: bool = False
    has_seen_damage: Callable[[], bool] = lambda: False
    """Whether the values so far have a problem, which a run that keeps their file must find out again."""
    run: str | None = None
    """Stands for the run that this is a step of, so that a later job on it knows unfinished work as its own."""

    @property
    def continues(self) -> bool:
        """Whether what other runs have finished is kept."""
        return self.resume or self.part.of > 1


class Sink(Protocol):
    """A place that takes the files of one plan. Until the commit, it shows what it held before."""

    label: str

    def dry_run(self) -> None:
        """For a dry run: refuse what a real one would refuse before it writes."""

    def opened(self) -> AbstractContextManager[bool]:
        """Claims the place for the length of the block. Gives False if it holds the result already."""

    def shares(self) -> Iterator[list[PlannedFile]]:
        """The files that this process is to provide. Asking for the next share says that the last one is done."""

    def has(self, file: PlannedFile) -> bool:
        """Whether an earlier run has finished the file."""

    def expect(self, files: Sequence[PlannedFile]) -> None:
        """Raises if there is no room for these."""

    def write(self, file: PlannedFile) -> None: ...

    def commit(self) -> Outcome:
        """Makes the files OUT, with the entry points last, if every worker has provided its share."""


def deliver(plan: Plan, sink: Sink, notes: Notes, verify_source: Callable[[], None]) -> Outcome:
    """`verify_source` is asked once a share is written, before that counts as done, and can stop it."""
    with sink.opened() as has_work:
        if not has_work:
            verify_source()
            notes.tell(f"{sink.label} already holds exactly this result.")
            return Outcome(complete=True)
        for share in sink.shares():
            todo = [file for file in share if not sink.has(file)]
            if len(todo) < len(share):
                notes.tell(f"Kept {plural(len(share) - len(todo), 'finished shard')} of the interrupted run.")
            sink.expect(todo)
            for file in todo:
                sink.write(file)
            verify_source()
        return sink.commit()
