"""Parses the command line with typer, which also gives the help and the shell's completion."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fsdpconv.cli import commands
from fsdpconv.cli.options import Command
from fsdpconv.errors import UsageError
from fsdpconv.options import OTHER, USUAL
from fsdpconv.version import VERSION


def _show_version(wanted: bool) -> None:
    if wanted:
        from fsdpconv.tensors import kernels

        print(f"fsdpconv {VERSION}\n{kernels.in_use()}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Convert what a trainer left to Hugging Face safetensors, without a GPU or the model's worth of memory.

    \b
    Examples:
      fsdpconv inspect checkpoint-500
      fsdpconv to-safetensors checkpoint-500 out --model Qwen/Qwen3-8B
    """


def _callback(name: str, command: Command) -> Callable[..., None]:
    """typer reads a command's parameters from a function's signature, so this makes one."""
    positionals = [parameter for parameter in command.parameters if parameter.positional]

    def callback(words: list[str] | None, **options: Any) -> None:
        # The arguments come as one list. typer would fill them from the end, and blame SRC for a missing OUT.
        words = words or []
        spare, see = (
            len(words) - len(positionals),
            f"the command takes {command.arguments}. See `fsdpconv {name} --help`.",
        )
        if spare < 0:
            absent = " and ".join(str(parameter.metavar) for parameter in positionals[spare:])
            raise UsageError(f"{absent} {'is' if spare == -1 else 'are'} missing: {see}")
        if spare and positionals[0].kind is not list:
            raise UsageError(f"Got an unexpected extra argument ({words[-1]}): {see}")
        values = [words[: spare + 1] if positionals[0].kind is list else words[0], *words[spare + 1 :]]
        given = {name: value for name, value in options.items() if value not in (None, [], ()) and value is not False}
        raise typer.Exit(
            command.run(**given, **{each.name: value for each, value in zip(positionals, values, strict=True)})
        )

    declared: dict[str, tuple[Any, Any]] = {"words": (list[str], typer.Argument(None))}
    for each in command.parameters:
        if not each.positional:
            option = typer.Option(False if each.kind is bool else None, each.flag, help=each.help)
            declared[each.name] = (list[str] if each.kind is list else each.kind, option)
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter(key, keyword, default=default, annotation=kind) for key, (kind, default) in declared.items()
    ]
    callback.__doc__, vars(callback)["__signature__"] = command.run.__doc__, inspect.Signature(parameters)
    callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return callback


def _with_grouped_help(command: Command) -> type[TyperCommand]:
    class Grouped(TyperCommand):
        def collect_usage_pieces(self, ctx: Any) -> list[str]:
            return [command.arguments, "[OPTIONS]"]

        def format_options(self, ctx: Any, formatter: Any) -> None:
            sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], USUAL: []}
            for each in sorted(command.parameters, key=lambda each: each.group == OTHER):
                term = each.shown if each.positional else f"{each.flag} {each.metavar or ''}".rstrip()
                sections.setdefault("Arguments" if each.positional else each.group, []).append((term, each.help))
            sections[OTHER].append(("-h, --help", "Show this help."))
            for heading, rows in sections.items():
                with formatter.section(heading):
                    formatter.write_dl(rows)

    return Grouped


def build_app(names: Iterable[str] = commands.NAMES) -> typer.Typer:
    app = typer.Typer(
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in names:
        command = commands.load(name)
        app.command(name, cls=_with_grouped_help(command), short_help=command.summary)(_callback(name, command))
    return app


def run_app(arguments: list[str]) -> int:
    """The exit status. What typer finds wrong with the command line is raised as our own error."""
    # typer does not export its usage error, whose home differs between its releases.
    usage_error: Any = typer.BadParameter.__base__
    if not arguments[0].startswith("-") and arguments[0] not in commands.NAMES:
        raise UsageError(commands.describe_unknown(arguments[0]))
    try:
        # Only the command that is wanted is imported.
        names = arguments[:1] if arguments[0] in commands.NAMES else commands.NAMES
        return int(build_app(names)(arguments, prog_name="fsdpconv", standalone_mode=False) or 0)
    except typer.Abort:
        raise KeyboardInterrupt from None
    except usage_error as error:
        command = error.ctx.command_path if error.ctx else "fsdpconv"
        message = error.format_message().rstrip(".")
        raise UsageError(f"{message}. See `{command} --help`.") from None
