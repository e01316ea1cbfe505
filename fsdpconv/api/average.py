"""average."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from fsdpconv.api.conversion import Conversion
from fsdpconv.api.writing import folder_options, refuse_training_state, write
from fsdpconv.codes import Code
from fsdpconv.errors import OutputError, UnsupportedError, UsageError
from fsdpconv.job import Job, open_job, open_step
from fsdpconv.locations import Location, PathLike
from fsdpconv.lora.apply import holds_lora
from fsdpconv.notes import Notes
from fsdpconv.options import Options, ReadOptions, Sources, parse_options, source_list
from fsdpconv.parallel import Progress
from fsdpconv.pipeline import averaging
from fsdpconv.pipeline.finish import finish
from fsdpconv.pipeline.read import read
from fsdpconv.pipeline.resolve import resolve
from fsdpconv.pipeline.results import Result
from fsdpconv.pipeline.ties import scales_before_head, tied_groups, with_tied_names
from fsdpconv.pipeline.validate import validate
from fsdpconv.readers.finding.step_names import step_number
from fsdpconv.readers.finding.steps import Run
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.text import some
from fsdpconv.weights import Weights

_UNIMPORTANT_FIELDS = {"transformers_version", "dtype", "torch_dtype", "use_cache", "_name_or_path", "architectures"}


def average(
    src: Sources,
    out: PathLike,
    *,
    weights: str | Sequence[float] | None = None,
    ema: float | None = None,
    last: int | None = None,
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
    """Write the mean of whole checkpoints, oldest first, or of a run's `last` steps, as `fsdpconv average` does."""
    options, paths = parse_options(reading), source_list(src)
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
    if options.lora in ("adapter", "keep"):
        raise UsageError("average merges LoRA first: the means of its two factors do not make the mean update.")
    if (len(paths) < 2 if last is None else last < 2 or len(paths) > 1) or options.step == "all":
        raise UsageError("average needs two or more checkpoints and then OUT, or one run's folder with --last N.")
    shares = averaging.shares_of(last or len(paths), weights, ema)
    with OpenFiles() as files:
        if (place := files.place(out)).is_dir():
            refuse_training_state(str(place), place.listing_if_allowed()[1])

    def source(open_files: OpenFiles, notes: Notes) -> tuple[Job, Result]:
        numbers = [number for path in paths if (number := step_number(os.path.basename(path.rstrip("/")))) is not None]
        if (ema, weights) != (None, None) and len(numbers) == len(paths) and numbers != sorted(numbers):
            notes.report(
                Code.AVERAGE,
                f"The steps are weighted in the order {some(numbers, 20)}, as they were given, and not oldest first.",
            )
        jobs = _open_jobs(paths, last, options, open_files, notes, Location(out))
        return _mean_of(jobs, shares, notes)

    return write(source, out, writing, options.policy)


def _open_jobs(
    paths: list[str], last: int | None, options: Options, open_files: OpenFiles, notes: Notes, out: str
) -> list[Job]:
    if last is None:
        jobs = [open_job(path, options, open_files, notes, out) for path in paths]
    else:
        run = Run.at(paths, options.key, out)
        run.require_steps()
        chosen = run.latest(last, notes, options.step if isinstance(options.step, int) else None)
        jobs = [open_step(run, step, options, open_files, notes, out) for step in chosen]
    if any(folder.identity() == open_files.place(out).identity() for job in jobs for folder in job.candidate.folders):
        raise OutputError(f"OUT is {out}, which holds a checkpoint that is being averaged. Name a new folder last.")
    return jobs


def _mean_of(jobs: list[Job], shares: list[float], notes: Notes) -> tuple[Job, Result]:
    """The last checkpoint that has a config provides it, and the files beside it, for those that have none."""
    stored = [read(job) for job in jobs]
    lead = max(range(len(jobs)), key=lambda number: (stored[number].config is not None, number))
    labels = [str(job.candidate) for job in jobs]
    _warn_of_other_configs(stored, labels, lead, notes)

    models, summaries = [], []
    for weights, job in zip(stored, jobs, strict=True):
        # Only some of the checkpoints may hold LoRA.
        options = replace(job.options, lora="merge") if holds_lora(weights.tensors) else job.options.without_lora()
        job = replace(job, options=options) if options != job.options else job
        weights, resolved = resolve(replace(weights, config=weights.config or stored[lead].config), job)
        summaries.append(validate(weights, resolved, job))
        models.append((weights, resolved))

    if len({scales_before_head(weights.config) for weights, _ in models}) > 1:
        raise UnsupportedError(
            "Only some of these T5 checkpoints have a tied head, whose input T5 scales. So their heads are on "
            "different "
            "scales, and cannot be averaged."
        )
    # One checkpoint may have stored a tied tensor under each of its names, and another under one.
    names = {name for weights, _ in models for name in weights.tensors}
    sets = [with_tied_names(weights, tied_groups(weights, resolved), names).tensors for weights, resolved in models]
    averaging.require_alike(sets, labels)
    parts = (f"{label} ({share / sum(shares):.3g})" for label, share in zip(labels, shares, strict=True))
    notes.tell(f"Averaged {some(parts, 20)}.")
    weights, resolved = models[lead]
    everything = tuple(tensors for each in stored for tensors in each.stored)
    mean = replace(weights, tensors=averaging.averaged(sets, shares, notes), stored=everything)
    mean = replace(mean, is_dequantized=any(each.is_dequantized for each, _ in models), unmerged=frozenset())
    mean = mean.with_fingerprint(shares, *(each.fingerprint for each, _ in models))
    return jobs[lead], finish(mean, resolved, summaries[lead], jobs[lead])


def _warn_of_other_configs(stored: list[Weights], labels: list[str], lead: int, notes: Notes) -> None:
    taken = stored[lead].config
    for each, label in zip(stored, labels, strict=True):
        if taken and each.config:
            shared = (taken.fields.keys() & each.config.fields.keys()) - _UNIMPORTANT_FIELDS
            if fields := sorted(name for name in shared if taken.fields[name] != each.config.fields[name]):
                notes.report(
                    Code.AVERAGE,
                    f"The config of {label} differs in {some(fields)} from that of {labels[lead]}, which was taken.",
                )
