"""The command line as typer sees it: help, completion and usage errors."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fsdpconv.cli import commands, quick
from fsdpconv.cli.options import OTHER, USUAL, Command, Parameter
from fsdpconv.errors import UsageError
from fsdpconv.tensors import kernels
from fsdpconv.version import VERSION


def _show_version(wanted: bool) -> None:
    if wanted:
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


def _declared(parameter: Parameter) -> inspect.Parameter:
    kind: Any = list[str] if parameter.kind is list else parameter.kind
    if parameter.positional:
        default = typer.Argument(metavar=parameter.metavar, help=parameter.help)
    else:
        unset = False if kind is bool else None
        default = typer.Option(
            unset, parameter.flag, metavar=parameter.metavar, help=parameter.help, show_default=False
        )
    return inspect.Parameter(parameter.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _callback(command: Command) -> Callable[..., None]:
    def callback(**arguments: Any) -> None:
        given = {name: value for name, value in arguments.items() if value not in (None, [], ()) and value is not False}
        raise typer.Exit(command.run(**given))

    parameters = [_declared(parameter) for parameter in command.parameters]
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


def build_app() -> typer.Typer:
    app = typer.Typer(
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in commands.NAMES:
        command = commands.load(name)
        app.command(name, cls=_with_grouped_help(command), short_help=command.summary)(_callback(command))
    return app


def run_app(arguments: list[str]) -> int:
    """The exit status. What typer finds wrong with the command line is raised as our own error."""
    # typer does not export its usage error, whose home differs between its releases.
    usage_error: Any = typer.BadParameter.__base__
    if arguments and not arguments[0].startswith("-") and arguments[0] not in commands.NAMES:
        raise UsageError(commands.describe_unknown(arguments[0]))
    try:
        return int(build_app()(arguments, prog_name="fsdpconv", standalone_mode=False) or 0)
    except typer.Abort:
        raise KeyboardInterrupt from None
    except usage_error as error:
        command = error.ctx.command_path if error.ctx else "fsdpconv"
        message = error.format_message().rstrip(".")
        if type(error).__name__ == "MissingParameter" and arguments[0] in commands.NAMES:
            message = quick.describe_missing(commands.load(arguments[0]), arguments[1:]) or message
        raise UsageError(f"{message}. See `{command} --help`.") from None
