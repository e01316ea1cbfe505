"""The arithmetic of the schemes: by the C extension if it was built, or else by numpy, to the same bits."""

from typing import NamedTuple

from fsdpconv.tensors import kernels
from fsdpconv.tensors.dtypes import E4M3, E8M0, I32, U8, DType
from fsdpconv.tensors.kernels import KINDS
from fsdpconv.tensors.lazy import Shape

SCALE_KINDS = KINDS | {U8: 3, E8M0: 3}  # A byte is worth 2 ** (byte - 127).
CODE_KINDS = {E4M3: 0, I32: 1}


class Typed(NamedTuple):
    data: memoryview
    dtype: DType


def from_blocks(codes: Typed, scales: Typed, target: Typed, columns: int, block: Shape, skipped: int) -> bool:
    """Whole rows, of which the first is number `skipped` of its block. Gives whether a finite value became infinite."""
    if native := kernels.native:
        stored = (codes.data, CODE_KINDS[codes.dtype], scales.data, SCALE_KINDS[scales.dtype])
        return bool(native.from_blocks(*stored, target.data, KINDS[target.dtype], columns, block, skipped))
    from fsdpconv.quantization import numpy_kernels

    return numpy_kernels.from_blocks(codes, scales, target, columns, block, skipped)


def to_fp8(source: Typed, codes: memoryview, scales: Typed, columns: int, block: Shape, powers_of_two: bool) -> None:
    """Whole bands of blocks. A block that holds NaN or infinity becomes NaN. `codes` may be empty."""
    if native := kernels.native:
        stored = (codes, scales.data, SCALE_KINDS[scales.dtype])
        native.to_fp8(source.data, KINDS[source.dtype], *stored, columns, block, powers_of_two)
        return
    from fsdpconv.quantization import numpy_kernels

    numpy_kernels.to_fp8(source, codes, scales, columns, block, powers_of_two)


def from_mxfp4(target: Typed, codes: memoryview, scales: memoryview, columns: int, first: int) -> bool:
    """The codes have a row for each of the target's columns. Those from the group `first` on are used."""
    if native := kernels.native:
        return bool(native.from_mxfp4(target.data, KINDS[target.dtype], codes, scales, columns, first))
    from fsdpconv.quantization import numpy_kernels

    return numpy_kernels.from_mxfp4(target, codes, scales, columns, first)


def to_mxfp4(source: Typed, codes: memoryview, scales: memoryview, columns: int, first: int) -> None:
    """The way back. `codes` may be empty."""
    if native := kernels.native:
        native.to_mxfp4(source.data, KINDS[source.dtype], codes, scales, columns, first)
        return
    from fsdpconv.quantization import numpy_kernels

    numpy_kernels.to_mxfp4(source, codes, scales, columns, first)
