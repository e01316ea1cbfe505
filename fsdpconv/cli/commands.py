"""The commands, each imported when it is wanted."""

from importlib import import_module

from fsdpconv.cli.options import Command

NAMES = ("to-safetensors", "inspect", "check", "diff", "to-torch", "push")


def load(name: str) -> Command:
    command: Command = import_module(f"fsdpconv.cli.{name.replace('-', '_')}").COMMAND
    return command
