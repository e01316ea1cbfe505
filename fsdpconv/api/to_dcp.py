"""to-dcp."""

from dataclasses import replace
from typing import Literal, Unpack, get_args

from fsdpconv.api.conversion import Conversion
from fsdpconv.api.writing import folder_options, write
from fsdpconv.errors import UsageError
from fsdpconv.job import Job, open_job
from fsdpconv.locations import Location, PathLike
from fsdpconv.notes import Notes
from fsdpconv.options import ReadOptions, Sources, parse_options
from fsdpconv.parallel import Progress
from fsdpconv.pipeline.finish import Goal
from fsdpconv.pipeline.results import Result
from fsdpconv.pipeline.stages import prepare
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.stored import storage_key
from fsdpconv.training.targets import Resumable, for_training
from fsdpconv.writers.layouts.training import plan_training

Target = Literal["torch", "accelerate", "torchtitan", "megatron"]


def to_dcp(
    src: Sources,
    out: PathLike,
    *,
    for_: Target = "torch",
    optimizer: bool = True,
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
    """Write a folder that training goes on from, on any number of ranks, as `fsdpconv to-dcp` does.

    `for_` is the trainer that will load it. With `optimizer`, Adam's state comes along where the source has it.
    """
    options, target = parse_options(reading), str(for_).lower()
    if target not in get_args(Target):
        raise UsageError(f"--for must be one of {', '.join(get_args(Target))}, not {for_!r}.")
    if options.quantize:
        raise UsageError("--quantize writes what engines serve, which no trainer loads.")
    if target in ("torchtitan", "megatron") and (options.names == "stored" or options.lora == "keep"):
        raise UsageError(f"--for {target} gives that trainer's names, so it cannot keep the stored ones.")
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
        is_dcp=True,
    )
    made: list[Resumable] = []

    def source(open_files: OpenFiles, notes: Notes) -> tuple[Job, Result]:
        job = replace(open_job(src, options, open_files, notes, Location(out)), will_copy=not dry_run)
        result = prepare(job, Goal.TRAINING)
        notes.enforce()  # Tensors that do not match their model have no names in it.
        made.append(for_training(result, target, job, with_optimizer=optimizer))
        return job, made[0]

    done = write(source, out, writing, options.policy, plan_training)
    (result,) = made
    weights = {storage_key(tensor): tensor for tensor in result.written_weights()}.values()
    return replace(
        done,
        tensors=sum(file.tensors for file in done.files),
        parameters=sum(tensor.numel for tensor in weights),
        bytes=sum(tensor.nbytes for tensor in (*weights, *result.moments.values())),
        verdict=result.how_to_load if done.loads else f"{done.verdict} {result.how_to_load}",
    )
