"""to-torch."""

from typing import Unpack

from fsdpconv.api.conversion import Conversion
from fsdpconv.api.writing import WriteOptions, write
from fsdpconv.job import Job, open_job
from fsdpconv.locations import PathLike
from fsdpconv.notes import Notes
from fsdpconv.options import ReadOptions, Sources, parse_options
from fsdpconv.parallel import Progress
from fsdpconv.pipeline.finish import Goal
from fsdpconv.pipeline.results import Result
from fsdpconv.pipeline.stages import prepare
from fsdpconv.storage.open_files import OpenFiles


def to_torch(
    src: Sources,
    out: PathLike,
    *,
    dry_run: bool = False,
    overwrite: bool = False,
    fsync: bool = True,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> Conversion:
    """Write one file that `torch.load(weights_only=True)` opens, as `fsdpconv to-torch` does."""
    options = parse_options(reading)

    def source(open_files: OpenFiles, notes: Notes) -> tuple[Job, Result]:
        job = open_job(src, options, open_files, notes)
        return job, prepare(job, Goal.STATE_DICT)

    writing = WriteOptions(shard_size=None, dry_run=dry_run, overwrite=overwrite, fsync=fsync, progress=progress)
    return write(source, out, writing, options.policy)
