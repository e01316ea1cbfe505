"""to-torch."""

import os
import time
from functools import partial
from typing import Unpack

from fsdpconv.api.arguments import local_output
from fsdpconv.api.conversion import Conversion, summarise, vouch
from fsdpconv.notes import Notes
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.pipeline import steps
from fsdpconv.pipeline.job import open_job
from fsdpconv.pipeline.options import ReadOptions, Sources, parse_options
from fsdpconv.storage.open_files import OpenFiles, PathLike
from fsdpconv.writers.layouts.torch_file import plan_torch_file
from fsdpconv.writers.plan import Part
from fsdpconv.writers.sinks.local import disk
from fsdpconv.writers.sinks.local.destination import FileDestination
from fsdpconv.writers.sinks.local.sink import LocalSink, Terms
from fsdpconv.writers.sinks.sink import deliver


def to_torch(
    src: Sources,
    out: PathLike,
    *,
    dry_run: bool = False,
    overwrite: bool = False,
    fsync: bool = False,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> Conversion:
    """Write one file that `torch.load(weights_only=True)` opens, as `fsdpconv to-torch` does."""
    started, options, notes = time.monotonic(), parse_options(reading), Notes()
    with OpenFiles() as open_files:
        destination = FileDestination(local_output(out), os.fspath(out), overwrite, open_files)
        with disk.writing(out):
            destination.refuse_checkpoint()
            destination.refuse_occupied()
        job = open_job(src, options, open_files, notes)
        weights = steps.run(job, skip=steps.KEEPING_TIES)
        plan = plan_torch_file(destination.path.name, weights, notes)
        terms = Terms(plan.fingerprint((options.identity(), weights.identity)), Part(), fsync=fsync)
        sink = LocalSink(destination, plan, terms, ThreadPool(None, progress, remote=open_files.has_remote), notes)
        job.refuse_warnings()
        if dry_run:
            sink.rehearse()
            return summarise(job, weights, plan, out, None, started)
        job.begin_checking()
        outcome = deliver(plan, sink, notes, partial(vouch, job, weights))
    return summarise(job, weights, plan, out, outcome, started)
