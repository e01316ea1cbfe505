"""Tells quantized weights, and the tensors that describe them, from plain ones."""

from fsdpconv.model import roles
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import LazyTensor, Tensors

# q_proj.weight_scale_inv, q_proj.weight.absmax, q_proj.qweight, experts.down_proj_scales
_STATE = regex(
    r"(.*)\.(weight\.(absmax|quant_map|nested_\w+|quant_state\.\w+)|weight_(global_)?scale(_inv|_2)?|input_scale|SCB"
    r"|qweight|qzeros|weight_packed|\w+_proj_(scale_inv|scales|blocks))$"
)
# What a quantized model keeps for its attention's cache, in modules that have no weights.
_CACHE_SCALE = regex(r"\.[qkv]+_(scale|zero_point)$")


def is_cache_scale(name: str) -> bool:
    return _CACHE_SCALE.search(name) is not None


def is_quantization_state(name: str) -> bool:
    return _STATE.match(name) is not None


def quantized_modules(tensors: Tensors) -> set[str]:
    return {match[1] for name in tensors if not name.endswith(".weight") and (match := _STATE.match(name))}


def quantized(tensors: Tensors) -> set[str]:
    """Packed weights and their scales."""
    modules, found = quantized_modules(tensors), set()
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        is_in_quantized_module = bool(modules) and (
            is_quantization_state(name) or (module in modules and leaf != "bias")
        )
        if is_in_quantized_module or (_is_column(tensor) and name.endswith(("base_layer.weight", "_proj.weight"))):
            found.add(name)
    return found


def module_of(name: str) -> str:
    match = _STATE.match(name)
    return match[1] if match else name.rpartition(".")[0]


def _is_column(tensor: LazyTensor) -> bool:
    """bitsandbytes packs 4-bit values into a column of floats, so that FSDP can shard them."""
    return tensor.shape[1:] == (1,) and tensor.numel > 1


def _holds_codes(tensor: LazyTensor) -> bool:
    return len(tensor.shape) > 1 and not tensor.dtype.castable and tensor.dtype.torch not in ("bool", "int64")


def is_packed(tensor: LazyTensor) -> bool:
    """Whether a quantized weight may have another shape than the plain one. FP8 has one byte for each value."""
    return _is_column(tensor) or (_holds_codes(tensor) and not tensor.dtype.torch.startswith("float8"))


def modules_with_codes(tensors: Tensors, *, is_stated: bool) -> set[str]:
    """The modules whose weights are quantized. `is_stated` says whether the config has a quantization_config.

    Without one, it takes codes and their scales: a scale beside a plain weight is a stray tensor. With one, either
    will do, since the scheme may be unknown to us, or keep plain weights until it is served.
    """
    scaled = quantized_modules(tensors)
    if not (scaled or is_stated):
        return set()
    coded = {module_of(name) for name, tensor in tensors.items() if _holds_codes(tensor) and not roles.is_buffer(name)}
    columns = {module_of(name) for name in quantized(tensors) if name.endswith(".weight") and _is_column(tensors[name])}
    if is_stated:
        return coded | columns | {module for module in scaled if f"{module}.weight" in tensors}
    return (coded | columns) & scaled
