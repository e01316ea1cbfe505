"""One commit on the Hub, through huggingface_hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fsdpconv.errors import Error, OutputError, UsageError
from fsdpconv.hub.contents import CARD, model_card
from fsdpconv.notes import Notes
from fsdpconv.text import some
from fsdpconv.writers.layouts.layout import is_weight_file

_AGAIN = "Run the same command again: files that arrived are not sent twice."


@dataclass
class Upload:
    folder: Path
    files: list[str]
    repo_id: str
    public: bool
    revision: str | None
    create_pr: bool
    message: str


def validate(repo_id: str) -> None:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise UsageError(f"{repo_id!r} is no repository id. It looks like my-name/my-model.") from error


def send(upload: Upload, notes: Notes) -> tuple[str, list[str]]:
    """The URL of the result, and the files that were removed."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

    with _explained(upload.repo_id, None):
        token = get_token()
    if not token:
        raise OutputError(
            "No Hugging Face token was found. Run `hf auth login`, or set HF_TOKEN to a token that can write."
        )
    api, revision = HfApi(token=token), upload.revision
    with _explained(upload.repo_id, token):
        created = api.create_repo(upload.repo_id, private=not upload.public, exist_ok=True)
        if revision and revision != "main" and not revision.startswith("refs/"):
            api.create_branch(created.repo_id, branch=revision, exist_ok=True)
        existing = api.list_repo_files(created.repo_id, revision=revision)
        # A stale model.safetensors would silently override the new index.
        stale = sorted(name for name in existing if is_weight_file(name) and name not in upload.files)
        if others := [name for name in existing if name.startswith("pytorch_model")]:
            notes.warn(f"The repository also holds {some(others)}, which stay: they may be an older model.")
        operations: list[CommitOperationAdd | CommitOperationDelete] = [CommitOperationDelete(name) for name in stale]
        operations += [CommitOperationAdd(name, upload.folder / name) for name in upload.files]
        if CARD not in upload.files and CARD not in existing:
            operations.append(CommitOperationAdd(CARD, model_card(upload.files, created.repo_id)))
            notes.tell("Added a minimal model card.")
        # Not upload_folder: it may split the work into commits, which leaves a mix of two models in between.
        commit = api.create_commit(
            created.repo_id, operations, commit_message=upload.message, revision=revision, create_pr=upload.create_pr
        )
    return commit.pr_url or (f"{created}/tree/{revision}" if revision else str(created)), stale


@contextmanager
def _explained(repo_id: str, token: str | None) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # The client's classes, and its HTTP library, differ between its releases.
        message = _explain(error, repo_id)
        # Not chained: an HTTP library's exception can carry the request's headers.
        raise OutputError(message.replace(token.strip(), "<token>") if token else message) from None


def _explain(error: BaseException, repo_id: str) -> str:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    status = next(filter(None, (getattr(getattr(cause, "response", None), "status_code", None) for cause in causes)), 0)
    kinds = " ".join(kind.__name__ for cause in causes for kind in type(cause).__mro__)
    detail = " ".join(str(getattr(error, "server_message", None) or error).split())[:300]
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
    if not status and any(word in kinds for word in ("Connect", "Timeout", "Transport", "Protocol")):
        return f"Could not reach the Hub ({detail}). Check the network and any proxy. {_AGAIN}"
    return f"The upload to {repo_id} failed: {detail} {_AGAIN}"
