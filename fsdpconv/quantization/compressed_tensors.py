"""`quant_method: compressed-tensors`: FP8 by tensor, channel, group or block, and int4 as in Kimi K2 Thinking."""

import struct
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from fsdpconv.errors import UnsupportedError
from fsdpconv.quantization.dequantized import BlockScaled, Packed, Settings, grid_of, is_block, unusable
from fsdpconv.tensors.dtypes import BF16, E4M3, F16, F32, I32, DType
from fsdpconv.tensors.lazy import LazyTensor, Shape, Tensors

METHOD = "compressed-tensors"
# By format, type and bits. Eight values of int4 make one word.
_CODES = {
    ("float-quantized", "float", 8): E4M3,
    ("naive-quantized", "float", 8): E4M3,
    ("pack-quantized", "int", 4): I32,
}
_NOT_APPLIED = ("weight_zero_point", "weight_g_idx")
_FOR_ACTIVATIONS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")
_LEAVES = ("weight_scale", "weight_shape", *_NOT_APPLIED, *_FOR_ACTIVATIONS)


class _Rule(NamedTuple):
    codes: DType
    block: Shape
    """0 stands for the whole length."""


def find(tensors: Tensors, settings: Settings) -> Iterator[Packed]:
    rules = _rules(settings)
    for name, tensor in tensors.items():
        if name.endswith(".weight_packed") or (name.endswith(".weight") and tensor.dtype is E4M3):
            module = name.rpartition(".")[0]
            own = {leaf: tensors[f"{module}.{leaf}"] for leaf in _LEAVES if f"{module}.{leaf}" in tensors}
            parts = {name: tensor} | {f"{module}.{leaf}": part for leaf, part in own.items()}
            yield Packed(f"{module}.weight", parts, partial(_open, module, tensor, own, rules))


def _rules(settings: Settings) -> set[_Rule]:
    sparsity, groups = settings.get("sparsity_config") or {}, settings.get("config_groups")
    if settings.get("transform_config"):
        raise UnsupportedError("its transform_config rotates the weights")
    if not isinstance(sparsity, dict) or sparsity.get("format", "dense") != "dense":
        raise UnsupportedError("its sparsity_config packs the weights")
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        raise UnsupportedError(f"its format is {settings.get('format')}, with config_groups that state no weights")
    return {
        _rule(group.get("format") or settings.get("format"), group["weights"])
        for group in groups.values()
        if isinstance(group.get("weights"), dict)
    }


def _rule(form: object, weights: Settings) -> _Rule:
    kind, bits, size = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
    codes = next((dtype for key, dtype in _CODES.items() if key == (form, kind, bits)), None)
    if codes is None:
        raise UnsupportedError(f"its format is {form}, with weights of {kind}{bits}")
    if weights.get("symmetric") is False:
        raise UnsupportedError("its weights are not symmetric, and have a weight_zero_point")
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    if strategy in ("tensor", "channel"):
        return _Rule(codes, (int(strategy == "channel"), 0))
    block: Any = weights.get("block_structure") if strategy == "block" else [1, size]
    if strategy not in ("block", "group") or not is_block(block):
        raise UnsupportedError(f"its strategy is {strategy}, with blocks of {block}")
    return _Rule(codes, tuple(block))


def _open(module: str, codes: LazyTensor, own: Tensors, rules: set[_Rule]) -> BlockScaled:
    """The groups' targets are not consulted: a weight's dtype and its scales' shape show which group it is in."""
    for leaf in own.keys() & _NOT_APPLIED:
        raise UnsupportedError(f"{module} has a {leaf}, with which it cannot be dequantized.")
    if (scales := own.get("weight_scale")) is None:
        raise unusable(f"{module} has codes, and no weight_scale")
    rules = {rule for rule in rules if rule.codes is codes.dtype}
    if not rules or len(codes.shape) != 2 or not codes.numel or scales.dtype not in (F32, F16, BF16):
        raise UnsupportedError(f"{module} is in a form that quantization_config does not state, or that is not read.")
    shape = (
        codes.shape if codes.dtype is E4M3 else _unpacked_shape(module, codes, own.get("weight_shape"), scales, rules)
    )
    blocks = {
        tuple(min(size or length, length) for size, length in zip(rule.block, shape, strict=True)) for rule in rules
    }
    fitting = [block for block in blocks if grid_of(shape, block) == (scales.shape if scales.numel != 1 else (1, 1))]
    if len(fitting) != 1:
        grids = " or ".join(sorted(str(list(grid_of(shape, block))) for block in blocks))
        raise unusable(
            f"{module}.weight_scale has the shape {list(scales.shape)}, where the config's groups need {grids}"
        )
    return BlockScaled(shape, codes, scales, fitting[0])


def _unpacked_shape(
    module: str, codes: LazyTensor, stated: LazyTensor | None, scales: LazyTensor, rules: set[_Rule]
) -> Shape:
    """The last word of a row may not be full. Whole groups show that it is, which saves a read for each expert."""
    rows, words = codes.shape
    if all(rule.block[0] == 1 and scales.shape[1:] and rule.block[1] * scales.shape[1] == 8 * words for rule in rules):
        return rows, 8 * words
    if stated is None or stated.shape != (2,) or stated.dtype.torch not in ("int32", "int64"):
        raise unusable(f"{module} has no weight_shape, or a weight_scale that does not fit it")
    shape = struct.unpack("<2i" if stated.dtype is I32 else "<2q", stated.read())
    if (shape[0], -(-shape[1] // 8)) != codes.shape:
        raise unusable(f"{module}.weight_packed has the shape {list(codes.shape)}, for a weight of {list(shape)}")
    return shape
