"""diff."""

from dataclasses import dataclass, replace
from typing import Unpack

from fsdpconv.api.arguments import check_threads
from fsdpconv.checks.comparison import TensorDiff, compare
from fsdpconv.errors import UsageError
from fsdpconv.job import Job, open_job
from fsdpconv.locations import PathLike
from fsdpconv.lora.methods import has_adapters
from fsdpconv.model import roles
from fsdpconv.notes import Notes
from fsdpconv.options import ReadOptions, parse_options, source_list
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.pipeline import steps
from fsdpconv.pipeline.adapter import hold_adapter_against_model
from fsdpconv.pipeline.fitting import hold_against_model
from fsdpconv.pipeline.flat import cut_flat_parameters
from fsdpconv.pipeline.lora import hold_against_its_config
from fsdpconv.pipeline.soundness import probe_stored
from fsdpconv.pipeline.ties import Groups, tied_groups
from fsdpconv.pipeline.values import watch_result
from fsdpconv.readers.finding.steps import Run
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.fetching import map_fetching, whole
from fsdpconv.tensors.lazy import Tensors, same_bytes
from fsdpconv.text import natural
from fsdpconv.weights import Weights


@dataclass(frozen=True)
class Comparison:
    a: str
    b: str
    equal: bool
    only_in_a: list[str]
    only_in_b: list[str]
    tensors: list[TensorDiff]
    """Every tensor that both have, equal or not."""
    notes: list[str]
    warnings: list[str]


def diff(
    a: PathLike,
    b: PathLike,
    *,
    key_a: str | None = None,
    key_b: str | None = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    threads: int | None = None,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> Comparison:
    """Compare two checkpoints of any formats, as `fsdpconv diff` does.

    Two elements agree if |a - b| <= atol + rtol * |a|.
    """
    options = parse_options(reading)
    notes = Notes(options.policy)
    check_threads(threads)
    if not (atol >= 0 and rtol >= 0):
        raise UsageError("--atol and --rtol cannot be negative.")
    with OpenFiles() as open_files:
        # --step is for whichever sides are runs.
        runs = [options.step is not None and bool(Run.at(source_list(side), None).steps) for side in (a, b)]
        step_a, step_b = (options.step if is_run or not any(runs) else None for is_run in runs)
        job_a = open_job(a, replace(options, key=key_a or options.key, step=step_a), open_files, notes)
        job_b = open_job(b, replace(options, key=key_b or options.key, step=step_b), open_files, notes)
        stored_a, stored_b = (steps.run(job, through=cut_flat_parameters) for job in (job_a, job_b))
        side_a, side_b = _finished(stored_a, job_a, stored_b), _finished(stored_b, job_b, stored_a)
        first, second = _with_tied_copies(side_a, side_b.tensors), _with_tied_copies(side_b, side_a.tensors)
        shared = sorted(first.keys() & second.keys(), key=natural)
        pool = ThreadPool(threads, progress, remote=open_files.has_remote)
        pool.expect(sum(first[name].nbytes for name in shared))
        tensors = map_fetching(
            pool,
            lambda name: compare(name, first[name], second[name], atol, rtol, pool),
            shared,
            lambda name: whole(first[name], second[name]),
        )
        open_files.require_unchanged()
        notes.enforce()
    only_a, only_b = (
        sorted(first.keys() - second.keys(), key=natural),
        sorted(second.keys() - first.keys(), key=natural),
    )
    equal = not (only_a or only_b or any(tensor.different for tensor in tensors))
    labels = str(job_a.candidate), str(job_b.candidate)
    return Comparison(*labels, equal, only_a, only_b, tensors, notes.decisions, notes.warnings)


def _finished(weights: Weights, job: Job, other: Weights) -> Weights:
    """One side through the remaining steps, which must leave it with the same names as the other.

    Neither is held against its model, since a comparison is how one finds out what is wrong with it.
    """
    if not has_adapters(weights.tensors) and has_adapters(other.tensors):  # The LoRA options are meant for the other.
        job = replace(job, options=job.options.without_lora())
    # A conversion carries the config that its source lacked.
    weights = replace(weights, config=weights.config or other.config)
    judging = hold_against_model, hold_adapter_against_model, hold_against_its_config, probe_stored, watch_result
    return steps.advance(weights, job, skip=(*steps.FOR_A_STATE_DICT, *judging))


def _with_tied_copies(weights: Weights, other: Tensors) -> Tensors:
    """A tied tensor that this side has under one name, and the other under more, is no difference."""
    tensors = dict(weights.tensors)
    groups = tied_groups(weights) if weights.fit else _equal_heads(other)
    for kept, aliases in groups.items():
        present = [name for name in (kept, *aliases) if name in tensors]
        for name in (kept, *aliases):
            if present and name in other:
                tensors.setdefault(name, tensors[present[0]])
    return tensors


def _equal_heads(tensors: Tensors) -> Groups:
    """Where the model is not known, a head that equals the embedding was tied to it."""
    embedding = roles.main_embedding(tensors)
    if embedding is None:
        return {}
    return {
        embedding: [name for name in tensors if roles.is_head(name) and same_bytes(tensors[name], tensors[embedding])]
    }
