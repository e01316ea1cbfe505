"""Weights that are zero on some ranks and not on the others, as when only some ranks' slices were gathered."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from fsdpconv.model import roles
from fsdpconv.regexes import regex
from fsdpconv.tensors.assembled import Assembled, Piece
from fsdpconv.tensors.boxes import row_major_strides
from fsdpconv.tensors.gathering import distance
from fsdpconv.tensors.lazy import LazyTensor, Shape
from fsdpconv.tensors.scanning import Scanned, ZeroRuns
from fsdpconv.tensors.views import Slice

# Fewer zeros than these are chance.
_TELLING_ZEROS = 4
# Reserved tokens are never trained, and may fill a few of many shards.
_UNTRAINED_SHARE = 1 / 16
_EXPERT = regex(r"(?<=experts\.)[0-9]+")


class ZeroShards(NamedTuple):
    ranks: set[int]
    is_damage: bool
    """False for rows that are padding, or were not trained."""


def _is_weight(name: str, tensor: LazyTensor) -> bool:
    """Biases may well be zero in part."""
    return name.endswith(("weight", "_proj")) and bool(tensor.shape) and tensor.numel > 0 and tensor.dtype.castable


def _is_by_token(name: str) -> bool:
    return roles.is_head(name) or roles.is_embedding(name)


def _is_table(name: str) -> bool:
    return "embed" in name or _is_by_token(name)


def _whole(tensor: LazyTensor) -> Assembled | None:
    """The tensor itself, or the flat parameter that it is cut from."""
    if isinstance(tensor, Slice) and len(tensor.source.shape) == 1:
        tensor = tensor.source
    return tensor if isinstance(tensor, Assembled) else None


def _last_cut_axis(shape: Shape, box: Shape) -> int:
    """From this axis on, a box's elements follow each other in the whole tensor."""
    return max((axis for axis in range(len(shape)) if box[axis] != shape[axis]), default=0)


@lru_cache(1024)
def _shortest_run(shape: Shape, boxes: frozenset[Shape]) -> int:
    return min(math.prod(box[_last_cut_axis(shape, box) :]) for box in boxes)


def watch_shards(name: str, tensor: LazyTensor) -> None:
    """Have a stored tensor note its zeros, if it is a weight that several ranks hold."""
    whole = _whole(tensor)
    if whole and whole.zeros is None and len(whole.pieces) > 1 and _is_weight(name, tensor):
        # A lone zero is common, and to keep every one would take memory. So shards of one column are not judged.
        whole.zeros = ZeroRuns(max(_shortest_run(whole.shape, whole.piece_shapes()), 2))


def zero_shards(name: str, tensor: LazyTensor, token_count: Callable[[], int | None]) -> ZeroShards | None:
    """Once a stored tensor that was watched has been read. The number of tokens is slow to find out."""
    whole = _whole(tensor)
    zeros = whole.zeros if whole else None
    if whole is None or not zeros or not zeros.has_others or not _is_weight(name, tensor):
        return None
    start = tensor.start if isinstance(tensor, Slice) else 0
    if zeros.covers(start, tensor.numel):  # As a weight that starts at zero is, before it is trained.
        return None
    shards = list(_shards(whole, zeros, range(start, start + tensor.numel)))
    # One zero row is a padding index.
    least = max(_TELLING_ZEROS, tensor.numel // tensor.shape[0] + 1 if _is_table(name) else 0)
    found = [number for number, (_, count, is_zero) in enumerate(shards) if is_zero and count >= least]
    if not found:
        return None
    is_padding = found[0] > len(shards) // 2 and all(is_zero for _, _, is_zero in shards[found[0] :])
    zero_share = sum(shards[number][1] for number in found) / tensor.numel
    if is_padding and _is_by_token(name) and (tokens := token_count()):
        is_padding = zero_share - (1 - tokens / tensor.shape[0]) < _UNTRAINED_SHARE
    # LoRA's B starts at zero, and stays so where no gradient reaches it.
    is_harmless = "lora_B" in name or (_is_table(name) and (is_padding or zero_share < _UNTRAINED_SHARE))
    return ZeroShards({rank for number in found if (rank := shards[number][0]) is not None}, not is_harmless)


def _shards(whole: Assembled, zeros: ZeroRuns, within: range) -> Iterator[tuple[int | None, int, bool]]:
    """Each rank, how many of the elements it holds, and whether they are all zero."""
    for piece in whole.pieces:
        if len(whole.shape) > 1:
            yield piece.rank, piece.tensor.numel, _is_zero(piece, whole.shape, zeros)
            continue
        first, stop = max(piece.offsets[0], within.start), min(piece.offsets[0] + piece.tensor.numel, within.stop)
        if first < stop:
            yield piece.rank, stop - first, zeros.covers(first, stop - first)


def _is_zero(piece: Piece, shape: Shape, zeros: ZeroRuns) -> bool:
    box, strides = piece.tensor.shape, row_major_strides(shape)
    axis, corner = _last_cut_axis(shape, box), distance(piece.offsets, strides)
    rows = product(*map(range, box[:axis]))
    return all(zeros.covers(corner + distance(row, strides[:axis]), math.prod(box[axis:])) for row in rows)


def watch_rows(name: str, tensor: LazyTensor) -> ZeroRuns | None:
    """For a weight of the result, which one rank may have saved whole with only its own rows filled in."""
    if not _is_weight(name, tensor) or "lora_" in name or (_is_table(name) and not _is_by_token(name)):
        return None
    # A convolution's filters may be pruned, and a head of two labels may leave one at zero.
    rows = tensor.shape[0]
    is_telling = rows >= _TELLING_ZEROS and tensor.numel >= 4 * _TELLING_ZEROS
    return (
        ZeroRuns(rows // 2 * (tensor.numel // rows))
        if is_telling and (len(tensor.shape) < 3 or "experts" in name)
        else None
    )


def all_zero(tensors: Mapping[str, Scanned]) -> list[str]:
    """Many weights start at zero, but no token embedding does, and no expert beside others that do not."""
    zero = {name for name, tensor in tensors.items() if tensor.zeros and tensor.zeros.covers(0, tensor.numel)}
    if not zero:
        return []
    filled = {_EXPERT.sub("", name) for name in tensors.keys() - zero if _EXPERT.search(name)}
    return sorted(name for name in zero if roles.is_embedding(name) or _EXPERT.sub("", name) in filled)


def rows_of_rank_0(tensor: LazyTensor, zeros: ZeroRuns) -> tuple[int, int] | None:
    """If the rows that are not zero are just rank 0's shard: how many they are, and the number of ranks."""
    rows, columns = tensor.shape[0], tensor.numel // tensor.shape[0]
    used = -(-zeros.run_at(tensor.numel - 1).start // columns)
    world = -(-rows // used) if used else 0
    return (used, world) if world > 1 and -(-rows // world) == used else None
