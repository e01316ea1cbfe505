"""The mean of several checkpoints' tensors."""

import math
from collections.abc import Sequence

from fsdpconv.errors import UnsupportedError, UsageError
from fsdpconv.notes import Notes
from fsdpconv.quantization.detection import quantized
from fsdpconv.tensors.computed import Mean, as_dtype, uncast
from fsdpconv.tensors.dtypes import F32, F64, DType
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.text import plural, some


def shares_of(count: int, weights: str | Sequence[float] | None, decay: float | None) -> list[float]:
    """One for each checkpoint, oldest first. They need not add up to one."""
    if weights is not None and decay is not None:
        raise UsageError("Give either --weights or --ema.")
    if decay is not None:
        if not 0 <= decay < 1:
            raise UsageError(f"--ema takes a decay from 0 to below 1, such as 0.9, not {decay}.")
        # The average starts as the first, and each later one is blended in, as in torch's AveragedModel.
        return [decay ** (count - 1 - number) * (1 - decay if number else 1) for number in range(count)]
    try:
        shares = (
            [1.0] * count
            if weights is None
            else list(map(float, weights.split(",") if isinstance(weights, str) else weights))
        )
    except ValueError:
        shares = []
    if len(shares) != count or not 0 < sum(shares) < math.inf:
        raise UsageError(
            f"--weights takes {count} numbers here, with commas between and a sum above 0, not {weights!r}."
        )
    return shares


def require_alike(sets: Sequence[Tensors], labels: Sequence[str]) -> None:
    last = sets[-1]
    for tensors, label in zip(sets, labels, strict=True):
        for lacking, names in ((label, last.keys() - tensors.keys()), (labels[-1], tensors.keys() - last.keys())):
            if names:
                raise UnsupportedError(
                    f"{label} and {labels[-1]} do not have the same tensors: {lacking} lacks {some(sorted(names), 3)}. "
                    "If they are of one model, name it with --model, or leave those out with --exclude."
                )
        for name, tensor in tensors.items():
            if tensor.shape != last[name].shape or tensor.dtype.castable != last[name].dtype.castable:
                raise UnsupportedError(
                    f"{name} is {tensor.dtype} {list(tensor.shape)} in {label}, but {last[name].dtype} "
                    f"{list(last[name].shape)} in {labels[-1]}, so they cannot be averaged."
                )
        others = [
            name
            for name, t in tensors.items()
            if not t.dtype.castable and t.dtype.torch.startswith(("float", "complex"))
        ]
        if packed := sorted(quantized(tensors)) or others:
            advice = " Add --dequantize." if quantized(tensors) else ""
            raise UnsupportedError(f"{packed[0]} in {label} is quantized or complex, so it cannot be averaged.{advice}")


def averaged(sets: Sequence[Tensors], shares: Sequence[float], notes: Notes) -> Tensors:
    used = [(tensors, share) for tensors, share in zip(sets, shares, strict=True) if share]
    floats = [name for name, tensor in sets[-1].items() if tensor.dtype.castable]
    means = {name: _mean([tensors[name] for tensors, _ in used], [share for _, share in used]) for name in floats}
    if others := [name for name in sets[-1] if name not in means]:
        notes.tell(
            f"Took {plural(len(others), 'tensor')} of whole numbers from the last checkpoint: {some(others, 2)}."
        )
    if any(means[name].dtype is not tensors[name].dtype for tensors, _ in used for name in floats):
        notes.tell("Where the checkpoints have different dtypes, the result has one that holds them all.")
    return sets[-1] | means


def _widest(tensors: Sequence[LazyTensor]) -> DType:
    dtypes = {tensor.dtype for tensor in tensors}
    return dtypes.pop() if len(dtypes) == 1 else F64 if F64 in dtypes else F32


def _mean(tensors: Sequence[LazyTensor], shares: Sequence[float]) -> LazyTensor:
    exact = [uncast(tensor) for tensor in tensors]
    common = _widest(exact)
    return as_dtype(Mean([as_dtype(tensor, common) for tensor in exact], shares), _widest(tensors))
