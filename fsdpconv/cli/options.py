"""How a command declares its parameters, and those that several commands share."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple

from fsdpconv.errors import UsageError
from fsdpconv.options import OTHER, USUAL, Options

RESULT = "The result"


class Parameter(NamedTuple):
    name: str
    """The keyword that the command receives."""
    kind: type
    """bool for a flag; list for a repeatable option, or an argument of several words."""
    help: str
    metavar: str | None = None
    positional: bool = False
    group: str = USUAL
    """Its heading in the help."""

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def shown(self) -> str:
        """An argument, as the usage line has it."""
        return f"{self.metavar}{'...' if self.kind is list else ''}"


class Command(NamedTuple):
    """`run` returns the exit status, and gets only the parameters that were given. Its docstring is the help."""

    run: Callable[..., int]
    parameters: tuple[Parameter, ...]

    @property
    def arguments(self) -> str:
        return " ".join(parameter.shown for parameter in self.parameters if parameter.positional)

    @property
    def summary(self) -> str:
        """The first sentence of the help, of which `python -OO` leaves none."""
        first_line = (self.run.__doc__ or "").partition("\n")[0]
        sentence, full_stop, _ = first_line.partition(". ")
        return sentence + full_stop.strip()


Arguments = dict[str, Any]


def grouped(heading: str, *parameters: Parameter) -> tuple[Parameter, ...]:
    return tuple(parameter._replace(group=heading) for parameter in parameters)


def with_fsync(arguments: Arguments) -> Arguments:
    """The two flags as the one keyword."""
    if arguments.get("fsync") and arguments.get("no_fsync"):
        raise UsageError("--fsync and --no-fsync contradict each other.")
    kept = {name: value for name, value in arguments.items() if name != "no_fsync"}
    return kept | {"fsync": not arguments.get("no_fsync")}


SOURCE = Parameter(
    "src",
    list,
    "What the trainer left: a folder, a file, a URL or a Hub id. Several are the parts of one.",
    "SRC",
    True,
)
OUT = Parameter("out", str, "The folder to write, or a URL such as s3://bucket/model.", "OUT", True)
DRY_RUN = Parameter("dry_run", bool, "Print the plan and write nothing.")
JSON = Parameter("json", bool, "Print the result as JSON.", group=OTHER)
THREADS = Parameter(
    "threads",
    int,
    "How many to work with. Default: 2 to 8, by cores and by whether the source is cached; 16 for a URL.",
    "N",
    group=OTHER,
)
FSYNC = grouped(
    RESULT,
    Parameter("fsync", bool, "Flush to disk, so that a power cut loses nothing. This is the default."),
    Parameter("no_fsync", bool, "Do not wait for the disk."),
)
SHARD_SIZE = Parameter("max_shard_size", str, "The largest file, such as 500MiB. Default: 5GB.", "SIZE", group=RESULT)
_KINDS: dict[object, type] = {bool: bool, tuple[str, ...]: list, float | None: float}
READING = tuple(
    Parameter(
        each.name,
        _KINDS.get(each.type, str),
        each.metadata["help"],
        each.metadata["metavar"],
        group=each.metadata["group"],
    )
    for each in fields(Options)
)
WRITING = (
    Parameter("overwrite", bool, "Replace the model that OUT holds."),
    DRY_RUN,
    SHARD_SIZE,
    Parameter("verify", bool, "Read the result back before the commit.", group=RESULT),
    *FSYNC,
    *grouped(
        "Restarting, and many machines",
        Parameter("resume", bool, "Keep the finished shards of a killed run."),
        Parameter("part", str, "Be worker I of N, counted from 0.", "I/N"),
        Parameter("distributed", bool, "Take I/N from torchrun, srun or mpirun."),
    ),
    THREADS,
    JSON,
)
