"""The commands, each imported when it is wanted."""

import os
from importlib import import_module

from fsdpconv.cli.options import Command

NAMES = ("to-safetensors", "inspect", "check", "diff", "average", "to-dcp", "to-torch", "push")
_OTHER_WORDS = {
    **dict.fromkeys(
        ("convert", "merge", "merge-weights", "consolidate", "export", "to-hf", "unshard"), "to-safetensors"
    ),
    **dict.fromkeys(("info", "ls", "list", "show"), "inspect"),
    **dict.fromkeys(("verify", "validate", "run"), "check"),
    "compare": "diff",
    "upload": "push",
    "reshard": "to-dcp",
    "soup": "average",
}


def describe_unknown(word: str) -> str:
    from difflib import get_close_matches

    known = {name: name for name in NAMES} | _OTHER_WORDS
    close = get_close_matches(word.lower(), known, 1, 0.7)
    meant = known[close[0]] if close else "to-safetensors" if os.path.exists(word) else None
    advice = f"Did you mean `fsdpconv {meant}`?" if meant else f"The commands are {', '.join(NAMES)}."
    return f"No such command {word!r}. {advice}"


def load(name: str) -> Command:
    command: Command = import_module(f"fsdpconv.cli.{name.replace('-', '_')}").COMMAND
    return command
