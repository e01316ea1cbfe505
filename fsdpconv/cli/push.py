import os
import sys
from typing import Any

from fsdpconv.api.push import Pushed, push
from fsdpconv.cli.options import JSON, READING, SHARD_SIZE, THREADS, Command, Parameter
from fsdpconv.cli.output import is_styled, say, say_json, say_notes, table
from fsdpconv.text import plural, size, some


def run(*, json: bool = False, **arguments: Any) -> int:
    """Upload a model to the Hugging Face Hub. A checkpoint is converted on the way.

    \b
    Examples:
      fsdpconv push checkpoint-500 my-name/my-model --model Qwen/Qwen3-8B
      fsdpconv push out my-name/my-model --revision step-500
    """
    if not is_styled(sys.stderr):  # huggingface_hub draws the progress bars.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    result = push(**arguments)
    if json:
        say_json(result)
    else:
        _render(result)
    return 0


def _render(result: Pushed) -> None:
    say_notes(result.notes)
    for change in result.config_changes:
        say(change, label="config.json")
    if result.verdict:
        say(result.verdict)
    contents = f"{plural(len(result.files), 'file')} ({size(result.bytes)})"
    if result.url is None:
        say(f"Would upload {contents} to {result.repo_id}:")
        table([name] for name in result.files)
        return
    if result.removed:
        say(f"Removed the stale {some(result.removed)}.")
    say(f"Pushed {contents}.")
    say(result.url, wrap=False)


COMMAND = Command(
    run,
    (
        Parameter("folder", list, "A converted folder, or any checkpoint.", "SRC", True),
        Parameter("repo_id", str, "Such as my-name/my-model.", "REPO_ID", True),
        Parameter("public", bool, "Make a new repository public."),
        Parameter("revision", str, "The branch, which is created if need be.", "BRANCH"),
        Parameter("create_pr", bool, "Open a pull request."),
        Parameter("message", str, "The commit message.", "TEXT"),
        Parameter("dry_run", bool, "List the files, and send nothing."),
        *READING,
        SHARD_SIZE,
        THREADS,
        JSON,
    ),
)
