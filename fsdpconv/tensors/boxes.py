"""Arithmetic on boxes inside a row-major tensor."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

from fsdpconv import limits
from fsdpconv.tensors.lazy import Shape

Box = tuple[Shape, Shape]
"""Offsets and sizes."""


@lru_cache(maxsize=1 << 12)
def row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def boxes_of_range(shape: Shape, start: int, count: int) -> Iterator[Box]:
    """Cut a range of elements into boxes, in order. Each is some indices of one axis, whole in the later axes."""
    strides = row_major_strides(shape)
    while count:
        offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= count)
        steps = min(count // strides[axis], shape[axis] - offsets[axis])
        yield offsets, (*[1] * axis, steps, *shape[axis + 1 :])
        start, count = start + steps * strides[axis], count - steps * strides[axis]


def tiling_fault(shape: Shape, boxes: Sequence[Box], name: str) -> str | None:
    """Why the non-empty `boxes` do not cover `shape` exactly once, or None if they do."""
    for offsets, sizes in boxes:
        if not len(offsets) == len(sizes) == len(shape) or any(
            start < 0 or size < 0 or start + size > end for start, size, end in zip(offsets, sizes, shape, strict=True)
        ):
            return f"a shard of size {list(sizes)} at {list(offsets)} lies outside its shape {list(shape)}"
    covered, total = sum(math.prod(sizes) for _, sizes in boxes), math.prod(shape)
    if covered < total:
        return f"shards are missing: those found hold {covered:,} of its {total:,} elements"
    if not total:
        return None
    # Boxes add up to the whole exactly when their corners, counted with alternating signs, cancel its corners.
    cut = [axis for axis, size in enumerate(shape) if any(sizes[axis] != size for _, sizes in boxes)]
    limits.enforce(len(cut), limits.CUT_DIMENSIONS, "dimensions along which a tensor is cut", name)
    signs = [math.prod(corner) for corner in product((1, -1), repeat=len(cut))]
    corners: Counter[Shape] = Counter()
    for weight, (offsets, sizes) in [(-1, ((0,) * len(shape), shape)), *((1, box) for box in boxes)]:
        ends = [(offsets[axis], offsets[axis] + sizes[axis]) for axis in cut]
        for sign, corner in zip(signs, product(*ends), strict=True):
            corners[corner] += weight * sign
    return "its shards overlap" if any(corners.values()) else None
