"""A weight with its adapter added in, calculated a tile of rows at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import LazyTensor
from fsdpconv.transforms.lora.split import Target

if TYPE_CHECKING:
    from fsdpconv.tensors.numeric import Array

_TILE_ELEMENTS = 1 << 17
_threads = threading.local()


def _floats(tensor: LazyTensor, start: int = 0, count: int | None = None) -> Array:
    from fsdpconv.tensors import numeric

    return numeric.values(tensor, start, count).astype("<f4", copy=False)


class MergedWeight(LazyTensor):
    """W + scale * B @ A in fp32, and for DoRA each output feature rescaled to its magnitude.

    Tiles are fixed, so that the result does not depend on which ranges are asked for, or by how many threads.
    """

    __slots__ = ("_column_norms", "base", "scale", "target", "transposed")

    def __init__(self, base: LazyTensor, target: Target, scale: Callable[[], float], *, transposed: bool) -> None:
        super().__init__(F32, base.shape)
        self.base, self.target, self.scale, self.transposed = base, target, scale, transposed
        self._column_norms: Array | None = None

    def inputs(self) -> Sequence[LazyTensor]:
        return (self.base, *self.target.factors.values())

    def _state(self) -> dict[str, Array]:
        """Each thread keeps the factors of the one weight that it is working on, and its last tile."""
        if getattr(_threads, "owner", None) is not self:
            down = _floats(self.target.down).reshape(self.target.rank, -1)
            up = _floats(self.target.up).reshape(-1, self.target.rank)
            left, right = (down.T, up.T) if self.transposed else (up, down)
            _threads.state = {"left": left, "right": right, "scale": self.scale()}
            if "lora_magnitude_vector" in self.target.factors:
                _threads.state["magnitude"] = _floats(self.target.factors["lora_magnitude_vector"])
            _threads.owner, _threads.tile = self, (-1, None)
        state: dict[str, Array] = _threads.state
        return state

    def _sum(self, rows: slice) -> Array:
        state = self._state()
        total: Array = state["left"][rows] @ state["right"]
        total *= state["scale"]
        total += _floats(self.base, rows.start * total.shape[1], total.size).reshape(total.shape)
        return total

    def _tile(self, first: int, height: int) -> Array:
        import numpy as np

        state, rows = self._state(), slice(first, first + height)
        if _threads.tile[0] != first:
            with np.errstate(all="ignore"):
                total = self._sum(rows)
                if "magnitude" in state and not self.transposed:
                    total *= (state["magnitude"][rows] / np.linalg.norm(total, axis=1))[:, None]
                elif "magnitude" in state:
                    if self._column_norms is None:
                        tiles = (self._sum(slice(row, row + height)) for row in range(0, self.shape[0], height))
                        squares = sum(np.square(tile, dtype=np.float64).sum(axis=0) for tile in tiles)
                        self._column_norms = np.sqrt(squares).astype(np.float32)
                    total *= state["magnitude"] / self._column_norms
            _threads.tile = first, total
        tile: Array = _threads.tile[1]
        return tile.reshape(-1)

    def fill(self, start: int, out: memoryview) -> None:
        import numpy as np

        target, width = np.frombuffer(out, "<f4"), self.numel // self.shape[0]
        height = max(1, _TILE_ELEMENTS // width)
        while len(target):
            index, skipped = divmod(start, height * width)
            run = self._tile(index * height, height)[skipped:][: len(target)]
            target[: len(run)] = run
            start, target = start + len(run), target[len(run) :]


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
