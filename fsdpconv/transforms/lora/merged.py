"""A weight with its adapter added in, calculated a tile of rows at a time."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import LARGE_BLOCK, LazyTensor
from fsdpconv.transforms.lora.placement import Placement

if TYPE_CHECKING:
    from fsdpconv.tensors.numeric import Array

_TILE_ELEMENTS = 1 << 17
_threads = threading.local()


def _floats(tensor: LazyTensor, start: int = 0, count: int | None = None) -> Array:
    from fsdpconv.tensors import numeric

    return numeric.values(tensor, start, count).astype("<f4", copy=False)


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

    __slots__ = ("_column_norms", "_loaded", "_lock", "_rows", "_width", "base", "placement", "scale")

    def __init__(self, base: LazyTensor, placement: Placement, scale: Callable[[], float]) -> None:
        super().__init__(F32, base.shape)
        self.base, self.placement, self.scale = base, placement, scale
        is_stack = len(base.shape) == 3 and len(placement.target.down.shape) == 2
        self._rows = base.shape[is_stack]
        self._width = base.numel // max(1, placement.experts * self._rows)
        self._lock = threading.RLock()
        self._loaded: Callable[[], _Factors | None] = lambda: None
        self._column_norms: Array | None = None

    def inputs(self) -> Sequence[LazyTensor]:
        return (self.base, *self.placement.target.factors.values())

    def _factors(self) -> _Factors:
        """They stay in memory for as long as some thread's latest weight is this one."""
        if getattr(_threads, "owner", None) is not self:
            _threads.factors, _threads.tile = None, (-1, None)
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
        tile, expert = max(1, _TILE_ELEMENTS // self._width) * self._width, self._rows * self._width
        start -= start % expert % tile
        while start < stop:
            yield start, (start := min(start + tile, start - start % expert + expert))

    def _sum(self, first: int, base: Array) -> Array:
        factors = self._factors()
        expert, row = divmod(first // self._width, self._rows)
        total: Array = factors.left[expert, row : row + len(base) // self._width] @ factors.right[expert]
        total *= factors.scale
        total += base.reshape(total.shape)
        return total

    def _tile(self, first: int, base: Array) -> Array:
        import numpy as np

        magnitude, row = self._factors().magnitude, first // self._width
        with np.errstate(all="ignore"):
            total = self._sum(first, base)
            if magnitude is not None and self.placement.is_transposed:
                total *= magnitude / self._norms_of_columns()
            elif magnitude is not None:
                total *= (magnitude[row : row + len(total)] / np.linalg.norm(total, axis=1))[:, None]
        return total.reshape(-1)

    def _norms_of_columns(self) -> Array:
        import numpy as np

        with self._lock:
            if self._column_norms is None:
                sums = (self._sum(first, base) for first, base in self._base_tiles(list(self._tiles(0, self.numel))))
                squares = sum(np.square(total, dtype=np.float64).sum(axis=0) for total in sums)
                self._column_norms = np.sqrt(squares).astype(np.float32)
        return self._column_norms

    def _base_tiles(self, tiles: list[tuple[int, int]]) -> Iterator[tuple[int, Array]]:
        """A remote base is read many tiles at a time."""
        from fsdpconv.tensors import numeric

        size = self.base.dtype.size
        batch = max(1, min(self.base.block_hint(), LARGE_BLOCK) // (_TILE_ELEMENTS * size))
        for index in range(0, len(tiles), batch):
            run = tiles[index : index + batch]
            start = run[0][0]
            raw = memoryview(self.base.read(start, run[-1][1] - start))
            for first, stop in run:
                values = numeric.decode(raw[(first - start) * size : (stop - start) * size], self.base.dtype)
                yield first, values.astype("<f4", copy=False)

    def fill(self, start: int, out: memoryview) -> None:
        import numpy as np

        self._factors()
        target = np.frombuffer(out, "<f4")
        tiles = list(self._tiles(start, start + len(target)))
        # Ranges seldom end where tiles do, so the last one is kept for the next call.
        kept = [_threads.tile] if tiles and tiles[0][0] == _threads.tile[0] else []
        fresh = ((first, self._tile(first, base)) for first, base in self._base_tiles(tiles[len(kept) :]))
        for first, tile in chain(kept, fresh):
            run = tile[max(0, start - first) : start + len(target) - first]
            target[max(0, first - start) :][: len(run)] = run
            _threads.tile = first, tile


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
