"""to-safetensors."""

import os
import time
from dataclasses import replace
from functools import partial
from typing import Unpack

from fsdpconv.api.arguments import check_threads, local_output, shard_size
from fsdpconv.api.conversion import Conversion, summarise, vouch
from fsdpconv.api.launchers import own_part
from fsdpconv.errors import UsageError
from fsdpconv.notes import Notes
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.pipeline import steps
from fsdpconv.pipeline.job import open_job
from fsdpconv.pipeline.options import ReadOptions, Sources, parse_options
from fsdpconv.storage.open_files import OpenFiles, PathLike
from fsdpconv.text import plural
from fsdpconv.transforms import casting
from fsdpconv.writers.layouts.folder import plan_folder
from fsdpconv.writers.sinks.local import disk
from fsdpconv.writers.sinks.local.destination import Destination
from fsdpconv.writers.sinks.local.sink import LocalSink, Terms
from fsdpconv.writers.sinks.sink import deliver


def convert(
    src: Sources,
    out: PathLike,
    *,
    max_shard_size: int | str = "5GB",
    dry_run: bool = False,
    overwrite: bool = False,
    verify: bool = False,
    fsync: bool = False,
    threads: int | None = None,
    resume: bool = False,
    part: str | None = None,
    distributed: bool = False,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> Conversion:
    """Convert the checkpoint in `src` into the Hugging Face folder `out`, as `fsdpconv to-safetensors` does.

    `progress` is called with the bytes done and the bytes in all. Raises a subclass of `fsdpconv.Error` on refusal.
    """
    started, options, notes = time.monotonic(), parse_options(reading), Notes()
    largest_shard, own = shard_size(max_shard_size), own_part(part, distributed)
    check_threads(threads)
    if verify and options.no_crc:
        raise UsageError("--verify checks every CRC, so it cannot go with --no-crc.")
    with OpenFiles() as open_files:
        destination = Destination(local_output(out), os.fspath(out), overwrite, open_files)
        with disk.writing(out):
            destination.refuse_checkpoint()
            if not resume and own.of == 1:
                destination.refuse_occupied()
            existing = destination.entries()
        job = replace(open_job(src, options, open_files, notes, open_files.place(out)), will_copy=not dry_run)
        weights = steps.run(job)
        plan = plan_folder(weights, job, largest_shard, open_files.place(out), existing)
        if own.of > len(plan.streamed):
            shards = plural(len(plan.streamed), "shard")
            notes.tell(f"{shards} cannot occupy {own.of} workers: lower --max-shard-size.")
        fingerprint = plan.fingerprint((options.identity(), weights.identity))
        terms = Terms(fingerprint, own, resume, fsync, read_back=verify, gave_warning=casting.has_overflowed)
        pool = ThreadPool(threads, progress, remote=open_files.has_remote)
        sink = LocalSink(destination, plan, terms, pool, notes)
        job.refuse_warnings()
        if dry_run:
            sink.rehearse()
            return summarise(job, weights, plan, out, None, started)
        job.begin_checking()
        outcome = deliver(plan, sink, notes, partial(vouch, job, weights, every_crc=verify))
    return summarise(job, weights, plan, out, outcome, started)
