"""One commit on the Hub, through huggingface_hub. Files are sent one by one, and none shows before the commit."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdpconv.errors import OutputError, UsageError
from fsdpconv.locations import printable, quoted
from fsdpconv.notes import Notes
from fsdpconv.parallel import in_background, result_of
from fsdpconv.storage.hub import PASSING, explained, retry_upload
from fsdpconv.text import size, some
from fsdpconv.writers.sinks.hub.contents import CARD, model_card
from fsdpconv.writers.sinks.hub.stale import stale_files

# The Hub's documented limits.
_SECONDS_OF_SILENCE = 60
_MOST_FILES = 10_000
_LARGEST_FILE = 500 * 10**9
_MOST_INLINE_BYTES = 10**9
ADVISED_FILES = 100


@dataclass(frozen=True)
class Target:
    repo_id: str
    public: bool
    revision: str | None
    create_pr: bool
    message: str

    def validate(self) -> None:
        from huggingface_hub.errors import HFValidationError
        from huggingface_hub.utils import validate_repo_id

        try:
            validate_repo_id(self.repo_id)
        except HFValidationError as error:
            raise UsageError(f"{self.repo_id!r} is no repository id. It looks like my-name/my-model.") from error
        if self.create_pr and self.revision and self.revision.startswith("refs/pr/"):
            raise UsageError("--revision names a pull request already, so leave out --create-pr.")


def require_within_limits(sizes: Mapping[str, int]) -> None:
    if len(sizes) > _MOST_FILES:
        raise OutputError(
            f"The Hub takes {_MOST_FILES:,} files in a folder, and these are {len(sizes):,}. Raise --max-shard-size."
        )
    for name in (name for name in sizes if sizes[name] > _LARGEST_FILE):
        raise OutputError(
            f"{name} has {size(sizes[name])}, and the Hub takes {size(_LARGEST_FILE)}. Lower --max-shard-size."
        )


class Commit:
    def __init__(self, target: Target, names: list[str], notes: Notes, card: bytes | None = None) -> None:
        """Creates the repository and the branch. `names` are all the files that will be added, and `card` is one."""
        from huggingface_hub import HfApi, get_token

        with explained(target.repo_id, None):
            token = get_token()
        if not token:
            raise OutputError(
                "No Hugging Face token was found. Run `hf auth login`, or set HF_TOKEN to a token that can write."
            )
        self._target, self._token, self._api, self._id = target, token, HfApi(token=token), target.repo_id
        self._additions: list[Any] = []
        self._inline_bytes = 0
        if card is not None:
            self._validate(card)
        self._repository = self._ask(self._api.create_repo, private=not target.public, exist_ok=True)
        self._id = self._repository.repo_id
        if target.revision and target.revision != "main" and not target.revision.startswith("refs/"):
            self._ask(self._api.create_branch, branch=target.revision, exist_ok=True)
        existing = self._ask(self._api.list_repo_files, revision=target.revision)
        self.removed = stale_files(existing, names, notes)
        notes.enforce()
        if CARD not in names and CARD not in existing:
            self.add({CARD: model_card(names, self._id)})
            notes.tell("Added a minimal model card.")

    def _ask(self, method: Any, *arguments: Any, **options: Any) -> Any:
        return self._waited_for(lambda: method(self._id, *arguments, **options))

    def _waited_for(self, request: Callable[[], Any], passing: Collection[int | None] = PASSING) -> Any:
        """In another thread, since the client finishes an upload before it heeds Ctrl-C."""
        with explained(self._id, self._token):
            return result_of(in_background(lambda: retry_upload(self._id, request, passing)))

    def _validate(self, card: bytes) -> None:
        """The client would ask the Hub only for the commit, once every weight has been sent."""
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        def request() -> None:
            body = {"content": card.decode(), "repoType": "model"}
            url, headers = f"{constants.ENDPOINT}/api/validate-yaml", build_hf_headers(token=self._token)
            response = get_session().post(url, json=body, headers=headers, timeout=_SECONDS_OF_SILENCE)
            if response.status_code == 400:
                reason = quoted(Exception(response.text.replace(self._token.strip(), "<token>")))
                raise OutputError(
                    f"The Hub rejects the metadata in {CARD}: {reason}. Nothing was sent. Correct it, and push again."
                )
            hf_raise_for_status(response)

        try:
            card.decode()
        except UnicodeError:
            raise OutputError(f"{CARD} is not in UTF-8. Nothing was sent. Save it so, and push again.") from None
        self._waited_for(request)

    def add(self, files: Mapping[str, bytes | Path]) -> None:
        """Sends them, unless the Hub has them already. Afterwards they are no longer needed on disk."""
        from huggingface_hub import CommitOperationAdd

        with explained(self._id, self._token):
            additions = [CommitOperationAdd(name, contents) for name, contents in files.items()]
        target = self._target
        self._ask(self._api.preupload_lfs_files, additions, revision=target.revision, create_pr=target.create_pr)
        # The client would leave these out of the commit without a word, and has no public way to tell.
        ignored = [each.path_in_repo for each in additions if getattr(each, "_should_ignore", False)]
        if ignored := [name for name in ignored if name != CARD]:
            raise OutputError(
                f"The .gitignore of {self._id} covers {some(ignored)}, so the Hub would leave that out. Nothing was "
                "committed. Take the pattern out of that file, and push again."
            )
        for each in additions:
            if each.path_or_fileobj:  # The client empties what it has sent. The rest goes inside the commit.
                self._inline_bytes += each.upload_info.size
                if self._inline_bytes * 4 // 3 > _MOST_INLINE_BYTES:
                    raise OutputError(f"The files that {self._id} keeps outside LFS are too large for one commit.")
                with each.as_file() as opened:
                    each.path_or_fileobj = opened.read()
        self._additions += additions

    def finish(self) -> str:
        """The URL of the result."""
        target = self._target
        # A commit that timed out may have gone through. Another changes nothing, but would open a second request.
        commit = self._waited_for(self._commit, (503,) if target.create_pr else PASSING)
        branch = f"/tree/{target.revision}" if target.revision else ""
        return printable(commit.pr_url or f"{self._repository}{branch}")

    def _commit(self) -> Any:
        """Not upload_folder: it may split the work into commits, which leaves a mix of two models in between."""
        from huggingface_hub import CommitOperationDelete

        target = self._target
        present = self._api.list_repo_files(self._id, revision=target.revision) if self.removed else []
        deletions = [CommitOperationDelete(name) for name in self.removed if name in present]
        return self._api.create_commit(
            self._id,
            [*deletions, *self._additions],
            commit_message=target.message,
            revision=target.revision,
            create_pr=target.create_pr,
        )
