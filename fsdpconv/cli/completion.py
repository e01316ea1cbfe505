"""--install-completion and --show-completion."""

import os
from pathlib import Path

import click
from click.shell_completion import get_completion_class

from fsdpconv.errors import UsageError
from fsdpconv.writers.sinks.local import disk

# Where each shell's script goes, and the file that must read it, if the shell does not look there by itself.
_HOMES = {
    "bash": (".bash_completions/fsdpconv.sh", ".bashrc"),
    "zsh": (".zfunc/_fsdpconv", ".zshrc"),
    "fish": (".config/fish/completions/fsdpconv.fish", None),
}


def _shell() -> str:
    return os.path.basename(os.environ.get("SHELL", ""))


def script(app: click.Command) -> str:
    kind = get_completion_class(_shell())
    if kind is None or _shell() not in _HOMES:
        raise UsageError(f"Completion is for {', '.join(_HOMES)}, and the variable SHELL names none of them.")
    return kind(app, {}, "fsdpconv", "_FSDPCONV_COMPLETE").source()


def install(app: click.Command) -> str:
    """Gives what to tell the user."""
    text, (home, startup) = script(app), _HOMES[_shell()]
    path = Path.home() / home
    with disk.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if startup:
            with (Path.home() / startup).open("ab+") as file:
                file.seek(0)
                if home.encode() not in file.read():
                    start = "autoload -Uz compinit && compinit\n" if _shell() == "zsh" else ""
                    file.write(f"\n{start}source ~/{home}\n".encode())
    return f"Wrote {path}. Completion works in the next shell that you start."
