"""Asking a server again after a failure that may pass."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from fsdpconv.errors import SourceError
from fsdpconv.notes import LOG

_T = TypeVar("_T")
_RETRY_DELAYS = (0.2, 0.5, 1.5, 4.0)
_TOO_MANY_REQUESTS = 429
# The Hub counts requests in windows of five minutes.
_LONGEST_WAIT = 310.0
_USUAL_WAIT = 30.0
_MOST_WAITS = 12


def _response(error: BaseException) -> object:
    """A client may wrap the HTTP error in one of its own."""
    for _ in range(5):
        if (response := getattr(error, "response", None)) is not None:
            return response
        error = error.__cause__ or error.__context__ or error
    return None


def status_of(error: BaseException) -> int | None:
    return getattr(_response(error), "status_code", None)


def _seconds_asked_for(error: BaseException) -> float:
    headers = getattr(_response(error), "headers", {})
    stated = re.fullmatch(r"([0-9]{1,9})", headers.get("Retry-After", ""))
    stated = stated or re.search(r"\bt=([0-9]{1,9})", headers.get("RateLimit", ""))
    return min(float(stated[1]) + 0.5, _LONGEST_WAIT) if stated else _USUAL_WAIT


def patiently(label: str, request: Callable[[], _T]) -> _T:
    """Waits out a rate limit. Any other failure is raised as it is."""
    for _ in range(_MOST_WAITS):
        try:
            return request()
        except Exception as error:  # Each client has exception classes of its own.
            if status_of(error) != _TOO_MANY_REQUESTS:
                raise
            seconds = _seconds_asked_for(error)
            LOG.warning("The server of %s limits the rate of requests. Waiting %.0f s.", label, seconds)
            time.sleep(seconds)
    return request()


def retried(label: str, request: Callable[[], _T]) -> _T:
    delays = list(_RETRY_DELAYS)
    while True:
        try:
            return patiently(label, request)
        except FileNotFoundError:
            raise
        except Exception as error:
            is_refused = isinstance(error, PermissionError) or status_of(error) in (401, 403)
            hopeless = is_refused or "Credentials" in type(error).__name__
            if hopeless or not delays or status_of(error) == _TOO_MANY_REQUESTS:
                advice = "Check your credentials." if hopeless else "Check the network, then run again with --resume."
                reason = " ".join(str(error).split())[:300] or type(error).__name__
                raise SourceError(f"Cannot read {label}: {reason}. {advice}") from error
            time.sleep(delays.pop(0))
