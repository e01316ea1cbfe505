"""Codes and scales that are made from a plain weight as they are read."""

import threading
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Sequence

from fsdpconv.quantization.bands import Band, Bands
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.lazy import LARGE_BLOCK, WHOLE, LazyTensor, Shape, Stretch

_ROOM = 16 << 20
_COST_OF_AN_ENTRY = 256
_NO_CODES = memoryview(bytearray())


class KeptScales:
    """Making codes gives their scales too. They wait here to be written, which saves reading the weight again.

    One serves a whole job. When it is full, the oldest go.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, bytearray] = {}
        self._used = 0
        self._lock = threading.RLock()

    def keep(self, key: Hashable, scales: bytearray) -> None:
        with self._lock:
            self.take(key)
            self._kept[key] = scales
            self._used += len(scales) + _COST_OF_AN_ENTRY
            while self._used > _ROOM:
                self.take(next(iter(self._kept)))

    def take(self, key: Hashable) -> bytearray | None:
        with self._lock:
            if (scales := self._kept.pop(key, None)) is not None:
                self._used -= len(scales) + _COST_OF_AN_ENTRY
            return scales


class Codes(LazyTensor):
    """They are made in fixed bands of `step` rows."""

    __slots__ = ("bands", "scales", "source")
    scales: "Scales"

    def __init__(self, source: LazyTensor, dtype: DType, shape: Shape, rows: int, width: int, step: int) -> None:
        super().__init__(dtype, shape)
        self.source, self.bands = source, Bands(rows, width, step, step)

    @abstractmethod
    def encode(self, band: Band, codes: memoryview, scales: memoryview) -> None:
        """`codes` is empty where only the scales are wanted."""

    def inputs(self) -> Sequence[LazyTensor]:
        return (self.source,)

    def block_hint(self) -> int:
        hint = self.source.block_hint()
        return hint if hint == WHOLE else min(hint, LARGE_BLOCK)

    def boundary(self, position: int) -> int:
        return self.bands.boundary(position)

    def fill(self, start: int, out: memoryview) -> None:
        def compute(band: Band, codes: memoryview) -> None:
            scales = bytearray(self.scales.bytes_for(band))
            self.encode(band, codes, memoryview(scales))
            self.scales.kept.keep((self, band), scales)

        self.bands.fill(start, out, self.dtype.size, compute)


class Scales(LazyTensor):
    """One row of them serves `height` rows of the codes."""

    __slots__ = ("_bands", "_codes", "_height", "kept")
    is_by_product = True

    def __init__(self, codes: Codes, dtype: DType, shape: Shape, height: int, kept: KeptScales) -> None:
        super().__init__(dtype, shape)
        self._codes, self._height, self.kept = codes, height, kept
        step = codes.bands.step // height
        self._bands = Bands(shape[-2], shape[-1], step, step)

    def bytes_for(self, band: Band) -> int:
        return -(-band.rows // self._height) * self.shape[-1] * self.dtype.size

    def inputs(self) -> Sequence[LazyTensor]:
        return (self._codes,)

    def touched(self, start: int, count: int) -> Iterable[Stretch]:
        return []  # Most have been kept, and to fetch their weight ahead would double the traffic.

    def boundary(self, position: int) -> int:
        return self._bands.boundary(position)

    def fill(self, start: int, out: memoryview) -> None:
        def compute(own: Band, scales: memoryview) -> None:
            band = Band(own.matrix, own.first * self._height, min(own.stop * self._height, self._codes.bands.rows))
            if (kept := self.kept.take((self._codes, band))) is not None:
                scales[:] = kept
            else:
                self._codes.encode(band, _NO_CODES, scales)

        self._bands.fill(start, out, self.dtype.size, compute)
