"""What a job has to say besides its result: what it decided, and the problems that its steps have reported."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fsdpconv.codes import Code
from fsdpconv.problems import Decision, Policy, Problem, decide

LOG = logging.getLogger("fsdpconv")


class Remark(NamedTuple):
    """Something that looks like damage and is none. Only `check` shows it."""

    kind: str
    tensor: str | None
    message: str


@dataclass
class Notes:
    policy: Policy = field(default_factory=Policy)
    quiet: bool = False
    """Otherwise warnings are logged at once, so that no caller misses them."""
    unspoken: Collection[Code] = ()
    """Warnings that are no news to this job's user. --strict still refuses them."""
    decisions: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)

    def tell(self, message: str) -> None:
        if message not in self.decisions:
            self.decisions.append(message)

    def report(self, code: Code, message: str, remedy: str = "", tensors: Iterable[str] = ()) -> None:
        self.add([Problem(code, message, remedy, tuple(tensors))])

    def add(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            if problem not in self.problems:
                self.problems.append(problem)
                if not self.quiet and problem.code not in self.unspoken and decide([problem], self.policy).warned:
                    LOG.warning("%s", problem)

    def take_over(self, other: "Notes") -> None:
        for message in other.decisions:
            self.tell(message)
        self.add(other.problems)

    @property
    def decision(self) -> Decision:
        return decide(self.problems, self.policy)

    @property
    def warnings(self) -> list[str]:
        return [str(problem) for problem in self.decision.warned if problem.code not in self.unspoken]

    def enforce(self) -> None:
        """A job that writes calls this before it does, and again before it commits."""
        if refused := self.decision.refused:
            raise refused[0].refusal
