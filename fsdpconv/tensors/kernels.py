"""Casts, means, strided copies and scans: by the C extension if it was built, or else by numpy, to the same result."""

import math
import os
from array import array
from collections.abc import Callable, Sequence
from types import ModuleType

from fsdpconv.tensors.dtypes import BF16, BY_TORCH, E4M3, E8M0, F16, F32, F64, DType
from fsdpconv.tensors.lazy import Shape

_CACHE_SIZED = 1 << 17  # numpy makes several passes.
KINDS = {F32: 0, F16: 1, BF16: 2}
# The exponents' bits of the floats in a word of 8 bytes.
EXPONENTS = {F64: 0x7FF0000000000000, F32: 0x7F8000007F800000, F16: 0x7C007C007C007C00, BF16: 0x7F807F807F807F80}
EXPONENTS |= {BY_TORCH["float8_e5m2"]: 0x7C7C7C7C7C7C7C7C, E4M3: 0x7F7F7F7F7F7F7F7F}


def _extension() -> ModuleType | None:
    if os.environ.get("FSDPCONV_KERNELS") == "numpy":
        return None
    try:
        from fsdpconv.tensors import _kernels
    except ImportError:
        return None
    return _kernels


native = _extension()
# These two read files, where the system has preadv. Their callers have a way of their own without them.
read_chunks: Callable[..., int] | None = getattr(native, "read_chunks", None)
read_runs: Callable[[int, int, int, int, memoryview], bool] | None = getattr(native, "read_runs", None)


def in_use() -> str:
    return f"native kernels, {native.INSTRUCTIONS}" if native else "numpy kernels"


def cast(source: memoryview, stored: DType, target: memoryview, dtype: DType) -> bool:
    """Rounds as torch does. Gives whether a finite value became infinite."""
    if native and stored in KINDS and dtype in KINDS:
        return bool(native.cast(source, KINDS[stored], target, KINDS[dtype]))
    from fsdpconv.tensors import numeric

    step, overflowed = _CACHE_SIZED, False
    for first in range(0, len(target) // dtype.size, step):
        part = source[first * stored.size : (first + step) * stored.size]
        overflowed |= numeric.cast(part, stored, target[first * dtype.size : (first + step) * dtype.size], dtype)
    return overflowed


def mean(terms: memoryview, stored: DType, weights: Sequence[float], target: memoryview, dtype: DType) -> None:
    """`terms` holds one run of values for each weight. The sum and the division are done in float64."""
    if native and stored in KINDS and dtype is F32:
        native.mean(terms, KINDS[stored], memoryview(array("d", weights)), math.fsum(weights), target)
        return
    import numpy as np

    from fsdpconv.tensors import numeric

    length, total = len(terms) // len(weights), np.full(len(target) // dtype.size, -0.0)
    with np.errstate(all="ignore"):
        for number, weight in enumerate(weights):
            total += numeric.decode(terms[number * length : (number + 1) * length], stored).astype("<f8") * weight
        numeric.encode(total / math.fsum(weights), dtype, target)


def has_non_finite(data: memoryview, dtype: DType) -> bool:
    if dtype is E8M0:
        return 0xFF in data.tobytes()
    if native and dtype in EXPONENTS:
        return bool(native.has_non_finite(data, EXPONENTS[dtype]))
    import numpy as np

    from fsdpconv.tensors import numeric

    if dtype not in EXPONENTS:
        return not np.isfinite(numeric.decode(data, dtype)).all()
    # Much faster on the bits than on converted values.
    bits, exponent = np.frombuffer(data, f"<u{dtype.size}"), EXPONENTS[dtype] % (1 << 8 * dtype.size)
    return any(
        (bits[first : first + _CACHE_SIZED] & exponent).max() == exponent for first in range(0, len(bits), _CACHE_SIZED)
    )


def zero_runs(data: memoryview, size: int, least: int) -> list[tuple[int, int]]:
    """The start and stop of each run of zeros that has `least` floats of `size` bytes or more, or touches an end."""
    if native:
        runs: list[tuple[int, int]] = native.zero_runs(data, size, least)
        return runs
    import numpy as np

    bits, magnitude = np.frombuffer(data, f"<u{size}"), (1 << 8 * size - 1) - 1
    if (bits[::least] & magnitude).all() and (bits[-1:] & magnitude).all():
        return []
    edges = np.flatnonzero(np.diff(bits & magnitude == 0, prepend=False, append=False)).reshape(-1, 2)
    is_wanted = (edges[:, 1] - edges[:, 0] >= least) | (edges[:, 0] == 0) | (edges[:, 1] == len(bits))
    return [(start, stop) for start, stop in edges[is_wanted].tolist()]


def copy(
    source: memoryview, strides: Shape, target: memoryview, target_strides: Shape, shape: Shape, size: int
) -> None:
    """Copies a box of elements of `size` bytes. Each buffer starts at the box's corner, and strides count elements."""
    axes = _merged(shape, strides, target_strides)
    if len(axes) < 2:
        axes = [(1, 0, 0), *(axes or [(1, 1, 1)])]
    lengths, steps, target_steps = zip(*((n, a * size, b * size) for n, a, b in axes), strict=True)
    if native and len(axes) == 2 and target_steps[1] == size:
        native.copy(source, steps, target, target_steps[0], lengths, size)
        return
    import numpy as np

    kind = f"u{size}" if size <= 8 else f"V{size}"
    np.ndarray(lengths, kind, target, strides=target_steps)[...] = np.ndarray(lengths, kind, source, strides=steps)


def _merged(shape: Shape, strides: Shape, target_strides: Shape) -> list[tuple[int, int, int]]:
    """Each axis with its two strides. Those of length 1 are left out, and neighbours that can be one are."""
    axes: list[tuple[int, int, int]] = []
    for length, stride, target_stride in zip(shape, strides, target_strides, strict=True):
        if axes and axes[-1][1:] == (length * stride, length * target_stride):
            axes[-1] = (axes[-1][0] * length, stride, target_stride)
        elif length > 1:
            axes.append((length, stride, target_stride))
    return axes
