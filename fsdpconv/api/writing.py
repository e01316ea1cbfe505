"""What the jobs that write a folder share: their options, and the way from weights to OUT."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fsdpconv.api.arguments import check_threads, local_output, shard_size
from fsdpconv.api.conversion import Conversion, summarise
from fsdpconv.api.launchers import own_part
from fsdpconv.errors import OutputError, UsageError
from fsdpconv.job import Job
from fsdpconv.locations import Location, PathLike, local_path
from fsdpconv.notes import Notes
from fsdpconv.options import Options
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.pipeline.results import Result
from fsdpconv.pipeline.stages import verify_source
from fsdpconv.pipeline.values import has_seen_damage
from fsdpconv.problems import Policy
from fsdpconv.regexes import regex
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.text import plural
from fsdpconv.writers.layouts.folder import plan_folder
from fsdpconv.writers.layouts.torch_file import plan_torch_file
from fsdpconv.writers.plan import Part, Plan
from fsdpconv.writers.sinks.local import disk
from fsdpconv.writers.sinks.local.destination import Destination, FileDestination
from fsdpconv.writers.sinks.local.sink import LocalSink
from fsdpconv.writers.sinks.sink import Sink, SinkOptions, deliver

_TRAINING_STATE = regex(r"trainer_state\.json|(optimizer|scheduler)\.(pt|bin)|(rng_state|random_states).*")

Source = Callable[[OpenFiles, Notes], tuple[Job, Result]]
"""Opens what is to be written, and takes it through the steps."""


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """The options, checked."""

    shard_size: int | None
    """None for the one file of to-torch."""
    dry_run: bool
    overwrite: bool
    fsync: bool
    progress: Progress | None
    verify: bool = False
    threads: int | None = None
    resume: bool = False
    part: Part = Part()  # noqa: RUF009 - a tuple
    is_dcp: bool = False
    run_id: str | None = None
    """For --step all: a hash of the run's path, by which a restart knows what a killed job has left."""


def folder_options(
    options: Options, max_shard_size: int | str, part: str | None, distributed: bool, **given: Any
) -> WriteOptions:
    writing = WriteOptions(shard_size=shard_size(max_shard_size), part=own_part(part, distributed), **given)
    check_threads(writing.threads)
    if writing.verify and options.no_crc:
        raise UsageError("--verify checks every CRC, so it cannot go with --no-crc.")
    return writing


def write(
    source: Source, out: PathLike, writing: WriteOptions, policy: Policy, planner: Callable[..., Plan] = plan_folder
) -> Conversion:
    """`planner` takes what `plan_folder` does."""
    started, notes, part = time.monotonic(), Notes(policy), writing.part
    with OpenFiles() as open_files:
        existing, make_sink = _prepare(out, writing, open_files)
        job, result = source(open_files, notes)
        notes.enforce()
        place = open_files.place(out)
        if writing.shard_size is None:
            plan = plan_torch_file(_file_name(out, open_files), result, job)
        else:
            plan = planner(result, job, writing.shard_size, place, existing)
        if part.of > len(plan.streamed):
            notes.tell(
                f"{plural(len(plan.streamed), 'shard')} cannot occupy {part.of} workers: lower --max-shard-size."
            )
        fingerprint = plan.fingerprint((job.options.fingerprint(), result.fingerprint))
        is_damaged = partial(has_seen_damage, result, job)
        options = SinkOptions(
            fingerprint, part, writing.resume, writing.fsync, writing.verify, is_damaged, writing.run_id
        )
        pool = ThreadPool(writing.threads, writing.progress, remote=open_files.has_remote)
        sink = make_sink(plan, options, pool, notes)
        notes.enforce()
        if writing.dry_run:
            sink.dry_run()
            return summarise(job, result, plan, out, None, started)
        job.begin_checking()
        outcome = deliver(plan, sink, notes, partial(verify_source, result, job))
    return summarise(job, result, plan, out, outcome, started)


def refuse_training_state(out: str, names: list[str]) -> None:
    """For jobs that take many checkpoints. A Trainer's holds safetensors, which --overwrite would replace."""
    if state := [name for name in names if _TRAINING_STATE.fullmatch(name)]:
        raise OutputError(
            f"OUT is {out}, a trainer's checkpoint with {state[0]}. Did you forget OUT? Name a new folder last."
        )


def _file_name(out: PathLike, open_files: OpenFiles) -> str:
    return open_files.place(out).name if is_remote(out) else local_output(out).name


def is_remote(out: PathLike) -> bool:
    return local_path(out) is None


def _prepare(out: PathLike, writing: WriteOptions, open_files: OpenFiles) -> tuple[list[str], Callable[..., Sink]]:
    """Refuses an OUT that will not do, before anything is read. Gives what it holds, and the maker of its sink."""
    is_file, continues = writing.shard_size is None, writing.resume or writing.part.of > 1
    if is_remote(out):
        from fsdpconv.writers.sinks.remote.folder import RemoteFolder
        from fsdpconv.writers.sinks.remote.sink import RemoteSink

        folder = RemoteFolder(Location(out), open_files, overwrite=writing.overwrite, is_file=is_file)
        folder.refuse_checkpoint(but_ours=writing.is_dcp)
        if not continues:
            folder.refuse_occupied()
        return folder.entries(), partial(RemoteSink, folder)
    kind = FileDestination if is_file else Destination
    destination = kind(local_output(out), str(Location(out)), writing.overwrite, open_files)
    with disk.writing(destination.label):
        destination.refuse_checkpoint(but_ours=writing.is_dcp)
        if not continues:
            destination.refuse_occupied()
        return destination.entries(), partial(LocalSink, destination)
