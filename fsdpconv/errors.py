"""Every refusal. A message says what is wrong, where, whether data is lost, and what to do next."""

from collections.abc import Iterator
from contextlib import contextmanager

from fsdpconv.codes import Code
from fsdpconv.locations import without_secrets


class Error(Exception):
    """Base class of everything that fsdpconv refuses."""

    code = Code.UNSUPPORTED
    """A stable word for the cause. Each subclass has one for the causes that have none of their own."""

    def __init__(self, message: str = "", code: Code | None = None) -> None:
        super().__init__(without_secrets(message))  # It may quote an argument that was never taken for a URL.
        self.code = code or self.code


class UsageError(Error):
    """An argument is malformed, or contradicts another."""

    code = Code.USAGE


class SourceError(Error):
    """The source is absent, cannot be read, or changed while it was being read."""

    code = Code.SOURCE


class ForbiddenError(SourceError):
    """We may not read it."""


class DamagedError(Error):
    """The checkpoint is incomplete, corrupt, or contradicts itself or its config."""

    code = Code.DAMAGED


class AmbiguousError(Error):
    """The files leave a question open. The message names the option that settles it."""

    code = Code.AMBIGUOUS


class UnsupportedError(Error):
    """The checkpoint may be sound, but it cannot be converted exactly."""


class OutputError(Error):
    """The result cannot be written or uploaded."""

    code = Code.OUTPUT


def missing_extra(extra: str, purpose: str) -> UnsupportedError:
    return UnsupportedError(
        f"{purpose} needs the '{extra}' extra. In a clone of fsdpconv, run: pip install '.[{extra}]'"
    )


@contextmanager
def parsing(what: object) -> Iterator[None]:
    """Report a structure that is not what its format promises as damage to `what`."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise corrupt(what, f"{type(error).__name__}: {str(error)[:200]}") from error


def corrupt(what: object, detail: str) -> DamagedError:
    return DamagedError(f"{what} is corrupt ({detail}). Copy it again from where it was saved.", Code.CORRUPT)


def truncated(what: object, detail: str) -> DamagedError:
    return DamagedError(
        f"{what} is truncated: {detail}. If a copy was cut short, copy it again. "
        "If the job died while saving, the rest is lost: use an earlier checkpoint.",
        Code.TRUNCATED,
    )
