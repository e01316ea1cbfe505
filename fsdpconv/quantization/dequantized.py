"""The values that codes and scales stand for."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError
from fsdpconv.quantization import kernels
from fsdpconv.quantization.bands import Band, Bands, rows_at_a_time
from fsdpconv.tensors.computed import Rounding
from fsdpconv.tensors.dtypes import F32, DType
from fsdpconv.tensors.lazy import LazyTensor, Shape, Stretch, Tensors
from fsdpconv.tensors.scratch import scratch

Settings = dict[str, Any]
"""A config's `quantization_config`."""


class Packed(NamedTuple):
    """One weight, as a scheme has found it."""

    name: str
    """The name that it has when it is plain."""
    parts: Tensors
    """What is stored for it."""
    open: Callable[[], "Dequantized"]
    """Raises if the parts do not make a weight."""


class Dequantized(Rounding):
    """Each code times its scale, in float32."""

    __slots__ = ("_bands", "codes", "parts", "scales")

    def __init__(self, shape: Shape, codes: LazyTensor, scales: LazyTensor, step: int, most: int) -> None:
        super().__init__(F32, shape)
        self.codes, self.scales = codes, scales
        self.parts: Tensors = {}
        """All that was stored for it, by the last step of each name."""
        self._bands = Bands(shape[-2], shape[-1], step, most)

    @abstractmethod
    def decode(self, band: Band, out: memoryview, dtype: DType) -> bool:
        """Gives whether a finite value became infinite."""

    def inputs(self) -> Sequence[LazyTensor]:
        return self.codes, self.scales

    def boundary(self, position: int) -> int:
        return self._bands.boundary(position)

    def fill_as(self, start: int, out: memoryview, dtype: DType) -> bool:
        overflows = []
        self._bands.fill(start, out, dtype.size, lambda band, into: overflows.append(self.decode(band, into, dtype)))
        return any(overflows)

    def stored_as(self, name: str) -> Tensors:
        """Its parts, for a weight of this name."""
        module = name[: name.rfind(".") + 1]
        return {module + leaf: part for leaf, part in self.parts.items()}


class BlockScaled(Dequantized):
    """FP8 or packed int4, with a scale for each block of rows and columns. The last blocks may be short."""

    __slots__ = ("block",)

    def __init__(self, shape: Shape, codes: LazyTensor, scales: LazyTensor, block: Shape) -> None:
        super().__init__(shape, codes, scales, 1, rows_at_a_time(codes, 1))
        self.block = block

    def _reads(self, band: Band) -> list[Stretch]:
        (down, across), height, width = grid_of(self.shape[-2:], self.block), self.block[0], self.codes.shape[-1]
        first, stop = band.first // height, -(-band.stop // height)
        return [
            (self.codes, (band.matrix * self.shape[-2] + band.first) * width, band.rows * width),
            (self.scales, (band.matrix * down + first) * across, (stop - first) * across),
        ]

    def touched(self, start: int, count: int) -> Iterable[Stretch]:
        return [stretch for band in self._bands.covering(start, count) for stretch in self._reads(band)]

    def decode(self, band: Band, out: memoryview, dtype: DType) -> bool:
        (_, start, count), (_, *scales) = self._reads(band)
        with scratch(length := count * self.codes.dtype.size) as raw:
            self.codes.fill(start, raw[:length])
            return kernels.from_blocks(
                kernels.Typed(raw[:length], self.codes.dtype),
                kernels.Typed(memoryview(self.scales.read(*scales)), self.scales.dtype),
                kernels.Typed(out, dtype),
                self.shape[-1],
                self.block,
                band.first % self.block[0],
            )


def grid_of(shape: Shape, block: Shape) -> Shape:
    """The shape of the scales."""
    return (*shape[:-2], *(-(-length // size) for length, size in zip(shape[-2:], block, strict=True)))


def is_block(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(type(n) is int and 0 < n < 1 << 31 for n in value)


def unusable(reason: str) -> DamagedError:
    return DamagedError(
        f"{reason}, so the weight's values are lost. Copy the model again, and check that config.json is its own.",
        Code.SCALES,
    )
