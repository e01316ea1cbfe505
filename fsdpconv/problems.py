"""Whatever is wrong with a result, and the one policy that decides what becomes of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fsdpconv.codes import Code, Level
from fsdpconv.errors import AmbiguousError, DamagedError, Error, OutputError, UnsupportedError, UsageError

# The class of a problem's refusal, where that is not DamagedError.
_ERRORS: dict[Code, type[Error]] = {
    Code.NAMES: UnsupportedError,
    Code.OVERFLOW: UnsupportedError,
    Code.QUANTIZATION: UnsupportedError,
    Code.ADAPTER_BASE: UnsupportedError,
    Code.UNCONVERTED: UnsupportedError,
    Code.CLASS: AmbiguousError,
    Code.VOCABULARY: AmbiguousError,
    Code.MODULES: AmbiguousError,
    Code.FLAT_ORDER: AmbiguousError,
    Code.ROW_ORDER: AmbiguousError,
    Code.MISSING_CODE: AmbiguousError,
    Code.LINK: AmbiguousError,
    Code.OLDER_MODEL: OutputError,
}


class Problem(NamedTuple):
    code: Code
    message: str
    remedy: str = ""
    tensors: tuple[str, ...] = ()

    @classmethod
    def of(cls, error: Error) -> Problem:
        """For a job that goes on after an error. An error's message ends with its remedy."""
        return cls(error.code, str(error))

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".rstrip()

    @property
    def refusal(self) -> Error:
        if self.code.level is Level.WARNING:
            return UnsupportedError(
                f"--strict refuses a warning: {self} Or accept it with --allow {self.code}.", self.code
            )
        way_past = f" To go on in spite of it, pass --allow {self.code}." if self.code.level is Level.WRONG else ""
        return _ERRORS.get(self.code, DamagedError)(f"{self}{way_past}", self.code)


class Policy(NamedTuple):
    """--strict and --allow."""

    strict: bool = False
    allow: frozenset[Code] = frozenset()


class Decision(NamedTuple):
    refused: list[Problem]
    """The gravest first. The job goes on only if there are none."""
    warned: list[Problem]
    may_load: bool

    @property
    def codes(self) -> list[str]:
        return list(dict.fromkeys(problem.code.value for problem in self.refused))

    def loads(self, weights_load: bool | None) -> bool | None:
        """A result's `loads`, given what is known of its weights."""
        return weights_load if self.may_load else False


def decide(problems: Sequence[Problem], policy: Policy) -> Decision:
    refused, warned = [], []
    for problem in problems:
        level = problem.code.level
        is_allowed = problem.code in policy.allow and level is not Level.FATAL
        if not is_allowed and (level is not Level.WARNING or policy.strict):
            refused.append(problem)
        if is_allowed or level is Level.WARNING:
            warned.append(problem)
    refused.sort(key=lambda problem: -problem.code.level.value)
    return Decision(refused, warned, may_load=all(problem.code.loads for problem in problems))


def parse_allowed(words: Sequence[str]) -> frozenset[Code]:
    by_word = {code.value: code for code in Code}
    for word in words:
        if word not in by_word or by_word[word].level is Level.FATAL:
            reason = "stops any conversion" if word in by_word else "is no problem's code"
            wrong, warnings = (
                ", ".join(code for code in Code if code.level is level) for level in (Level.WRONG, Level.WARNING)
            )
            raise UsageError(f"{word!r} {reason}. --allow takes: {wrong}. With --strict it also takes: {warnings}.")
    return frozenset(by_word[word] for word in words)
