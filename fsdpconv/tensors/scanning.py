"""What is noticed of a tensor's values as they are read, so that judging them takes no second read."""

from bisect import bisect_right

from fsdpconv.tensors import kernels
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.lazy import Elementwise, LazyTensor


class ZeroRuns:
    """Where a tensor has been seen to be zero, in runs of `least` elements or more. Threads read it in any order."""

    __slots__ = ("_least", "_merged", "_runs", "has_others")

    def __init__(self, least: int) -> None:
        self._least = least
        self._runs: list[tuple[int, int]] = []
        self._merged = 0
        self.has_others = False
        """Whether a value has been seen that is not zero."""

    def __bool__(self) -> bool:
        return bool(self._runs)

    def record(self, start: int, data: memoryview, dtype: DType) -> None:
        runs = kernels.zero_runs(data, dtype.size, self._least)
        if runs:
            self._runs.extend([(start + first, start + stop) for first, stop in runs])
        if runs != [(0, len(data) // dtype.size)]:
            self.has_others = True

    def run_at(self, index: int) -> range:
        """The run that holds an element; empty if there is none. Not to be asked while the tensor is being read."""
        if self._merged < len(self._runs):
            merged: list[tuple[int, int]] = []
            for first, stop in sorted(self._runs):
                if merged and first <= merged[-1][1]:
                    merged[-1] = merged[-1][0], max(stop, merged[-1][1])
                else:
                    merged.append((first, stop))
            self._runs, self._merged = merged, len(merged)
        place = bisect_right(self._runs, index, key=lambda run: run[0]) - 1
        return range(*self._runs[place]) if place >= 0 and index < self._runs[place][1] else range(0)

    def covers(self, start: int, count: int) -> bool:
        return self.run_at(start).stop >= start + count


class Scanned(Elementwise):
    """Another tensor's values, which are looked at while each block is still in the processor's cache."""

    __slots__ = ("has_infinity", "has_nan", "meaning", "zeros")

    def __init__(self, source: LazyTensor, zeros: ZeroRuns | None, meaning: DType | None = None) -> None:
        """`meaning` is the float that plain bytes stand for."""
        super().__init__(source)
        self.zeros, self.meaning = zeros, meaning or source.dtype
        self.has_nan = self.has_infinity = False

    def fill(self, start: int, out: memoryview) -> None:
        self.source.fill(start, out)
        self.look_at(start, out)

    def look_at(self, start: int, data: memoryview) -> None:
        if self.zeros is not None:
            self.zeros.record(start, data, self.dtype)
        if not self.has_nan and kernels.has_non_finite(data, self.meaning):
            import numpy as np

            from fsdpconv.tensors import numeric

            if np.isnan(numeric.decode(data, self.meaning)).any():
                self.has_nan = True
            else:
                self.has_infinity = True


def unscanned(tensor: LazyTensor) -> LazyTensor:
    return tensor.source if isinstance(tensor, Scanned) else tensor
