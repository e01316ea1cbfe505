"""A weight with its adapter added in, calculated a tile of rows at a time."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fsdpconv.lora.placement import Placement
from fsdpconv.tensors.computed import Cast
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.fetching import whole
from fsdpconv.tensors.lazy import BLOCK, LazyTensor, Stretch
from fsdpconv.tensors.scratch import scratch

if TYPE_CHECKING:
    from fsdpconv.tensors.numeric import Array

_CACHE_SIZED = 1 << 17
# Each tile's product passes over all of the right factor, so one of a high rank wants many rows to share that.
_MOST_ROWS = 96
_LARGEST_TILE = 4 << 20
_threads = threading.local()


def _floats(tensor: LazyTensor, start: int = 0, count: int | None = None) -> Array:
    from fsdpconv.tensors import numeric

    return numeric.values(tensor, start, count).astype("<f4", copy=False)


def forget_factors() -> None:
    """Those that this thread has read. They are then read again, and their CRCs checked, when a weight is written."""
    vars(_threads).clear()


@dataclass
class _Factors:
    """The update of expert e is scale * left[e] @ right[e]. A plain layer is one expert."""

    left: Array
    right: Array
    scale: float
    magnitude: Array | None


class MergedWeight(LazyTensor):
    """W + scale * B @ A in fp32, and for DoRA each output feature rescaled to its magnitude.

    Tiles are fixed, so that the result does not depend on which ranges are asked for, or by how many threads.
    """

    __slots__ = (
        "_column_norms",
        "_loaded",
        "_lock",
        "_rows",
        "_tile_size",
        "_wide_base",
        "_width",
        "base",
        "placement",
        "scale",
    )

    def __init__(self, base: LazyTensor, placement: Placement, scale: Callable[[], float]) -> None:
        super().__init__(F32, base.shape)
        self.base, self.placement, self.scale = base, placement, scale
        is_stack = len(base.shape) == 3 and len(placement.target.down.shape) == 2
        self._rows = base.shape[is_stack]
        self._width = base.numel // max(1, placement.experts * self._rows)
        width = max(1, self._width)
        self._tile_size = width * max(1, _CACHE_SIZED // width, min(placement.rank, _MOST_ROWS, _LARGEST_TILE // width))
        self._wide_base = base if base.dtype is F32 else Cast(base, F32)
        self._lock = threading.RLock()
        self._loaded: Callable[[], _Factors | None] = lambda: None
        self._column_norms: Array | None = None

    def inputs(self) -> Sequence[LazyTensor]:
        return (self.base, *self.placement.target.factors.values())

    def touched(self, start: int, count: int) -> Iterable[Stretch]:
        tiles = list(self._tiles(start, start + count))
        return [(self.base, tiles[0][0], tiles[-1][1] - tiles[0][0]), *whole(*self.inputs()[1:])]

    def boundary(self, position: int) -> int:
        """So that no tile is calculated by two threads."""
        first, stop = next(self._tiles(position, position + 1)) if 0 < position < self.numel else (position, position)
        return position if position == first else stop

    def _factors(self) -> _Factors:
        """They stay in memory for as long as some thread's latest weight is this one."""
        if getattr(_threads, "owner", None) is not self:
            _threads.factors, _threads.first = None, -1
            with self._lock:
                _threads.factors = self._loaded() or self._load()
                self._loaded = weakref.ref(_threads.factors)
            _threads.owner = self
        factors: _Factors = _threads.factors
        return factors

    def _load(self) -> _Factors:
        target, experts, rank = self.placement.target, self.placement.experts, self.placement.rank
        # PEFT puts the experts one after the other in A's rows, but interleaves them in B's columns.
        down = _floats(target.down).reshape(experts, rank, -1)
        up = _floats(target.up).reshape(-1, rank, experts).transpose(2, 0, 1).copy()
        left, right = (down.transpose(0, 2, 1), up.transpose(0, 2, 1)) if self.placement.is_transposed else (up, down)
        return _Factors(left, right, self.scale(), _floats(target.magnitude) if target.magnitude else None)

    def _tiles(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The ranges of elements that cover the given one. No tile reaches into a second expert."""
        tile, expert = self._tile_size, self._rows * self._width
        start -= start % expert % tile
        while start < stop:
            yield start, (start := min(start + tile, start - start % expert + expert))

    def _sum(self, first: int, stop: int) -> Array:
        """In a buffer that this thread's next tile will use again."""
        import numpy as np

        factors = self._factors()
        if len(getattr(_threads, "buffer", ())) < stop - first:
            _threads.buffer = np.empty(stop - first, "<f4")
        total: Array = _threads.buffer[: stop - first]
        expert, row = divmod(first // self._width, self._rows)
        rows = total.reshape(-1, self._width)
        np.matmul(factors.left[expert, row : row + len(rows)], factors.right[expert], out=rows)
        step = _CACHE_SIZED if self.base.block_hint() == BLOCK else len(total)
        with scratch(step * F32.size) as raw:
            for done in range(0, len(total), step):
                part = total[done : done + step]
                self._wide_base.fill(first + done, raw[: part.nbytes])
                part *= factors.scale
                part += np.frombuffer(raw, "<f4", len(part))
        return rows

    def _calculate(self, first: int, stop: int) -> None:
        import numpy as np

        magnitude, row = self._factors().magnitude, first // self._width
        with np.errstate(all="ignore"):
            by_column = (
                magnitude / self._norms_of_columns() if magnitude is not None and self.placement.is_transposed else None
            )
            total = self._sum(first, stop)
            if by_column is not None:
                total *= by_column
            elif magnitude is not None:
                total *= (magnitude[row : row + len(total)] / np.linalg.norm(total, axis=1))[:, None]

    def _norms_of_columns(self) -> Array:
        import numpy as np

        with self._lock:
            if self._column_norms is None:
                sums = (self._sum(*tile) for tile in self._tiles(0, self.numel))
                squares = sum(np.square(total, dtype=np.float64).sum(axis=0) for total in sums)
                self._column_norms = np.sqrt(squares).astype(np.float32)
        return self._column_norms

    def fill(self, start: int, out: memoryview) -> None:
        import numpy as np

        self._factors()
        target = np.frombuffer(out, "<f4")
        for first, stop in self._tiles(start, start + len(target)):
            if _threads.first != first:  # Ranges seldom end where tiles do, so the last one serves the next call too.
                _threads.first = -1
                self._calculate(first, stop)
                _threads.first = first
            low, high = max(start, first), min(start + len(target), stop)
            target[low - start : high - start] = _threads.buffer[low - first : high - first]


class MergedBias(LazyTensor):
    """bias + scale * lora_B.bias in fp32."""

    __slots__ = ("added", "base", "scale")

    def __init__(self, base: LazyTensor, added: LazyTensor, scale: Callable[[], float]) -> None:
        super().__init__(F32, base.shape)
        self.base, self.added, self.scale = base, added, scale

    def inputs(self) -> Sequence[LazyTensor]:
        return self.base, self.added

    def fill(self, start: int, out: memoryview) -> None:
        count = len(out) // F32.size
        out[:] = (_floats(self.base, start, count) + _floats(self.added, start, count) * self.scale()).tobytes()
