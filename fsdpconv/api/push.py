"""push."""

import os
from dataclasses import dataclass
from pathlib import Path

from fsdpconv.errors import UsageError
from fsdpconv.hub.contents import model_files
from fsdpconv.hub.upload import Upload, send, validate
from fsdpconv.notes import Notes
from fsdpconv.storage.open_files import OpenFiles, PathLike


@dataclass(frozen=True)
class Pushed:
    repo_id: str
    url: str | None
    """The repository, branch or pull request; None for a dry run."""
    dry_run: bool
    files: list[str]
    bytes: int
    removed: list[str]
    notes: list[str]
    warnings: list[str]


def push(
    folder: PathLike,
    repo_id: str,
    *,
    public: bool = False,
    revision: str | None = None,
    create_pr: bool = False,
    message: str | None = None,
    dry_run: bool = False,
) -> Pushed:
    """Check a converted folder and upload its model files in one commit, as `fsdpconv push` does."""
    validate(repo_id)
    if create_pr and revision and revision.startswith("refs/pr/"):
        raise UsageError("--revision names a pull request already, so leave out --create-pr.")
    notes = Notes()
    with OpenFiles() as open_files:
        place = open_files.place(folder)
        files = model_files(place, notes)
        size = sum((place / name).open().size for name in files)
    url, removed = None, list[str]()
    if not dry_run:
        path = Path(os.path.expanduser(folder))
        url, removed = send(Upload(path, files, repo_id, public, revision, create_pr, message or "Upload model"), notes)
    return Pushed(repo_id, url, dry_run, files, size, removed, notes.decisions, notes.warnings)
