"""Tensors whose values are in no file: constants, casts, means, and reductions of partial values."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

from fsdpconv.tensors import kernels
from fsdpconv.tensors.dtypes import F16, F32, F64, U8, DType
from fsdpconv.tensors.lazy import BLOCK, Elementwise, LazyTensor, Shape, Stretch, block_size
from fsdpconv.tensors.scratch import scratch

# Fewer elements at a time would suit the cache, but the threads then mostly wait for the interpreter's lock.
_BATCH = 1 << 19
REDUCTIONS = {"sum": "add", "avg": "add", "product": "multiply", "max": "maximum", "min": "minimum"}


class Constant(LazyTensor):
    """Bytes that are in memory."""

    __slots__ = ("_data",)

    def __init__(self, data: bytes, dtype: DType = U8, shape: Shape | None = None) -> None:
        super().__init__(dtype, (len(data) // dtype.size,) if shape is None else shape)
        self._data = memoryview(data)

    def fill(self, start: int, out: memoryview) -> None:
        first = start * self.dtype.size
        out[:] = self._data[first : first + len(out)]


class Zeros(LazyTensor):
    __slots__ = ()

    def fill(self, start: int, out: memoryview) -> None:
        out[:] = bytes(len(out))


class Rounding(LazyTensor):
    """One that can round its values as it computes them, which saves a cast its pass."""

    __slots__ = ()

    @abstractmethod
    def fill_as(self, start: int, out: memoryview, dtype: DType) -> bool:
        """Gives whether a finite value became infinite."""

    def fill(self, start: int, out: memoryview) -> None:
        self.fill_as(start, out, self.dtype)


class Cast(Elementwise):
    __slots__ = ("overflowed",)

    def __init__(self, source: LazyTensor, dtype: DType) -> None:
        super().__init__(source, dtype)
        self.overflowed = False
        """Whether a finite value has become infinite in what was read so far."""

    def fill(self, start: int, out: memoryview) -> None:
        if isinstance(self.source, Rounding) and self.dtype in kernels.KINDS:
            if self.source.fill_as(start, out, self.dtype):
                self.overflowed = True
            return
        size, stored, hint = self.dtype.size, self.source.dtype, self.source.block_hint()
        count = len(out) // size
        batch = min(count or 1, _BATCH if hint == BLOCK else block_size(hint) // stored.size)
        with scratch(batch * stored.size) as raw:
            for done in range(0, count, batch):
                source = raw[: min(batch, count - done) * stored.size]
                self.source.fill(start + done, source)
                if kernels.cast(source, stored, out[done * size : (done + batch) * size], self.dtype):
                    self.overflowed = True


def uncast(tensor: LazyTensor) -> LazyTensor:
    """A merged weight is a cast of its fp32 value, and rounding that twice would lose accuracy."""
    return tensor.source if isinstance(tensor, Cast) else tensor


def as_dtype(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    return tensor if tensor.dtype is dtype else Cast(tensor, dtype)


class Mean(LazyTensor):
    """The weighted mean of tensors of one dtype, in float32 or float64."""

    __slots__ = ("terms", "weights")

    def __init__(self, terms: Sequence[LazyTensor], weights: Sequence[float]) -> None:
        super().__init__(F64 if terms[0].dtype is F64 else F32, terms[0].shape)
        self.terms, self.weights = terms, weights

    def inputs(self) -> Sequence[LazyTensor]:
        return self.terms

    def touched(self, start: int, count: int) -> Iterable[Stretch]:
        return [(term, start, count) for term in self.terms]

    def fill(self, start: int, out: memoryview) -> None:
        size, stored, terms = self.dtype.size, self.terms[0].dtype, self.terms
        count = len(out) // size
        room = max(4 * BLOCK, block_size(self.block_hint()))
        batch = min(count or 1, max(1 << 12, room // (len(terms) * stored.size)))
        with scratch(batch * stored.size * len(terms)) as raw:
            for done in range(0, count, batch):
                length = min(batch, count - done) * stored.size
                for number, term in enumerate(terms):
                    term.fill(start + done, raw[number * length : (number + 1) * length])
                target = out[done * size : (done + batch) * size]
                kernels.mean(raw[: length * len(terms)], stored, self.weights, target, self.dtype)


class Shifted(Elementwise):
    """Another tensor's values with a number added, rounded to its dtype."""

    __slots__ = ("amount",)

    def __init__(self, source: LazyTensor, amount: float) -> None:
        super().__init__(source)
        self.amount = amount

    def fill(self, start: int, out: memoryview) -> None:
        from fsdpconv.tensors import numeric

        numeric.encode(numeric.values(self.source, start, len(out) // self.dtype.size) + self.amount, self.dtype, out)


class Scaled(Elementwise):
    """Another tensor's values times a number, in float32."""

    __slots__ = ("factor",)

    def __init__(self, source: LazyTensor, factor: float) -> None:
        super().__init__(source, F32)
        self.factor = factor

    def fill(self, start: int, out: memoryview) -> None:
        from fsdpconv.tensors import numeric

        numeric.encode(numeric.values(self.source, start, len(out) // F32.size).astype("<f8") * self.factor, F32, out)


class Reduced(LazyTensor):
    """The value of a DTensor's Partial placement: every rank's term, combined in rank order."""

    __slots__ = ("operation", "terms")

    def __init__(self, terms: Sequence[LazyTensor], operation: str) -> None:
        super().__init__(terms[0].dtype, terms[0].shape)
        self.terms, self.operation = terms, operation

    def inputs(self) -> Sequence[LazyTensor]:
        return self.terms

    def fill(self, start: int, out: memoryview) -> None:
        import numpy as np

        from fsdpconv.tensors import numeric

        count, combine = len(out) // self.dtype.size, getattr(np, REDUCTIONS[self.operation])
        total = numeric.values(self.terms[0], start, count)
        if self.dtype is F16:
            total = total.astype(np.float32)
        with np.errstate(all="ignore"):
            for term in self.terms[1:]:
                total = combine(total, numeric.values(term, start, count))
            if self.operation == "avg":
                total = total / len(self.terms)
        numeric.encode(total, self.dtype, out)


def item(tensor: LazyTensor) -> float:
    """The one number in a tensor. Raises ValueError if it has more."""
    if tensor.numel != 1 or (tensor.dtype.is_float and not tensor.dtype.castable):
        raise ValueError(f"a tensor of {tensor.dtype} {list(tensor.shape)} stands for one number")
    if not tensor.dtype.castable:
        return int.from_bytes(tensor.read(), "little", signed=tensor.dtype.torch.startswith("int"))
    wide = tensor if tensor.dtype is F64 else as_dtype(tensor, F32)
    return float(memoryview(wide.read()).cast("d" if tensor.dtype is F64 else "f")[0])
