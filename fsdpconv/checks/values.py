"""NaN and infinity, and shards that are all zero."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fsdpconv.checks.finding import Finding
from fsdpconv.model import roles
from fsdpconv.parallel import ThreadPool
from fsdpconv.tensors import numeric
from fsdpconv.tensors.assembled import Assembled
from fsdpconv.tensors.dtypes import BF16, F16
from fsdpconv.tensors.lazy import LazyTensor
from fsdpconv.tensors.views import Slice
from fsdpconv.text import rank_list

_EXPONENTS = {BF16: 0x7F80, F16: 0x7C00}
_TELLING_ZEROS = 4


class _Scan(NamedTuple):
    nans: int
    infinities: int
    used: int
    """How many elements there are up to the last that is not zero."""


def is_float(tensor: LazyTensor) -> bool:
    return "float" in tensor.dtype.torch or "complex" in tensor.dtype.torch


def _scan(tensor: LazyTensor, pool: ThreadPool) -> _Scan:
    nans = infinities = 0
    last = None
    for start, count in tensor.spans():
        raw = tensor.read(start, count)
        if tensor.dtype in _EXPONENTS:  # Much faster on the bits than on converted values.
            highest = int((np.frombuffer(raw, "<u2") & 0x7FFF).max())
            finite, nonzero = highest < _EXPONENTS[tensor.dtype], highest > 0
        else:
            numbers = numeric.decode(raw, tensor.dtype)
            finite, nonzero = bool(np.isfinite(numbers).all()), bool(numbers[-1] != 0 or numbers.any())
        if not finite:
            numbers = numeric.decode(raw, tensor.dtype)
            nans, infinities = nans + int(np.isnan(numbers).sum()), infinities + int(np.isinf(numbers).sum())
        last = (start, raw) if nonzero else last
        pool.advance(len(raw))
    if last is None:
        return _Scan(nans, infinities, 0)
    filled = numeric.decode(last[1], tensor.dtype) != 0
    return _Scan(nans, infinities, last[0] + len(filled) - int(filled[::-1].argmax()))


def _shards(tensor: LazyTensor) -> list[tuple[int | None, LazyTensor]]:
    """The part of the tensor that each rank stored."""
    if isinstance(tensor, Assembled):
        return [(piece.rank, piece.tensor) for piece in tensor.pieces]
    if isinstance(tensor, Slice) and isinstance(tensor.source, Assembled) and len(tensor.source.shape) == 1:
        parts: list[tuple[int | None, LazyTensor]] = []
        for (first,), piece, rank in tensor.source.pieces:
            low, high = max(first, tensor.start), min(first + piece.numel, tensor.start + tensor.numel)
            if low < high:
                parts.append((rank, Slice(piece, low - first, (high - low,))))
        return parts
    return [(None, tensor)]


def check_values(name: str, tensor: LazyTensor, pool: ThreadPool) -> Iterator[Finding]:
    shards = _shards(tensor)
    scans = [_scan(shard, pool) for _, shard in shards]
    nans, infinities = sum(scan.nans for scan in scans), sum(scan.infinities for scan in scans)
    counts = f"It has {nans:,} NaN and {infinities:,} infinite values among {tensor.numel:,}."
    if roles.is_buffer(name) and not nans and "running" not in name:
        if infinities:
            yield Finding("note", "non-finite", name, f"{counts} That is usual for a mask.")
    elif nans or infinities:
        cause = "Training diverged, or a cast to float16 overflowed. Go back to an earlier checkpoint."
        yield Finding("damage", "non-finite", name, f"{counts} {cause}")
    if name.endswith(("weight", "_proj")) and tensor.shape and any(scan.used for scan in scans):
        yield from _zero_shards(name, tensor, shards, scans)


def _zero_shards(
    name: str, tensor: LazyTensor, shards: list[tuple[int | None, LazyTensor]], scans: list[_Scan]
) -> Iterator[Finding]:
    row = tensor.numel // tensor.shape[0]
    is_table = roles.is_head(name) or "embed" in name or roles.is_embedding(name)
    # One zero row is a padding index, and a few zero elements are chance.
    least = max(_TELLING_ZEROS, row + 1 if is_table else 0)
    zero = [
        n
        for n, ((_, shard), scan) in enumerate(zip(shards, scans, strict=True))
        if not scan.used and shard.numel >= least
    ]
    advice = "The values are lost: use a checkpoint saved with torch.distributed.checkpoint, or by every rank."
    if zero:
        ranks = rank_list({rank for n in zero if (rank := shards[n][0]) is not None})
        padded = is_table and zero[0] > len(shards) // 2 and not any(scan.used for scan in scans[zero[0] :])
        if padded or "lora_" in name:
            message = f"It is zero on {ranks} only, as padded or untrained rows are."
            yield Finding("note", "zero-shard", name, message)
        else:
            cause = "as when only some ranks' slices were gathered or initialised"
            yield Finding(
                "damage", "zero-shard", name, f"It is all zero on {ranks} and not on the others, {cause}. {advice}"
            )
    elif len(shards) == 1 and len(tensor.shape) == 2 and not is_table and "lora_" not in name:
        rows = -(-scans[0].used // row)
        world = -(-tensor.shape[0] // rows)
        if world > 1 and -(-tensor.shape[0] // world) == rows and row >= _TELLING_ZEROS:
            message = (
                f"Only its first {rows} of {tensor.shape[0]} rows are not zero, which is rank 0's shard of {world}."
            )
            yield Finding("damage", "zero-shard", name, f"{message} {advice}")
