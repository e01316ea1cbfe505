"""diff."""

from dataclasses import dataclass, replace
from typing import Unpack

from fsdpconv.api.arguments import check_threads
from fsdpconv.checks.comparison import TensorDiff, compare
from fsdpconv.errors import UsageError
from fsdpconv.job import Job, open_job
from fsdpconv.locations import PathLike
from fsdpconv.lora.apply import holds_lora
from fsdpconv.lora.validate import report_scale
from fsdpconv.model import roles
from fsdpconv.notes import Notes
from fsdpconv.options import ReadOptions, parse_options, source_list
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.pipeline.dequantizing import values_of
from fsdpconv.pipeline.finish import Goal, finish
from fsdpconv.pipeline.prediction_layers import settle_prediction_layers
from fsdpconv.pipeline.read import read
from fsdpconv.pipeline.resolve import resolve
from fsdpconv.pipeline.results import Result
from fsdpconv.pipeline.ties import Groups, tied_groups, with_tied_names
from fsdpconv.quantization.dequantized import Dequantized
from fsdpconv.readers.finding.steps import Run
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.computed import as_dtype
from fsdpconv.tensors.fetching import map_fetching, whole
from fsdpconv.tensors.lazy import Tensors, same_bytes
from fsdpconv.text import natural
from fsdpconv.weights import Kind, Summary, Weights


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
        stored_a, stored_b = read(job_a), read(job_b)
        side_a, side_b = _side(stored_a, job_a, stored_b), _side(stored_b, job_b, stored_a)
        first, second = _with_tied_copies(side_a, side_b.tensors), _with_tied_copies(side_b, side_a.tensors)
        first, second = _rounded_like(first, second), _rounded_like(second, first)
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


def _side(weights: Weights, job: Job, other: Weights) -> Result:
    """It is not validated, since a comparison is how one finds out what is wrong with a checkpoint."""
    if not holds_lora(weights.tensors) and holds_lora(other.tensors):  # The LoRA options are meant for the other.
        job = replace(job, options=job.options.without_lora())
    # A converted folder has the config that its source lacked, and both sides must get the same names.
    weights, resolved = resolve(replace(weights, config=weights.config or other.config), job)
    if resolved.lora:
        report_scale(resolved.lora, weights.kind, job.notes)
    if job.base and weights.kind is Kind.MODEL:  # As the conversion with that base has done.
        weights = settle_prediction_layers(weights, resolved, job)
    result = finish(weights, resolved, Summary(), job, Goal.STATE_DICT)
    return replace(result, tensors=values_of(result))


def _rounded_like(tensors: Tensors, other: Tensors) -> Tensors:
    """What codes stand for has no dtype of its own, so it takes that of its plain counterpart."""
    return tensors | {
        name: as_dtype(tensor, other[name].dtype)
        for name, tensor in tensors.items()
        if isinstance(tensor, Dequantized) and name in other and other[name].dtype.castable
    }


def _with_tied_copies(side: Result, other: Tensors) -> Tensors:
    """A tied tensor that this side has under one name, and the other under more, is no difference."""
    groups: Groups = {}
    if side.resolved.match:
        groups = tied_groups(side, side.resolved)
    elif embedding := roles.main_embedding(other):  # Then a head that equals the embedding was tied to it.
        groups[embedding] = [
            name for name in other if roles.is_head(name) and same_bytes(other[name], other[embedding])
        ]
    return with_tied_names(side, groups, other).tensors
