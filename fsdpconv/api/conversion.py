"""The result of a job that writes."""

import os
import time
from dataclasses import dataclass

from fsdpconv.api.source import Source
from fsdpconv.storage.open_files import PathLike
from fsdpconv.tensors.lazy import Tensors


@dataclass(frozen=True)
class WrittenFile:
    name: str
    bytes: int
    tensors: int = 0
    origin: str | None = None
    """The folder or Hub id that a side file was copied from."""


@dataclass(frozen=True)
class Conversion:
    """What a conversion wrote, or with `dry_run` would write."""

    source: str
    format: str
    key: str
    output: str
    complete: bool
    """Whether the output is in place. False for a dry run, and for a worker that was not the last to finish."""
    dry_run: bool
    tensors: int
    parameters: int
    bytes: int
    files: list[WrittenFile]
    config_changes: list[str]
    notes: list[str]
    warnings: list[str]
    seconds: float


def summarise(
    source: Source, out: PathLike, tensors: Tensors, files: list[WrittenFile], started: float, *, dry_run: bool
) -> Conversion:
    return Conversion(
        source=str(source.candidate),
        format=source.checkpoint.format,
        key=source.selection.key,
        output=os.fspath(out),
        complete=not dry_run,
        dry_run=dry_run,
        tensors=len(tensors),
        parameters=sum(tensor.numel for tensor in tensors.values()),
        bytes=sum(tensor.nbytes for tensor in tensors.values()),
        files=files,
        config_changes=[],
        notes=source.notes.decisions,
        warnings=source.notes.warnings,
        seconds=round(time.monotonic() - started, 3),
    )
