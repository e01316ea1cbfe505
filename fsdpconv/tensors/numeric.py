"""Bytes as numpy numbers and back, for the dtypes that numpy lacks too. Importing this imports numpy."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsdpconv.tensors.dtypes import BF16, F16, F32, F64, DType
from fsdpconv.tensors.lazy import LazyTensor

Array = NDArray[Any]

# Exponent bits, exponent bias, and the codes that mean NaN.
_FLOAT8 = {
    "float8_e4m3fn": (4, 7, [0x7F, 0xFF]),
    "float8_e5m2": (5, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "float8_e4m3fnuz": (4, 8, [0x80]),
    "float8_e5m2fnuz": (5, 16, [0x80]),
}
_BF16_NAN, _F16_NAN = 0x7FC0, 0x7E00
_LARGEST = {F16: 65504.0, BF16: 3.3895313892515355e38, F32: 3.4028234663852886e38, F64: 1.7976931348623157e308}
_LEAST_NORMAL_HALF = 0x38800000  # 2**-14 as float32.


@cache
def _float8_values(name: str) -> Array:
    codes = np.arange(256)
    if name == "float8_e8m0fnu":
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127)).astype(np.float32)
    exponent_bits, bias, nans = _FLOAT8[name]
    steps = 1 << (7 - exponent_bits)
    exponent, fraction = np.divmod(codes & 0x7F, steps)
    values = (fraction / steps + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if name == "float8_e5m2":
        values[[0x7C, 0xFC]] = np.inf
    values[128:] *= -1
    values[nans] = np.nan
    return np.asarray(values, np.float32)


def decode(raw: bytes | bytearray | memoryview, dtype: DType) -> Array:
    """The exact values. bfloat16 and 8-bit floats come as float32."""
    if dtype.numpy:
        return np.frombuffer(raw, dtype.numpy)
    if dtype is BF16:
        wide = np.frombuffer(raw, "<u2").astype("<u4")
        wide <<= 16
        return wide.view("<f4")
    return _float8_values(dtype.torch)[np.frombuffer(raw, np.uint8)]


def values(tensor: LazyTensor, start: int = 0, count: int | None = None) -> Array:
    return decode(tensor.read(start, count), tensor.dtype)


def _half_bits(numbers: Array) -> Array:
    """float32 as float16, several times faster than numpy's own cast, which works an element at a time.

    Adding a power of two that is 2**13 times a value's own leaves the value's 11 leading bits, rounded by the
    processor, at the bottom of the sum.
    """
    bits = numbers.view("<u4")
    power = np.maximum(bits & 0x7F800000, _LEAST_NORMAL_HALF)
    power += 13 << 23
    total = np.abs(numbers)
    total += power.view("<f4")
    result: Array = total.view("<u4")  # Only its lower 16 bits matter from here on.
    power -= _LEAST_NORMAL_HALF + (13 << 23)
    power >>= 13
    result += power
    np.right_shift(bits, 16, out=power)
    power &= 0x8000
    result |= power
    return result


def encode(numbers: Array, dtype: DType, out: memoryview, *, in_range: bool = False) -> None:
    """Round as torch does: to nearest even, and from float64 by way of float32.

    `in_range` promises that there is no NaN, and no value beyond the largest of `dtype`.
    """
    with np.errstate(all="ignore"):
        if dtype.castable and dtype is not F64:
            numbers = numbers.astype("<f4", copy=False)
        if dtype is F16 and in_range:
            np.frombuffer(out, "<u2")[:] = _half_bits(numbers)
            return
        if dtype is not BF16:
            np.frombuffer(out, dtype.numpy)[:] = numbers
            if dtype is F16:
                np.frombuffer(out, "<u2")[np.isnan(numbers)] = _F16_NAN
            return
        bits, target = numbers.view("<u4"), np.frombuffer(out, "<u2")
        scratch = np.empty(len(bits) + 1, "<u4")
        rounded = np.right_shift(bits, 16, out=scratch[:-1])
        rounded &= 1
        rounded += bits
        rounded += 0x7FFF
        # Read two bytes further on, each word has its upper half below, which saves a pass of shifting.
        target[:] = np.ndarray(len(bits), "<u4", scratch, 2)
        if not in_range:
            target[np.isnan(numbers)] = _BF16_NAN


def cast(source: memoryview, stored: DType, target: memoryview, dtype: DType) -> bool:
    """Gives whether a finite value became infinite."""
    numbers = decode(source, stored)
    with np.errstate(all="ignore"):
        if stored is F16:  # numpy is very slow at comparing those.
            numbers = numbers.astype("<f4")
        is_safe = -_LARGEST[dtype] <= float(numbers.min()) and float(numbers.max()) <= _LARGEST[dtype]
        if stored is F16 and not is_safe:
            numbers[np.isnan(numbers)] = np.nan
    encode(numbers, dtype, target, in_range=is_safe)
    return not is_safe and bool((np.isinf(decode(target, dtype)) & np.isfinite(numbers)).any())
