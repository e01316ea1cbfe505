"""Tells quantized weights, and the tensors that describe them, from plain ones."""

import re

from fsdpconv.tensors.lazy import Tensors

# q_proj.weight_scale_inv, q_proj.weight.absmax, q_proj.qweight, experts.down_proj_scales
_STATE = re.compile(
    r"(.*)\.(weight\.(absmax|quant_map|nested_\w+|quant_state\.\w+)|weight_(global_)?scale(_inv|_2)?|input_scale|SCB"
    r"|qweight|qzeros|weight_packed|\w+_proj_(scale_inv|scales|blocks))$"
)


def is_quantization_state(name: str) -> bool:
    return _STATE.match(name) is not None


def quantized_modules(tensors: Tensors) -> set[str]:
    return {match[1] for name in tensors if (match := _STATE.match(name))}


def quantized(tensors: Tensors) -> set[str]:
    """Packed weights and their scales."""
    modules, found = quantized_modules(tensors), set()
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        is_in_quantized_module = bool(modules) and (
            is_quantization_state(name) or (module in modules and leaf != "bias")
        )
        # bitsandbytes packs 4-bit values into a column of floats, so that FSDP can shard them.
        is_column = tensor.shape[1:] == (1,) and tensor.numel > 1
        if is_in_quantized_module or (is_column and name.endswith(("base_layer.weight", "_proj.weight"))):
            found.add(name)
    return found


def has_packed_weights(tensors: Tensors) -> bool:
    """Whether any scheme, known to us or not, can be at work. Without one, every matrix is of plain floats."""
    matrices = (tensor for tensor in tensors.values() if len(tensor.shape) > 1)
    narrow = sum(not tensor.dtype.castable and tensor.dtype.torch not in ("bool", "int64") for tensor in matrices)
    return bool(quantized(tensors)) or narrow > 1  # One alone is a mask or a table.
