"""Reads a well-formed command line without typer, whose start-up takes a quarter as long as converting 2 GB.

Anything else goes to typer, which has the help, the completion and the usage errors.
"""

from fsdpconv.cli.options import Arguments, Command


def parse(command: Command, words: list[str]) -> Arguments | None:
    options = {parameter.flag: parameter for parameter in command.parameters if not parameter.positional}
    given: Arguments = {}
    loose, remaining = [], iter(words)
    for word in remaining:
        if not word.startswith("-"):
            loose.append(word)
            continue
        flag, equals, attached = word.partition("=")
        option = options.get(flag)
        if option is None or (option.kind is bool and equals):
            return None
        value = True if option.kind is bool else attached if equals else next(remaining, None)
        if value is None:
            return None
        try:
            given[option.name] = [*given.get(option.name, ()), value] if option.kind is list else option.kind(value)
        except ValueError:
            return None
    positionals = [parameter for parameter in command.parameters if parameter.positional]
    several = len(loose) - len(positionals) + 1
    if several < 1 or (several > 1 and positionals[0].kind is not list):
        return None
    values = [loose[:several] if positionals[0].kind is list else loose[0], *loose[several:]]
    return given | {parameter.name: value for parameter, value in zip(positionals, values, strict=True)}


def describe_missing(command: Command, words: list[str]) -> str | None:
    """typer fills the arguments from the end, and so blames the first one for the absence of the last."""
    wanted = [parameter.metavar for parameter in command.parameters if parameter.positional]
    for count in range(1, len(wanted) + 1):
        if parse(command, [*words, *["_"] * count]) is not None:
            absent = " and ".join(map(str, wanted[-count:]))
            return f"{absent} {'is' if count == 1 else 'are'} missing: the command takes {command.arguments}"
    return None
