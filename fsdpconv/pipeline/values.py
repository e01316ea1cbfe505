"""Has the values looked at as they are read, and reports what was seen."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.model import roles
from fsdpconv.notes import Notes, Remark
from fsdpconv.parallel import ThreadPool
from fsdpconv.pipeline.damage import zeros
from fsdpconv.pipeline.results import Resolved, Result, Role
from fsdpconv.problems import Problem
from fsdpconv.quantization.quantized import Codes, Scales
from fsdpconv.tensors.computed import Cast
from fsdpconv.tensors.dtypes import E8M0, F16, U8
from fsdpconv.tensors.fetching import map_fetching, whole
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.scanning import Scanned
from fsdpconv.tensors.stored import storage_key
from fsdpconv.text import rank_list, some
from fsdpconv.weights import Kind, Weights

_LOST = "The values are lost: use a checkpoint saved with torch.distributed.checkpoint, or by every rank."


def watch_values(weights: Weights) -> Weights:
    """A merge, a mean or a cast can make values that no file holds, so those are judged as they will be written."""
    scanned: dict[Hashable, LazyTensor] = {}  # Tied tensors share one, and so stay tied.
    tensors = dict(weights.tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, Codes | Scales):  # What they are made of is watched.
            continue
        if tensor.dtype is U8 and name.endswith(("_proj_scales", "_scale_inv")):
            tensors[name] = Scanned(tensor, None, E8M0)
        elif tensor.dtype.is_float:
            rows = zeros.watch_rows(name, tensor) if weights.kind is not Kind.TRAINING_STATE else None
            tensors[name] = scanned.setdefault(storage_key(tensor), Scanned(tensor, rows))
    return replace(weights, tensors=tensors)


def read_through(tensors: Tensors, pool: ThreadPool) -> None:
    """For a job that judges values, and writes none."""

    def read(name: str) -> None:
        for span in tensors[name].spans():
            pool.advance(len(tensors[name].read(*span)))

    pool.expect(sum(tensor.nbytes for tensor in tensors.values()))
    map_fetching(pool, read, list(tensors), lambda name: whole(tensors[name]))


def has_seen_damage(result: Result, job: Job) -> bool:
    """In what has been read so far, whether or not the user allows it."""
    report_values(result, result.resolved, job, notes := Notes(quiet=True))
    report_moments(result.moments, notes)
    return bool(notes.problems)


def report_values(weights: Weights, resolved: Resolved, job: Job, notes: Notes, *, by_name_too: bool = False) -> None:
    """Call once the tensors have been read.

    Without a config there is no model that NaN could spoil, unless the caller asks for it `by_name_too`.
    """
    watched = ((name, t.source if isinstance(t, Codes) else t) for name, t in weights.tensors.items())
    scanned = {name: tensor for name, tensor in watched if isinstance(tensor, Scanned)}
    if not_finite := {name: tensor for name, tensor in scanned.items() if tensor.has_nan or tensor.has_infinity}:
        _report_non_finite(not_finite, weights, resolved, notes, by_name_too)
    found = [problem for stored in weights.stored for problem in _zero_shards(stored, lambda: job.token_count, notes)]
    notes.add(found or _zero_rows(scanned))


def report_moments(moments: dict[str, Scanned], notes: Notes) -> None:
    if spoiled := [name for name, tensor in moments.items() if tensor.has_nan or tensor.has_infinity]:
        message = f"There is NaN or infinity in the optimizer's {some(spoiled, 2)}, so training has diverged."
        notes.report(Code.NON_FINITE, message, "Go back to an earlier checkpoint, or pass --no-optimizer.", spoiled)


def _report_non_finite(
    tensors: dict[str, Scanned], weights: Weights, resolved: Resolved, notes: Notes, by_name_too: bool
) -> None:
    role_of = resolved.roles(weights)
    has_model = weights.config is not None or resolved.match is not None or weights.kind is Kind.ADAPTER
    overflowed, spoiled, others = [], [], []
    for name, tensor in tensors.items():
        role = role_of(name)
        if has_model:
            spoils_model = role is not Role.OTHER
        else:
            spoils_model = by_name_too and (role is not Role.OTHER or tensor.has_nan)
        if role is Role.BUFFER and not tensor.has_nan and not roles.is_statistic(name):
            notes.remarks.append(Remark(Code.NON_FINITE.value, name, "It holds infinity, as is usual for a mask."))
        elif isinstance(tensor.source, Cast) and tensor.source.overflowed and not tensor.has_nan:
            overflowed.append(name)
        elif spoils_model:
            spoiled.append(name)
        else:
            others.append(name)
    if spoiled:
        what = "NaN" if any(tensors[name].has_nan for name in spoiled) else "infinity"
        remedy = "Training diverged, or a cast to float16 overflowed. Go back to an earlier checkpoint."
        notes.report(Code.NON_FINITE, f"There is {what} in {some(spoiled)}.", remedy, spoiled)
    if overflowed:
        dtype = tensors[overflowed[0]].dtype
        notes.report(
            Code.OVERFLOW,
            f"Finite values overflow {dtype}, and would become infinite in {some(overflowed)}.",
            f"Use {'--dtype bf16, or ' if dtype is F16 else ''}--keep-fp32 for them.",
            overflowed,
        )
    if others:
        code = Code.OUTSIDE_MODEL if has_model else Code.UNCHECKED
        notes.report(code, f"There is NaN or infinity in {some(others)}, which no known model uses.", tensors=others)


def _zero_shards(stored: Tensors, tokens: Callable[[], int | None], notes: Notes) -> Iterator[Problem]:
    found = {name: shards for name, tensor in stored.items() if (shards := zeros.zero_shards(name, tensor, tokens))}
    for name, shards in found.items():
        if not shards.is_damage:
            message = f"It is zero on {rank_list(shards.ranks)} only, as padded or untrained rows are."
            notes.remarks.append(Remark(Code.ZERO_SHARD.value, name, message))
    if damaged := [name for name in found if found[name].is_damage]:
        likewise = f" Likewise {some(damaged[1:], 3)}." if damaged[1:] else ""
        message = (
            f"{damaged[0]} is all zero on {rank_list(found[damaged[0]].ranks)} and not on the others, as when only "
            f"some ranks' slices were gathered or initialised.{likewise}"
        )
        yield Problem(Code.ZERO_SHARD, message, _LOST, tuple(damaged))


def _zero_rows(scanned: dict[str, Scanned]) -> Iterator[Problem]:
    found = {name: rows for name, t in scanned.items() if t.zeros and (rows := zeros.rows_of_rank_0(t, t.zeros))}
    if found:
        name, *others = found
        used, world = found[name]
        likewise = f" Likewise {some(others, 3)}." if others else ""
        message = (
            f"Only the first {used} of the {scanned[name].shape[0]} rows of {name} are not zero, which is rank 0's "
            f"shard of {world}.{likewise}"
        )
        yield Problem(Code.ZERO_SHARD, message, _LOST, tuple(found))
    elif empty := zeros.all_zero(scanned):
        yield Problem(Code.ZERO_SHARD, f"There is nothing but zeros in {some(empty, 3)}.", _LOST, tuple(empty))
