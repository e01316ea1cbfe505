"""Asking a server again after a failure that may pass."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from fsdpconv.errors import ForbiddenError, SourceError
from fsdpconv.locations import Location, quoted
from fsdpconv.notes import LOG
from fsdpconv.regexes import regex

_T = TypeVar("_T")
_RETRY_DELAYS = (0.2, 0.5, 1.5, 4.0)
_TOO_MANY_REQUESTS = 429
# The Hub counts requests in windows of five minutes.
_LONGEST_WAIT = 310.0
_USUAL_WAIT = 30.0
_MOST_WAITS = 12
# hf_xet, which sends the Hub's large files, raises a plain ConnectionError for any status, which it gives in words.
_XET_STATUS = regex(r"HTTP status \w+ error \(([0-9]{3})")


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """A client may wrap the HTTP error in one of its own."""
    for _ in range(5):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _answer(error: BaseException | None) -> tuple[int | None, Any]:
    """The HTTP status and headers, wherever requests, httpx, aiohttp or hf_xet keeps them."""
    for each in causes_of(error):
        holder = getattr(each, "response", None) if hasattr(getattr(each, "response", None), "status_code") else each
        status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
        if isinstance(status, int):
            return status, getattr(holder, "headers", None) or {}
        if isinstance(each, ConnectionError) and (stated := _XET_STATUS.search(str(each))):
            return int(stated[1]), {}
    return None, {}


def status_of(error: BaseException | None) -> int | None:
    return _answer(error)[0]


def is_forbidden(error: BaseException | None) -> bool:
    return any(isinstance(each, PermissionError) for each in causes_of(error)) or status_of(error) in (401, 403)


def _seconds_asked_for(error: BaseException) -> float:
    headers = _answer(error)[1]
    stated = re.fullmatch(r"([0-9]{1,9})", headers.get("Retry-After", ""))
    stated = stated or re.search(r"\bt=([0-9]{1,9})", headers.get("RateLimit", ""))
    return min(float(stated[1]) + 0.5, _LONGEST_WAIT) if stated else _USUAL_WAIT


def retry(
    label: str, request: Callable[[], _T], is_passing: Callable[[Exception], bool], delays: Sequence[float]
) -> _T:
    """Waits out a rate limit, and tries again after each of the `delays` if a failure may pass. Any other is raised."""
    failures = waits = 0
    while True:
        try:
            return request()
        except Exception as error:  # Each client has exception classes of its own.
            if status_of(error) == _TOO_MANY_REQUESTS and waits < _MOST_WAITS:
                seconds, waits = _seconds_asked_for(error), waits + 1
                LOG.warning("The server of %s limits the rate of requests. Waiting %.0f s.", label, seconds)
            elif failures < len(delays) and is_passing(error):
                seconds, failures = delays[failures], failures + 1
            else:
                raise
        time.sleep(seconds)


def retry_read(label: str, request: Callable[[], _T], location: Location | None = None) -> _T:
    """No error is chained to the library's, which a traceback would print with the secrets of `location`."""

    def is_absent(error: Exception) -> bool:
        """fsspec calls any file on a web server missing that it cannot get at."""
        return isinstance(error, FileNotFoundError) and status_of(error) in (None, 404, 410)

    def is_passing(error: Exception) -> bool:
        return not (isinstance(error, MemoryError | SourceError) or is_absent(error) or advice_if_hopeless(error))

    try:
        return retry(label, request, is_passing, _RETRY_DELAYS)
    except (MemoryError, SourceError):
        raise
    except Exception as error:
        if is_absent(error):
            raise FileNotFoundError(label) from None
        status = f" ({status_of(error)})" if status_of(error) else ""
        advice = advice_if_hopeless(error) or "Check the network, then run again with --resume."
        kind = ForbiddenError if is_forbidden(error) else SourceError
        raise kind(f"Cannot read {label}{status}: {quoted(error, location)}. {advice}") from None


def advice_if_hopeless(error: BaseException) -> str | None:
    if any("InvalidObjectState" in str(each) or "storage class" in str(each) for each in causes_of(error)):
        return "The object is archived: restore it first."
    if is_forbidden(error) or "Credentials" in type(error).__name__:
        return "Access is denied: check your credentials, and their permissions."
    return "The server's rate limit holds on. Run again later." if status_of(error) == _TOO_MANY_REQUESTS else None
