"""What kernels.py does where the C extension was not built. tensors/_quantization.c explains the rounding."""

import numpy as np

from fsdpconv.quantization.kernels import Typed
from fsdpconv.tensors import kernels, numeric
from fsdpconv.tensors.dtypes import E4M3, E8M0, F16, F32, U8
from fsdpconv.tensors.lazy import Shape
from fsdpconv.tensors.numeric import Array

_MAGNITUDE, _INFINITY, _NAN = 0x7FFFFFFF, 0x7F800000, 0x7FC00000
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], "<f4")
_SIGNED_E2M1 = np.concatenate([_E2M1, -_E2M1])


def _floats(typed: Typed) -> Array:
    return numeric.decode(typed.data, E8M0 if typed.dtype is U8 else typed.dtype).astype("<f4", copy=False)


def _store(values: Array, target: Typed) -> bool:
    """Gives whether a finite value became infinite."""
    values = np.ascontiguousarray(values, "<f4").reshape(-1)
    values[np.isnan(values)] = np.nan  # All the same one.
    if target.dtype is F32:
        target.data[:] = values.data.cast("B")
        return False
    return kernels.cast(values.data.cast("B"), F32, target.data, target.dtype)


def _spread(scales: Array, rows: int, columns: int, block: Shape, skipped: int = 0) -> Array:
    """The scale of each element."""
    grid = scales.reshape(-1, -(-columns // block[1]))
    spread: Array = grid[:, np.arange(columns) // block[1]][np.arange(skipped, skipped + rows) // block[0]]
    return spread


def _small_floats(sizes: Array, digits: int, normal: int) -> Array:
    """The codes of magnitudes in a float with so many digits after the point, and `normal` as its least exponent."""
    power = np.maximum(sizes.view("<u4") & _INFINITY, normal << 23)
    large = power + (23 - digits << 23)
    codes: Array = (sizes + large.view("<f4")).view("<u4") - large + (power - (normal << 23) >> 23 - digits)
    return codes.astype("u1")


def _nibbles(data: Array) -> Array:
    return np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], -1)


def from_blocks(codes: Typed, scales: Typed, target: Typed, columns: int, block: Shape, skipped: int) -> bool:
    rows = len(target.data) // target.dtype.size // columns
    if codes.dtype is E4M3:
        values = _floats(codes).reshape(rows, columns)
    else:
        values = _nibbles(np.frombuffer(codes.data, "u1").reshape(rows, -1))[:, :columns].astype("<f4") - 8
    with np.errstate(all="ignore"):
        return _store(values * _spread(_floats(scales), rows, columns, block, skipped), target)


def to_fp8(source: Typed, codes: memoryview, scales: Typed, columns: int, block: Shape, powers_of_two: bool) -> None:
    with np.errstate(all="ignore"):
        values = _floats(source).reshape(-1, columns)
        largest = values.view("<u4") & _MAGNITUDE
        for axis, size in enumerate(block):
            largest = np.maximum.reduceat(largest, np.arange(0, values.shape[axis], size), axis)
        bits = np.where(largest, largest.view("<f4") / np.float32(448), np.float32(1)).view("<u4")
        bits = np.maximum(bits, (103 if scales.dtype is F16 else 1) << 23)
        if powers_of_two or scales.dtype.size == 1:
            bits = bits + 0x7FFFFF & _INFINITY
        bits[largest >= _INFINITY] = _NAN
        if scales.dtype.size == 1:
            np.frombuffer(scales.data, "u1")[:] = bits.reshape(-1) >> 23
        else:
            _store(bits.view("<f4"), scales)
        if codes:
            each = _spread(_floats(scales), len(values), columns, block)
            scaled = values / each
            made = (
                _small_floats(np.minimum(np.abs(scaled), np.float32(448)), 3, 121) | np.signbit(scaled).view("u1") << 7
            )
            np.frombuffer(codes, "u1")[:] = np.where(np.isfinite(each), made, 0x7F).reshape(-1)


def _groups(stored: memoryview, floats: Typed, columns: int, first: int, width: int) -> Array:
    """The codes or scales of these floats, as (column, group, byte)."""
    count = len(floats.data) // floats.dtype.size // columns // 32
    return np.frombuffer(stored, "u1").reshape(columns, -1, width)[:, first : first + count]


def from_mxfp4(target: Typed, codes: memoryview, scales: memoryview, columns: int, first: int) -> bool:
    exponents = _groups(scales, target, columns, first, 1)
    factors = numeric.decode(exponents.tobytes(), E8M0).reshape(exponents.shape)
    with np.errstate(all="ignore"):
        values = _SIGNED_E2M1[_nibbles(_groups(codes, target, columns, first, 16))] * factors
        return _store(values.reshape(columns, -1).T, target)


def to_mxfp4(source: Typed, codes: memoryview, scales: memoryview, columns: int, first: int) -> None:
    with np.errstate(all="ignore"):
        values = _floats(source).reshape(-1, 32, columns)
        sizes = values.view("<u4") & _MAGNITUDE
        largest = sizes.max(axis=1, keepdims=True)
        is_finite, exponents = largest < _INFINITY, np.maximum(largest + 0x3FFFFF >> 23, 2) - 2
        _groups(scales, source, columns, first, 1)[:] = np.where(is_finite, exponents, 255).transpose(2, 0, 1)
        if codes:
            made = _small_floats(sizes.view("<f4") * (254 - exponents << 23).view("<f4"), 1, 127)
            made = (made | np.signbit(values).view("u1") << 3) * is_finite
            _groups(codes, source, columns, first, 16)[:] = (made[:, ::2] | made[:, 1::2] << 4).transpose(2, 0, 1)
