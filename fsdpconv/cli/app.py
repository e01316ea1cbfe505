"""The commands."""

from typing import Annotated

import typer

from fsdpconv.cli.check import check
from fsdpconv.cli.diff import diff
from fsdpconv.cli.inspect import inspect
from fsdpconv.cli.push import push
from fsdpconv.cli.to_safetensors import to_safetensors
from fsdpconv.cli.to_torch import to_torch
from fsdpconv.version import VERSION

COMMANDS = {
    command.__name__.replace("_", "-"): command for command in (to_safetensors, inspect, check, diff, to_torch, push)
}


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fsdpconv {VERSION}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Convert PyTorch FSDP checkpoints to Hugging Face safetensors, without a GPU or the model's worth of memory.

    \b
    Examples:
      fsdpconv inspect checkpoint-500
      fsdpconv to-safetensors checkpoint-500 out --model Qwen/Qwen3-8B
    """


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name, command in COMMANDS.items():
        app.command(name)(command)
    return app
