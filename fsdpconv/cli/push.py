import os
import sys
from typing import Annotated

import typer

from fsdpconv.api.push import push as upload
from fsdpconv.cli.options import Json
from fsdpconv.cli.output import is_styled, say, say_json, say_notes, table
from fsdpconv.text import plural, size, some


def push(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A converted folder.")],
    repo_id: Annotated[str, typer.Argument(metavar="REPO_ID", help="Such as my-name/my-model.")],
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public.")] = False,
    revision: Annotated[str | None, typer.Option(metavar="BRANCH", help="Created if need be.")] = None,
    create_pr: Annotated[bool, typer.Option("--create-pr", help="Open a pull request.")] = False,
    message: Annotated[str | None, typer.Option(metavar="TEXT", help="The commit message.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files, and use no network.")] = False,
    as_json: Json = False,
) -> None:
    """Upload a converted folder to the Hugging Face Hub.

    \b
    Example:
      fsdpconv push out my-name/my-model --revision step-500
    """
    if not is_styled(sys.stderr):  # huggingface_hub draws the progress bars.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    result = upload(
        folder, repo_id, public=public, revision=revision, create_pr=create_pr, message=message, dry_run=dry_run
    )
    if as_json:
        say_json(result)
        return
    say_notes(result.notes)
    contents = f"{plural(len(result.files), 'file')} ({size(result.bytes)})"
    if result.url is None:
        say(f"Would upload {contents} to {repo_id}:")
        table([name] for name in result.files)
        return
    if result.removed:
        say(f"Removed the stale {some(result.removed)}.")
    say(f"Pushed {contents}.")
    say(result.url, wrap=False)
