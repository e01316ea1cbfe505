"""Which elements of a DTensor one rank holds."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import NamedTuple

from fsdpconv.tensors.lazy import Shape

Runs = list[range]
"""Indices along one dimension, in the order in which the rank stores them."""


class Cut(NamedTuple):
    """A Shard or _StridedShard placement, with the size of its mesh dimension and the rank's index on it."""

    dim: int
    split_factor: int
    ranks: int
    coordinate: int


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """Piece `index` of torch.chunk: pieces take ceil(n / count), and trailing ones shrink or are empty."""
    length = -(-sum(map(len, runs)) // count)
    start, picked = index * length, []
    for run in runs:
        picked.append(run[max(start, 0) : max(start + length, 0)])
        start -= len(run)
    return [run for run in picked if run]


def local_runs(shape: Shape, cuts: Sequence[Cut]) -> list[Runs]:
    """Apply the cuts in order. A strided one first splits into `split_factor` parts, and cuts each."""
    dims = [[range(size)] for size in shape]
    for cut in cuts:
        filled = min(cut.split_factor, sum(map(len, dims[cut.dim])))
        parts = [_chunk(dims[cut.dim], cut.split_factor, part) for part in range(filled)]
        dims[cut.dim] = [run for part in parts for run in _chunk(part, cut.ranks, cut.coordinate)]
    return dims


def as_shard_order(cuts: Sequence[Cut]) -> list[Cut] | None:
    """Plain cuts in the order that FSDP2 means by strided ones: a split factor counts the cuts made before it."""
    ordered: list[Cut] = []
    for cut in reversed(cuts):
        made = [math.prod(c.ranks for c in ordered[:n] if c.dim == cut.dim) for n in range(len(ordered) + 1)]
        if cut.split_factor not in made:
            return None
        ordered.insert(made.index(cut.split_factor), cut)
    return [cut._replace(split_factor=1) for cut in ordered]


def is_strided_twice(cuts: Sequence[Cut]) -> bool:
    dims = [cut.dim for cut in cuts if cut.split_factor > 1 and cut.ranks > 1]
    return len(set(dims)) < len(dims)


def local_shape(dims: Sequence[Runs]) -> Shape:
    return tuple(sum(map(len, runs)) for runs in dims)


def boxes(dims: Sequence[Runs]) -> Iterator[tuple[Shape, Shape, Shape]]:
    """Each box that the rank holds: its offsets in the whole tensor, its offsets in the local one, its sizes."""
    placed = [list(zip(runs, accumulate(map(len, runs), initial=0), strict=False)) for runs in dims]
    for box in product(*placed):
        yield tuple(run.start for run, _ in box), tuple(at for _, at in box), tuple(len(run) for run, _ in box)
