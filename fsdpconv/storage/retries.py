"""Asking a server again after a failure that may pass."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from fsdpconv.errors import ForbiddenError, SourceError
from fsdpconv.locations import Location, quoted
from fsdpconv.notes import LOG

_T = TypeVar("_T")
_RETRY_DELAYS = (0.2, 0.5, 1.5, 4.0)
_TOO_MANY_REQUESTS = 429
# The Hub counts requests in windows of five minutes.
_LONGEST_WAIT = 310.0
_USUAL_WAIT = 30.0
_MOST_WAITS = 12
# hf_xet, which sends the Hub's large files, raises a plain ConnectionError for any status, which it gives in words.
_XET_STATUS = re.compile(r"HTTP status \w+ error \(([0-9]{3})")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """A client may wrap the HTTP error in one of its own."""
    for _ in range(5):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _answer(error: BaseException | None) -> tuple[int | None, Any]:
    """The HTTP status and headers, wherever requests, httpx, aiohttp or hf_xet keeps them."""
    for each in _chain(error):
        holder = getattr(each, "response", None) if hasattr(getattr(each, "response", None), "status_code") else each
        status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
        if isinstance(status, int):
            return status, getattr(holder, "headers", None) or {}
        if isinstance(each, ConnectionError) and (stated := _XET_STATUS.search(str(each))):
            return int(stated[1]), {}
    return None, {}


def status_of(error: BaseException | None) -> int | None:
    return _answer(error)[0]


def kinds_of(error: BaseException) -> str:
    """The names of its classes and its causes', since the clients' classes differ between releases."""
    return " ".join(kind.__name__ for each in _chain(error) for kind in type(each).__mro__)


def is_forbidden(error: BaseException | None) -> bool:
    return any(isinstance(each, PermissionError) for each in _chain(error)) or status_of(error) in (401, 403)


def _seconds_asked_for(error: BaseException) -> float:
    headers = _answer(error)[1]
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


def retried(label: str, request: Callable[[], _T], location: Location | None = None) -> _T:
    """No error is chained to the library's, which a traceback would print with the secrets of `location`."""
    delays = list(_RETRY_DELAYS)
    while True:
        try:
            return patiently(label, request)
        except (MemoryError, SourceError):
            raise
        except Exception as error:
            # fsspec calls any file on a web server missing that it cannot get at.
            if isinstance(error, FileNotFoundError) and status_of(error) in (None, 404, 410):
                raise FileNotFoundError(label) from None
            advice = advice_if_hopeless(error)
            if advice or not delays:
                status = f" ({status_of(error)})" if status_of(error) else ""
                advice = advice or "Check the network, then run again with --resume."
                kind = ForbiddenError if is_forbidden(error) else SourceError
                raise kind(f"Cannot read {label}{status}: {quoted(error, location)}. {advice}") from None
            time.sleep(delays.pop(0))


def advice_if_hopeless(error: BaseException) -> str | None:
    if any("InvalidObjectState" in str(each) or "storage class" in str(each) for each in _chain(error)):
        return "The object is archived: restore it first."
    if is_forbidden(error) or "Credentials" in type(error).__name__:
        return "Access is denied: check your credentials, and their permissions."
    return "The server's rate limit holds on. Run again later." if status_of(error) == _TOO_MANY_REQUESTS else None
