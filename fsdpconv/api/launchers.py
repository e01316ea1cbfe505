"""Which part of a conversion is this process's: by --part, or by the variables that its launcher has set."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fsdpconv.errors import UsageError
from fsdpconv.writers.plan import Part

_MOST_ANCESTORS = 32


class _Launcher(NamedTuple):
    name: str
    rank: str
    size: str
    sign: str | None = None
    """A third variable, where others set the first two as well."""

    def values(self, environment: Mapping[str, str]) -> tuple[str, str] | None:
        if not all(environment.get(name) for name in (self.rank, self.size, self.sign or self.rank)):
            return None
        return environment[self.rank], environment[self.size]


_TORCHRUN = _Launcher("torchrun", "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")
_BY_HAND = _Launcher("RANK and WORLD_SIZE", "RANK", "WORLD_SIZE")
_OPEN_MPI = _Launcher("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
_PMI = _Launcher("PMI_RANK and PMI_SIZE", "PMI_RANK", "PMI_SIZE")
_SRUN = _Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
# A batch script has these too, as task 0, and hands them down to all that it starts. So they count only alone.
_SLURM_JOB = _Launcher("Slurm", "SLURM_PROCID", "SLURM_NTASKS")

_Claims = dict[_Launcher, tuple[str, str]]


def own_part(part: str | None, distributed: bool) -> Part:
    if part is not None and distributed:
        raise UsageError("Give either --part or --distributed.")
    if distributed:
        part = "/".join(_from_launcher())
    match = re.fullmatch(r"([0-9]{1,7})/([0-9]{1,7})", (part or "0/1").strip())
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--part takes I/N with I from 0 to N - 1, not {part!r}.")
    return Part(int(match[1]), int(match[2]))


def _from_launcher() -> tuple[str, str]:
    claims = _claims(_TORCHRUN, _OPEN_MPI, _PMI, _SRUN)
    if _TORCHRUN not in claims:
        claims |= _claims(_BY_HAND)
    claims = claims or _claims(_SLURM_JOB)
    if not claims:
        raise UsageError("--distributed needs torchrun, srun or mpirun to say which worker this is. Or use --part I/N.")
    for narrowed in (_innermost_by_ancestry, _with_several_workers, _innermost_by_custom):
        if len(set(claims.values())) > 1:
            claims = narrowed(claims) or claims
    if len(set(claims.values())) > 1:
        accounts = ", and ".join(f"{rank}/{size} by {launcher.name}" for launcher, (rank, size) in claims.items())
        raise UsageError(
            f"It is unclear which worker this is: {accounts}. Unset the variables that were only inherited, "
            "or give each worker its --part I/N in place of --distributed."
        )
    return next(iter(claims.values()))


def _claims(*launchers: _Launcher) -> _Claims:
    return {launcher: values for launcher in launchers if (values := launcher.values(os.environ))}


def _innermost_by_ancestry(claims: _Claims) -> _Claims:
    """Going up through the parent processes, the innermost launcher's variables are the first to be absent."""
    for environment in _ancestors():
        newest = {launcher: values for launcher, values in claims.items() if launcher.values(environment) != values}
        # A job script that exports RANK=0 looks like a launcher, but a real one numbers its local workers too.
        if list(newest) == [_BY_HAND] and "LOCAL_RANK" not in os.environ:
            break
        if newest:
            return newest
    return claims


def _ancestors() -> Iterator[dict[str, str]]:
    """The environments that this process's parents were started with, nearest first, as far as Linux shows them."""
    process = os.getppid()
    with suppress(OSError, ValueError, IndexError):
        for _ in range(_MOST_ANCESTORS):
            entries = os.fsdecode(Path(f"/proc/{process}/environ").read_bytes()).split("\0")
            yield {name: value for name, _, value in (entry.partition("=") for entry in entries)}
            process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _with_several_workers(claims: _Claims) -> _Claims:
    """A launcher of one task, such as `srun --pty bash`, only gave the other its shell."""
    return {launcher: values for launcher, values in claims.items() if values[1] != "1" or launcher is _TORCHRUN}


def _innermost_by_custom(claims: _Claims) -> _Claims:
    """People start torchrun with srun or mpirun, and mpirun starts its own daemons with srun. Never the reverse."""
    if _TORCHRUN in claims:
        return {_TORCHRUN: claims[_TORCHRUN]}
    if _BY_HAND in claims:
        return claims
    # srun sets PMI's variables too, to the same values as its own.
    return {launcher: values for launcher, values in claims.items() if values != claims.get(_SRUN)}
