"""What went wrong with an upload, in one line, and whether it is worth another try."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from fsdpconv.errors import Error, OutputError
from fsdpconv.locations import quoted
from fsdpconv.storage.retries import kinds_of, patiently, status_of

_T = TypeVar("_T")
_AGAIN = "Run the same command again: files that arrived are not sent twice."
_DELAYS = (1.0, 4.0, 15.0)
PASSING = (None, 408, 500, 502, 503, 504)
"""None stands for a connection that broke or timed out."""


def persistently(repo_id: str, request: Callable[[], _T], passing: Collection[int | None] = PASSING) -> _T:
    for delay in _DELAYS:
        try:
            return patiently(repo_id, request)
        except Exception as error:
            status = status_of(error)
            if status not in passing or (status is None and not _is_of_the_network(error)):
                raise
            time.sleep(delay)
    return request()


def _is_of_the_network(error: BaseException) -> bool:
    kinds = kinds_of(error)
    return "OfflineMode" not in kinds and any(word in kinds for word in ("Connect", "Timeout", "Transport", "Protocol"))


@contextmanager
def explained(repo_id: str, token: str | None) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # The client's classes, and its HTTP library, differ between its releases.
        message = _explain(error, repo_id)
        # Not chained: an HTTP library's exception can carry the request's headers.
        raise OutputError(message.replace(token.strip(), "<token>") if token else message) from None


def _explain(error: BaseException, repo_id: str) -> str:
    status, kinds = status_of(error) or 0, kinds_of(error)
    detail = quoted(Exception(getattr(error, "server_message", None) or error))
    if status == 401:
        return "The Hub did not accept the token (401): it is wrong or has expired. Run `hf auth login` again."
    if status in (403, 404):
        return (
            f"The token has no permission to write to {repo_id}, or there is no such namespace ({status}: {detail}). "
            "Use a token with write access, and your own name or organisation."
        )
    if status == 429:
        return f"The Hub's rate limit was reached (429). Wait a few minutes. {_AGAIN}"
    if status >= 500:
        return f"The Hub had a server error ({status}). {_AGAIN}"
    if "OfflineMode" in kinds:
        return "HF_HUB_OFFLINE is set, so the network cannot be used. Unset it to push."
    if not status and _is_of_the_network(error):
        return f"Could not reach the Hub ({detail}). Check the network and any proxy. {_AGAIN}"
    return f"The upload to {repo_id} failed: {detail}. {_AGAIN}"
