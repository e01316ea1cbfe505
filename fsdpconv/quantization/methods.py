"""From a model's stored tensors to plain ones, by the scheme that its config names."""

from typing import NamedTuple

from fsdpconv.errors import Error, UnsupportedError
from fsdpconv.quantization import block_fp8, compressed_tensors, mxfp4
from fsdpconv.quantization.dequantized import Dequantized, Packed, Settings
from fsdpconv.quantization.detection import is_cache_scale, is_quantization_state
from fsdpconv.tensors.dtypes import F32
from fsdpconv.tensors.lazy import LazyTensor, Tensors, Unreadable, spot_check

METHODS = {scheme.METHOD: scheme.find for scheme in (block_fp8, mxfp4, compressed_tensors)}
"""For each method that is read, what finds its weights."""


class Plain(NamedTuple):
    tensors: Tensors
    """A weight that cannot be made is `Unreadable`, so that only a job that needs it is refused."""
    sources: dict[str, tuple[str, ...]]
    """The stored names of each weight that was quantized."""


def method_of(settings: Settings) -> str:
    """Early configs of bitsandbytes name none."""
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return str(settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "an unnamed method"))


def dequantize(tensors: Tensors, settings: Settings) -> Plain:
    """Raises UnsupportedError, which names the method, if that is not read."""
    method = method_of(settings)
    try:
        if method not in METHODS:
            variant = settings.get("quant_algo")
            raise UnsupportedError(f"{f'it is {variant}, and ' if variant else ''}only {', '.join(METHODS)} can")
        found = list(METHODS[method](tensors, settings))
    except UnsupportedError as error:
        raise UnsupportedError(f"Weights in {method} cannot be dequantized: {error}.") from None

    used = {name for packed in found for name in packed.parts}
    plain: Tensors = {}
    for name, tensor in tensors.items():
        if name in used or (is_cache_scale(name) and (settings.get("kv_cache_scheme") or tensor.numel == 1)):
            continue
        plain[name] = _stray(name, tensor, method) if _is_of_a_scheme(name, tensor) else tensor
    for packed in found:
        plain[packed.name] = (
            _stray(packed.name, plain[packed.name], method) if packed.name in plain else _opened(packed)
        )
    return Plain(plain, {packed.name: tuple(packed.parts) for packed in found})


def dequantize_if_known(tensors: Tensors, settings: Settings | None) -> Tensors:
    """For a job that can go on with the codes."""
    try:
        return dequantize(tensors, settings).tensors if settings else tensors
    except UnsupportedError:
        return tensors


def requantized(tensors: Tensors) -> Tensors:
    """With each dequantized weight as it was stored."""
    stored: Tensors = {}
    for name, tensor in tensors.items():
        stored |= tensor.stored_as(name) if isinstance(tensor, Dequantized) else {name: tensor}
    return stored


def _opened(packed: Packed) -> LazyTensor:
    try:
        try:
            weight = packed.open()
        except Error:
            spot_check(packed.parts.values())  # The shape of a part that cannot be read means nothing.
            raise
    except Error as error:
        return Unreadable(F32, next(iter(packed.parts.values())).shape, error)
    weight.parts = {name.rpartition(".")[2]: part for name, part in packed.parts.items()}
    return weight


def _is_of_a_scheme(name: str, tensor: LazyTensor) -> bool:
    if tensor.dtype.castable or isinstance(tensor, Unreadable):
        return is_quantization_state(name)
    is_matrix = len(tensor.shape) > 1 and name.endswith(("weight", "_proj"))
    return is_matrix or tensor.dtype.torch.startswith("float") or is_quantization_state(name)


def _stray(name: str, tensor: LazyTensor, method: str) -> Unreadable:
    message = f"{name} ({tensor.dtype}) is no part of a whole weight in {method}, so its layer cannot be dequantized."
    return Unreadable(F32, tensor.shape, UnsupportedError(message))
