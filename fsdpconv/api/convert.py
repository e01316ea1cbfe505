"""to-safetensors."""

from dataclasses import replace
from typing import Unpack

from fsdpconv.api.all_steps import convert_all_steps
from fsdpconv.api.conversion import Conversion
from fsdpconv.api.writing import folder_options, write
from fsdpconv.job import Job, open_job
from fsdpconv.locations import Location, PathLike
from fsdpconv.notes import Notes
from fsdpconv.options import ReadOptions, Sources, parse_options, source_list
from fsdpconv.parallel import Progress
from fsdpconv.pipeline.results import Result
from fsdpconv.pipeline.stages import prepare
from fsdpconv.storage.open_files import OpenFiles


def convert(
    src: Sources,
    out: PathLike,
    *,
    max_shard_size: int | str = "5GB",
    dry_run: bool = False,
    overwrite: bool = False,
    verify: bool = False,
    fsync: bool = True,
    threads: int | None = None,
    resume: bool = False,
    part: str | None = None,
    distributed: bool = False,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> Conversion:
    """Convert the checkpoint in `src` into the Hugging Face folder `out`, as `fsdpconv to-safetensors` does.

    `progress` is called with the bytes done and the bytes in all. Raises a subclass of `fsdpconv.Error` on refusal.
    With `step="all"`, a step that fails does not raise: it is listed in the result's `steps`.
    """
    options = parse_options(reading)
    writing = folder_options(
        options,
        max_shard_size,
        part,
        distributed,
        dry_run=dry_run,
        overwrite=overwrite,
        fsync=fsync,
        progress=progress,
        verify=verify,
        threads=threads,
        resume=resume,
    )
    if options.step == "all":
        return convert_all_steps(source_list(src), Location(out), options, writing)

    def source(open_files: OpenFiles, notes: Notes) -> tuple[Job, Result]:
        job = replace(open_job(src, options, open_files, notes, Location(out)), will_copy=not dry_run)
        return job, prepare(job)

    return write(source, out, writing, options.policy)
