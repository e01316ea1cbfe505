"""How two tensors differ."""

import math
from dataclasses import dataclass

from fsdpconv.parallel import ThreadPool
from fsdpconv.tensors.lazy import LazyTensor, Shape

_STEP = 1 << 16


@dataclass(frozen=True)
class TensorDiff:
    name: str
    shape_a: Shape
    shape_b: Shape
    dtype_a: str
    dtype_b: str
    different: bool
    """Whether the tensors differ by more than the tolerances allow."""
    changed_elements: int | None = None
    """How many elements lie outside the tolerances. None, as the two below, where the shapes differ."""
    largest: float | None = None
    """The largest |a - b|. Infinite where only one side is finite."""
    relative: float | None = None
    """The L2 norm of a - b over that of a."""


def compare(name: str, a: LazyTensor, b: LazyTensor, atol: float, rtol: float, pool: ThreadPool) -> TensorDiff:
    described = (name, a.shape, b.shape, str(a.dtype), str(b.dtype))
    if a.shape != b.shape:
        pool.advance(a.nbytes)
        return TensorDiff(*described, different=True)
    sums, unread = _Sums(a, b, atol, rtol), []
    for start, count in max((a, b), key=lambda tensor: tensor.block_hint()).spans(max(a.dtype.size, b.dtype.size)):
        first, second = a.read(start, count), b.read(start, count)
        if a.dtype is b.dtype and first == second:
            unread.append((start, count))
        else:
            sums.add(first, second)
        pool.advance(len(first))
    # Equal blocks matter only to the norm of a tensor that differs elsewhere.
    if sums.largest:
        for span in unread:
            block = a.read(*span)
            sums.add(block, block)
    relative = math.sqrt(sums.difference / sums.norm) if sums.norm else math.inf if sums.largest else 0.0
    # A tolerance says that values matter and representation does not.
    different = bool(sums.outside) or (a.dtype is not b.dtype and not (atol or rtol))
    return TensorDiff(
        *described, different, sums.outside, sums.largest, math.inf if sums.largest == math.inf else relative
    )


class _Sums:
    def __init__(self, a: LazyTensor, b: LazyTensor, atol: float, rtol: float) -> None:
        self._dtypes, self._atol, self._rtol = (a.dtype, b.dtype), atol, rtol
        self.outside = 0
        self.largest = self.difference = self.norm = 0.0

    def add(self, first: bytearray, second: bytearray) -> None:
        import numpy as np

        from fsdpconv.tensors import numeric

        for start in range(0, len(first) // self._dtypes[0].size, _STEP):
            a, b = (
                numeric.decode(memoryview(raw)[start * dtype.size : (start + _STEP) * dtype.size], dtype)
                for raw, dtype in zip((first, second), self._dtypes, strict=True)
            )
            wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
            with np.errstate(all="ignore"):
                size, gap = np.abs(a.astype(wide)), np.abs(a.astype(wide) - b.astype(wide))
                if a.dtype.kind in "iu" and b.dtype.kind in "iu":  # float64 cannot tell large integers apart.
                    gap = np.maximum(gap, a != b)
                if not math.isfinite(gap.max()):
                    odd = ~np.isfinite(gap)
                    gap[odd] = np.where((a[odd] == b[odd]) | (np.isnan(a[odd]) & np.isnan(b[odd])), 0, np.inf)
                    size[odd] = 0
                self.outside += int(
                    np.count_nonzero(gap > (self._atol + self._rtol * size if self._rtol else self._atol))
                )
                self.largest = max(self.largest, float(gap.max()))
                self.difference += float(np.square(gap).sum())
                self.norm += float(np.square(size).sum())
