"""The Hugging Face Hub: a model on it, and what the client's errors mean."""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

from fsdpconv.errors import Error, OutputError, SourceError
from fsdpconv.locations import quoted
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.storage.overlay import Overlay
from fsdpconv.storage.retries import causes_of, retry, retry_read, status_of

_STEP = r"[A-Za-z0-9][\w.-]*"
# gpt2, Org/Model, Org/Pipeline/unet, Org/Model@refs/pr/3
HUB_ID = regex(rf"(?P<repository>{_STEP}(/{_STEP})?)(/(?P<subfolder>{_STEP}))?(@(?P<revision>[\w./-]+))?")
SMALL_FILES = [
    "*.json",
    "*.txt",
    "*.model",
    "*.jinja",
    "*.py",
    "*.tiktoken",
    "*.spm",
    "*.codes",
    "tokenizer.model.v*",
    "*.tokenizer",
    "spk_dict.pt",
    "language_model/*",
    "speaker_embeddings/*",
]


class HubModel:
    """At one commit. Its small files are downloaded, and its weights are only ever read by range."""

    def __init__(self, name: re.Match[str], open_files: OpenFiles, option: str) -> None:
        """`name` is a match of HUB_ID, which was given for `option`."""
        self._repository, self._open_files, self.subfolder = name["repository"], open_files, name["subfolder"]
        snapshot = _download(name, option)
        self.commit = os.path.basename(snapshot)
        self.cache = open_files.place(snapshot)

    @cached_property
    def files(self) -> Place:
        """All of the commit's, each from the cache if it is there."""
        return Overlay(self.cache, self._open_files.place(f"hf://{self._full_id()}@{self.commit}"))

    def _full_id(self) -> str:
        """The Hub still answers to old ids such as gpt2, but its file system does not."""
        from huggingface_hub import model_info

        if "/" in self._repository:
            return self._repository
        return str(retry_read(self._repository, lambda: model_info(self._repository, revision=self.commit)).id)


def _download(name: re.Match[str], option: str) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    def request() -> str:
        return str(snapshot_download(name["repository"], revision=name["revision"], allow_patterns=SMALL_FILES))

    bars_were_on = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        return retry(name[0], request, lambda _: False, ())
    except Exception as error:  # The client's classes differ between its releases.
        raise SourceError(f"{option} {name[0]} does not exist as a folder, and {_cause(error)}".lstrip()) from None
    finally:
        if bars_were_on:
            enable_progress_bars()


def _cause(error: Exception) -> str:
    from huggingface_hub import constants, errors

    status = status_of(error)
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set and the cache does not have it. Unset that, or download the model first."
    if _is_caused_by(error, errors.GatedRepoError):
        return "on the Hub it is gated. Accept its terms on its page, and run `hf auth login`."
    if _is_caused_by(error, errors.RevisionNotFoundError):
        return "the Hub has no such revision of it."
    if _is_caused_by(error, errors.RepositoryNotFoundError) or status in (401, 404):
        return "the Hub has no such model. Check the spelling; for a private one, run `hf auth login`."
    if status == 403:
        return "the Hub denies access to it (403). Check the token's permissions."
    if status:
        return f"the Hub answered with error {status}. Try again later."
    return "the Hub could not be reached. Check the spelling, the network and any proxy."


_T = TypeVar("_T")
_AGAIN = "Run the same command again: files that arrived are not sent twice."
_DELAYS = (1.0, 4.0, 15.0)
PASSING = (None, 408, 500, 502, 503, 504)
"""None stands for a connection that broke or timed out."""


def retry_upload(repo_id: str, request: Callable[[], _T], passing: Collection[int | None] = PASSING) -> _T:
    def is_passing(error: Exception) -> bool:
        status = status_of(error)
        return status in passing and (status is not None or _is_of_the_network(error))

    return retry(repo_id, request, is_passing, _DELAYS)


def _is_caused_by(error: BaseException, *kinds: type[BaseException]) -> bool:
    return any(isinstance(cause, kinds) for cause in causes_of(error))


def _is_of_the_network(error: BaseException) -> bool:
    from huggingface_hub import errors, get_session

    # The client is built on requests before release 1, and on httpx since.
    library = next(
        name for kind in type(get_session()).__mro__ if (name := kind.__module__.partition(".")[0]) != "huggingface_hub"
    )
    failure = getattr(sys.modules[library], "TransportError", None) or sys.modules[library].RequestException
    is_offline = _is_caused_by(error, errors.OfflineModeIsEnabled)
    return not is_offline and _is_caused_by(error, ConnectionError, TimeoutError, failure)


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
    from huggingface_hub.errors import OfflineModeIsEnabled

    status = status_of(error) or 0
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
    if _is_caused_by(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, so the network cannot be used. Unset it to push."
    if not status and _is_of_the_network(error):
        return f"Could not reach the Hub ({detail}). Check the network and any proxy. {_AGAIN}"
    return f"The upload to {repo_id} failed: {detail}. {_AGAIN}"
