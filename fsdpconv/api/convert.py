"""to-safetensors."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Unpack

from fsdpconv.api.conversion import Conversion, WrittenFile, summarise
from fsdpconv.api.options import ReadOptions, Sources, check_threads, local_output, parse_options
from fsdpconv.api.prepare import Prepared, prepare, with_dtype
from fsdpconv.api.source import Source
from fsdpconv.checks.integrity import check_crcs
from fsdpconv.errors import AmbiguousError, DamagedError, OutputError, UsageError
from fsdpconv.model import side_files
from fsdpconv.notes import Notes
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.storage.open_files import OpenFiles, PathLike
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import parse_size, plural, some
from fsdpconv.transforms import casting, ties
from fsdpconv.transforms.lora.adapter import adapter_config
from fsdpconv.writers import disk
from fsdpconv.writers.destination import Destination
from fsdpconv.writers.folder import FolderWriter, fingerprint
from fsdpconv.writers.plan import ADAPTER_CONFIG, Plan, Shard, plan_adapter, plan_model

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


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
    shard_size, (worker, workers) = _shard_size(max_shard_size), _worker(part, distributed)
    check_threads(threads)
    with OpenFiles() as open_files:
        destination = Destination(local_output(out), os.fspath(out), overwrite, open_files)
        with disk.writing(out):
            destination.refuse_checkpoint()
            if not resume and workers == 1:
                destination.refuse_occupied()
        source = Source(src, options, open_files, notes, open_files.place(destination.path))
        prepared = prepare(source)
        tensors = _finished_tensors(prepared, source)
        plan = _plan_weights(tensors, prepared, source, shard_size)
        origins = _add_side_files(plan, prepared, source, destination)
        if workers > len(plan.shards):
            notes.tell(f"{plural(len(plan.shards), 'shard')} cannot occupy {workers} workers: lower --max-shard-size.")
        complete = False
        if dry_run:
            with disk.writing(out):
                destination.admit(plan)
                disk.require_space(destination.path, sum(shard.size for shard in plan.shards))
        else:
            pool = ThreadPool(threads, progress, remote=source.candidate.place.remote)
            # Paths may be spelled differently on each machine; what they lead to is in the fingerprint already.
            recipe = [astuple(replace(options, model=None, layout=None, lora_config=None, dtype=None)), source.recipe]
            checker = _crc_checker(pool, notes) if verify else None
            identity = fingerprint(plan, [recipe, source.config and source.config.original])
            complete = FolderWriter(
                plan, destination, identity, pool, notes, checker, fsync, resume, worker, workers
            ).run()
            casting.warn_of_overflow(tensors, notes)
    files = [WrittenFile(shard.name, shard.size, len(shard.tensors)) for shard in plan.shards]
    files += [WrittenFile(name, len(data), 0, origins.get(name)) for name, data in plan.small_files.items()]
    changes = source.config.changes if source.config and side_files.CONFIG in origins else []
    result = summarise(source, out, tensors, files, started, dry_run=dry_run)
    return replace(result, complete=complete, config_changes=changes)


def _shard_size(given: int | str) -> int:
    size = parse_size(given) if isinstance(given, str) else given
    if not size or size < 0:
        raise UsageError(f"--max-shard-size must be a size such as 5GB or 500MiB, not {given!r}.")
    return size


def _worker(part: str | None, distributed: bool) -> tuple[int, int]:
    """This worker's number, from 0, and how many there are."""
    if part is not None and distributed:
        raise UsageError("Give either --part or --distributed.")
    if distributed:
        found = (
            f"{os.environ[rank]}/{os.environ[size]}" for rank, size in _LAUNCHERS if {rank, size} <= os.environ.keys()
        )
        if (part := next(found, None)) is None:
            raise UsageError(
                "--distributed needs torchrun, srun or mpirun to say which worker this is. Or use --part I/N."
            )
    match = re.fullmatch(r"([0-9]{1,7})/([0-9]{1,7})", (part or "0/1").strip())
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--part takes I/N with I from 0 to N - 1, not {part!r}.")
    return int(match[1]), int(match[2])


def _finished_tensors(prepared: Prepared, source: Source) -> Tensors:
    config = source.config if prepared.is_model else None
    tensors = with_dtype(
        ties.settle_head(prepared.tensors, config, source.notes) if config else prepared.tensors, source
    )
    if source.config and not prepared.adapter:
        source.config.strip_fsdp_prefix()
        requested = source.options.dtype
        # A quantized model's floats are mostly scales, which say nothing of the dtype that it computes in.
        stored = None if "quantization_config" in source.config.fields else casting.main_dtype(tensors)
        if dtype := requested or stored:
            source.config.set_dtype(dtype.torch, requested=requested is not None)
    return tensors


def _plan_weights(tensors: Tensors, prepared: Prepared, source: Source, shard_size: int) -> Plan:
    if not tensors:
        raise AmbiguousError(
            f"There is no tensor under --key '{source.options.key}'. to-torch also writes other values."
        )
    if not prepared.adapter:
        return plan_model(tensors, shard_size)
    parts, settings = prepared.adapter
    settings.tell_scales(parts, source.notes)
    base = source.options.model or (source.config.fields.get("_name_or_path") if source.config else None)
    return plan_adapter(tensors, adapter_config(parts, settings, source.config, base or None))


def _add_side_files(plan: Plan, prepared: Prepared, source: Source, destination: Destination) -> dict[str, str]:
    """Add the config, tokenizer and their kin to the plan, and return where each comes from."""
    out = str(destination.path)
    if any(folder.identity() == out for folder in source.candidate.folders):
        _keep_source_whole(plan, prepared, source, destination)
        return {}
    if source.base and source.base.folder.identity() == out:
        raise OutputError(f"OUT is {destination.label}, the base model that is being read. Choose another OUT.")
    if source.selection.is_training_state:
        return {}
    if prepared.adapter:  # It is loaded on top of a base model, which brings the config.
        files = side_files.collect(source.folders, None, Notes(quiet=True))
    else:
        files = side_files.collect(source.folders, source.config_and_home, source.notes)
    plan.small_files |= {name: file.data for name, file in files.items()}
    if leftovers := destination.leftovers(plan):
        source.notes.warn(f"{destination.label} keeps {some(leftovers)} from before, which may not fit these weights.")
    return {name: file.origin for name, file in files.items()}


def _keep_source_whole(plan: Plan, prepared: Prepared, source: Source, destination: Destination) -> None:
    """A conversion into the source's own folder only adds weight files."""
    if source.config and source.config.changes:
        raise OutputError(
            f"Converting {destination.label} into its own folder would have to change its config.json "
            f"({some(source.config.changes, 2)}), and a source is never changed. Choose another OUT."
        )
    if prepared.adapter and (destination.path / ADAPTER_CONFIG).exists():
        destination.spared = (ADAPTER_CONFIG,)
        del plan.small_files[ADAPTER_CONFIG]
    source.notes.tell("OUT is the source's own folder, so only weight files are added.")


def _crc_checker(workers: ThreadPool, notes: Notes) -> Callable[[Shard], None]:
    seen: set[tuple[object, ...]] = set()

    def check(shard: Shard) -> None:
        report = check_crcs(shard.tensors, workers, seen)
        if report.findings:
            raise DamagedError(f"{report.findings[0].tensor} is damaged. {report.findings[0].message}")
        if report.without_crc:
            notes.tell("Some of the source has no stored CRCs, so --verify could only read the result back.")

    return check
