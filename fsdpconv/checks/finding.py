"""What `check` has to say, as a view of a job's problems."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fsdpconv.codes import Code, Level
from fsdpconv.notes import Notes
from fsdpconv.problems import Problem

# A finding's kind is its problem's code, but for these.
_KINDS = {
    Code.NAMES: "missing",
    Code.SELECTION: "missing",
    Code.OUTSIDE_MODEL: "unexpected",
    Code.DAMAGED_STATE: "incomplete",
    Code.DRIFTED_BUFFER: "drifted-buffer",
    Code.MIXED_RANKS: "replicas",
    Code.FRAGMENTS: "shape",
}
_ONE_FOR_EACH_TENSOR = (Code.SHAPE, Code.NON_FINITE, Code.ZERO_SHARD, Code.SUMMON, Code.REPLICAS, Code.DRIFTED_BUFFER)


@dataclass(frozen=True)
class Finding:
    severity: Literal["damage", "note"]
    """Damage is whatever a conversion would refuse."""
    kind: str
    """A stable word for scripts, such as `crc` or `non-finite`."""
    tensor: str | None
    message: str
    """What was found, the likely cause, and what to do."""
    code: str | None = None
    """None for a note that is no problem."""


def findings_of(notes: Notes, kinds: dict[Problem, str]) -> Iterator[Finding]:
    """`kinds` has those of errors that are known by what was being read."""
    decision = notes.decision
    for problem in decision.refused:
        yield from _findings("damage", problem, str(problem.refusal), kinds)
    for problem in decision.warned:
        if problem.code.level is not Level.WARNING or problem.code in _KINDS:
            yield from _findings("note", problem, str(problem), kinds)
    for remark in dict.fromkeys(notes.remarks):
        yield Finding("note", *remark)


def _findings(
    severity: Literal["damage", "note"], problem: Problem, message: str, kinds: dict[Problem, str]
) -> Iterator[Finding]:
    kind = kinds.get(problem) or _KINDS.get(problem.code, problem.code.value)
    for tensor in (problem.tensors if problem.code in _ONE_FOR_EACH_TENSOR else problem.tensors[:1]) or (None,):
        yield Finding(severity, kind, tensor, message, problem.code.value)
