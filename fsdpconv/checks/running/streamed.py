"""A torch tensor whose values are read from the checkpoint whenever an operation needs them, and then let go."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map

from fsdpconv.errors import UnsupportedError
from fsdpconv.tensors import views
from fsdpconv.tensors.computed import Cast, Constant
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import LazyTensor

_ELEMENTS_AT_ONCE = 8 << 20


def loaded(source: LazyTensor) -> Any:
    """Floats are widened to float32."""
    source = Cast(source, F32) if source.dtype.castable and source.dtype is not F32 else source
    tensor = torch.empty(source.shape, dtype=getattr(torch, source.dtype.torch), device="cpu")
    if source.numel:
        source.fill_all(tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor


class Streamed(torch.Tensor):  # type: ignore[misc]
    """Of an embedding, a linear layer or a stack of experts, only some rows are in memory at a time."""

    _held: list[LazyTensor | None]
    """The source, in a list that detached copies share."""
    _label: str

    def __new__(cls, name: str, shape: tuple[int, ...], source: LazyTensor | None) -> Any:
        """Without a source, it stands for a tensor that the checkpoint lacks, and that text may not need."""
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device="cpu")
        tensor._held, tensor._label = [source], name
        return tensor

    @property
    def source(self) -> LazyTensor:
        if (source := self._held[0]) is None:
            raise UnsupportedError(f"it lacks {self._label}, or has it in another shape")
        return source

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_weight = len(args) > 1 and isinstance(args[1], cls) and len(args[1].source.shape) == 2
        if function is functional.linear and is_weight and not kwargs:
            return _linear(*args)
        if function is functional.embedding and is_weight and (kwargs or {}).get("max_norm") is None:
            wanted, positions = args[0].unique(return_inverse=True)
            return torch.stack([_row(args[1], number) for number in wanted.tolist()])[positions]
        if function is torch.Tensor.__getitem__ and isinstance(args[0], cls) and _is_number(args[1]):
            return _row(args[0], int(args[1]))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args and isinstance(args[0], cls) else None
        if first is not None and function is torch.ops.aten.detach.default:
            (copy := cls(first._label, first.shape, None))._held = first._held
            return copy
        args, kwargs = tree_map(lambda each: loaded(each.source) if isinstance(each, cls) else each, (args, kwargs))
        result = function(*args, **kwargs or {})
        if first is None or not function._schema.is_mutable:
            return result
        # RWKV rescales some weights before its first pass, and those must then stay in memory.
        first._held[0] = Constant(args[0].contiguous().numpy().tobytes(), F32, tuple(first.shape))
        return first


def _is_number(index: Any) -> bool:
    return type(index) is int or (type(index) is torch.Tensor and index.ndim == 0 and index.dtype == torch.long)


def _row(tensor: Streamed, number: int) -> Any:
    return loaded(views.narrow(tensor.source, 0, range(tensor.source.shape[0])[number], 1))[0]


def _linear(inputs: Any, weight: Streamed, bias: Any = None) -> Any:
    rows, columns = weight.source.shape
    step, result = max(1, _ELEMENTS_AT_ONCE // columns), inputs.new_empty((*inputs.shape[:-1], rows))
    for first in range(0, rows, step):
        block = loaded(views.narrow(weight.source, 0, first, min(step, rows - first)))
        result[..., first : first + step] = functional.linear(inputs, block)
    return result if bias is None else result.add_(bias)
