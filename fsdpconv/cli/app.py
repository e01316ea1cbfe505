"""Parses the command line with click, which also gives the help and the shell's completion."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import click

from fsdpconv.cli import commands
from fsdpconv.cli.options import Command
from fsdpconv.errors import UsageError
from fsdpconv.options import OTHER, USUAL
from fsdpconv.version import VERSION

_HELP = """Convert what a trainer left to Hugging Face safetensors, without a GPU or the model's worth of memory.

\b
Examples:
  fsdpconv inspect checkpoint-500
  fsdpconv to-safetensors checkpoint-500 out --model Qwen/Qwen3-8B
"""
_ROOT_FLAGS = {
    "version": "Print the version.",
    "install-completion": "Set up completion for your shell.",
    "show-completion": "Print the script that does so.",
}


def _answer(flag: str, context: click.Context, _: click.Parameter, is_given: bool) -> None:
    if not is_given or context.resilient_parsing:
        return
    if flag == "version":
        from fsdpconv.tensors import kernels

        print(f"fsdpconv {VERSION}\n{kernels.in_use()}")
    else:
        from fsdpconv.cli import completion

        print(completion.script(context.command) if flag == "show-completion" else completion.install(context.command))
    context.exit()


def _run(name: str, command: Command, /, words: tuple[str, ...], **options: Any) -> int:
    """The arguments come as one list. click would fill them from the end, and blame SRC for a missing OUT."""
    positionals = [parameter for parameter in command.parameters if parameter.positional]
    spare, see = len(words) - len(positionals), f"the command takes {command.arguments}. See `fsdpconv {name} --help`."
    if spare < 0:
        absent = " and ".join(str(parameter.metavar) for parameter in positionals[spare:])
        raise UsageError(f"{absent} {'is' if spare == -1 else 'are'} missing: {see}")
    if spare and positionals[0].kind is not list:
        raise UsageError(f"Got an unexpected extra argument ({words[-1]}): {see}")
    values = [list(words[: spare + 1]) if positionals[0].kind is list else words[0], *words[spare + 1 :]]
    given = {name: value for name, value in options.items() if value not in (None, ()) and value is not False}
    return command.run(**given, **{each.name: value for each, value in zip(positionals, values, strict=True)})


class _Subcommand(click.Command):
    """With its options under headings."""

    def __init__(self, name: str, command: Command) -> None:
        parameters: list[click.Parameter] = [click.Argument(["words"], nargs=-1, type=click.Path(readable=False))]
        for each in command.parameters:
            if each.kind is bool:
                parameters.append(click.Option([each.flag], is_flag=True))
            elif not each.positional:
                kind = str if each.kind is list else each.kind
                parameters.append(click.Option([each.flag], type=kind, multiple=each.kind is list))
        run = partial(_run, name, command)
        super().__init__(name, None, run, parameters, help=command.run.__doc__, short_help=command.summary)
        self._command = command

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [self._command.arguments, "[OPTIONS]"]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], USUAL: []}
        for each in sorted(self._command.parameters, key=lambda each: each.group == OTHER):
            term = each.shown if each.positional else f"{each.flag} {each.metavar or ''}".rstrip()
            sections.setdefault("Arguments" if each.positional else each.group, []).append((term, each.help))
        sections[OTHER].append(("-h, --help", "Show this help."))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


class _App(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # The most used come first.


def _build_app(names: Iterable[str]) -> click.Group:
    flags: list[click.Parameter] = [
        click.Option([f"--{flag}"], is_flag=True, expose_value=False, callback=partial(_answer, flag), help=text)
        for flag, text in _ROOT_FLAGS.items()
    ]
    subcommands = [_Subcommand(name, commands.load(name)) for name in names]
    settings = {"help_option_names": ["-h", "--help"]}
    return _App("fsdpconv", subcommands, params=flags, help=_HELP, context_settings=settings)


def run_app(arguments: list[str]) -> int:
    """The exit status. What click finds wrong with the command line is raised as our own error."""
    if not arguments[0].startswith("-") and arguments[0] not in commands.NAMES:
        raise UsageError(commands.describe_unknown(arguments[0]))
    try:
        # Only the command that is wanted is imported.
        names = arguments[:1] if arguments[0] in commands.NAMES else commands.NAMES
        return int(_build_app(names).main(arguments, prog_name="fsdpconv", standalone_mode=False) or 0)
    except click.Abort:
        raise KeyboardInterrupt from None
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "fsdpconv"
        message = error.format_message().rstrip(".")
        raise UsageError(f"{message}. See `{command} --help`.") from None
