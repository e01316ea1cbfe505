"""`quant_method: fp8`, as DeepSeek and Qwen3 are published: e4m3 codes, times a scale for each block."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from fsdpconv.errors import UnsupportedError
from fsdpconv.quantization import kernels
from fsdpconv.quantization.bands import Band, rows_at_a_time
from fsdpconv.quantization.dequantized import BlockScaled, Packed, Settings, grid_of, is_block, unusable
from fsdpconv.quantization.quantized import Codes, KeptScales, Scales
from fsdpconv.tensors.dtypes import E4M3, F32, DType
from fsdpconv.tensors.lazy import LazyTensor, Shape, Stretch, Tensors
from fsdpconv.tensors.scratch import scratch

METHOD = "fp8"
BLOCK = "weight_block_size"
# What stands in place of `weight`. Despite its name, the first too is a factor.
_SCALES = ("{}_scale_inv", "{}_scale", "scale", "qscale_weight")
_FOR_ACTIVATIONS = ("input_scale", "activation_scale", "qscale_act", "{}_activation_scale")


def find(tensors: Tensors, settings: Settings) -> Iterator[Packed]:
    block = settings.get(BLOCK)
    if block is not None and not is_block(block):
        raise UnsupportedError(f"its {BLOCK} is not two positive numbers")
    if settings.get("expert_dtype", "fp8") != "fp8":
        raise UnsupportedError("its experts are not in FP8")
    for name, tensor in tensors.items():
        if tensor.dtype is E4M3:
            scales, others = (_beside(name, leaves, tensors) for leaves in (_SCALES, _FOR_ACTIVATIONS))
            yield Packed(name, {name: tensor} | scales | others, partial(_open, name, tensor, scales, block))


def _beside(name: str, leaves: Iterable[str], tensors: Tensors) -> Tensors:
    module, dot, own = name.rpartition(".")
    names = (module + dot + leaf.format(own) for leaf in leaves if own == "weight" or "{}" in leaf)
    return {each: tensors[each] for each in names if each in tensors}


def _open(name: str, codes: LazyTensor, found: Tensors, block: list[int] | None) -> BlockScaled:
    if len(found) != 1:
        raise unusable(f"{name} has FP8 codes, and {'several scales' if found else f'no {name}_scale_inv'}")
    ((scale_name, scales),) = found.items()
    if len(codes.shape) < 2 or not codes.numel or scales.dtype not in kernels.SCALE_KINDS:
        raise UnsupportedError(f"{name} is no matrix with scales in a usual dtype, so it cannot be dequantized.")
    has_one_for_each_matrix = scales.numel * codes.shape[-2] * codes.shape[-1] == codes.numel
    if has_one_for_each_matrix and (block is None or "embed" in name):
        return BlockScaled(codes.shape, codes, scales, codes.shape[-2:])
    if block is None:
        raise unusable(f"{scale_name} has the shape {list(scales.shape)}, and the config states no {BLOCK}")
    if scales.shape != (grid := grid_of(codes.shape, tuple(block))):
        raise unusable(f"{scale_name} has the shape {list(scales.shape)}, where blocks of {block} need {list(grid)}")
    return BlockScaled(codes.shape, codes, scales, tuple(block))


class Form(NamedTuple):
    block: Shape = (128, 128)
    scale_dtype: DType = F32
    has_powers_of_two: bool = False
    scale_leaf: str | None = None
    """The last step of the scales' name, if it is not the usual one."""

    @classmethod
    def like(cls, weight: BlockScaled, settings: Settings) -> "Form":
        leaf = next(leaf for leaf, part in weight.parts.items() if part is weight.scales)
        is_usual = leaf.endswith("_scale_inv")
        return cls(
            tuple(settings[BLOCK]),
            weight.scales.dtype,
            settings.get("scale_fmt") == "ue8m0",
            None if is_usual else leaf,
        )


class Fp8Codes(Codes):
    __slots__ = ("form",)

    def __init__(self, source: LazyTensor, form: Form, kept: KeptScales) -> None:
        rows, width = source.shape[-2:]
        super().__init__(source, E4M3, source.shape, rows, width, rows_at_a_time(source, form.block[0]))
        self.form = form
        self.scales = Scales(self, form.scale_dtype, grid_of(source.shape, form.block), form.block[0], kept)

    def touched(self, start: int, count: int) -> Iterable[Stretch]:
        bands = list(self.bands.covering(start, count))
        return [(self.source, self.bands.start_of(bands[0]), sum(band.rows for band in bands) * self.bands.width)]

    def encode(self, band: Band, codes: memoryview, scales: memoryview) -> None:
        with scratch(length := band.rows * self.bands.width * self.source.dtype.size) as raw:
            self.source.fill(self.bands.start_of(band), raw[:length])
            kernels.to_fp8(
                kernels.Typed(raw[:length], self.source.dtype),
                codes,
                kernels.Typed(scales, self.form.scale_dtype),
                self.bands.width,
                self.form.block,
                self.form.has_powers_of_two,
            )


def named(name: str, codes: LazyTensor, scales: LazyTensor, form: Form) -> Tensors:
    is_renamed = form.scale_leaf and name.endswith(".weight")
    return {
        name: codes,
        f"{name.removesuffix('weight')}{form.scale_leaf}" if is_renamed else f"{name}_scale_inv": scales,
    }


def settings_for(spared: list[str], form: Form, followed: Settings) -> Settings:
    """transformers reads one list of spared layers, and vLLM the other, by full names only."""
    settings = {
        "quant_method": METHOD,
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        BLOCK: list(form.block),
    } | followed
    stated = [followed.get(key) for key in ("modules_to_not_convert", "ignored_layers")]
    names = [name for each in stated if isinstance(each, list) for name in each if isinstance(name, str)]
    spared = list(dict.fromkeys([*names, *spared]))
    # The scales of a base's activations and of its cache were measured on its own weights.
    settings = {key: value for key, value in settings.items() if key not in ("kv_cache_scheme", "dequantize")}
    return settings | {"activation_scheme": "dynamic", "modules_to_not_convert": spared, "ignored_layers": spared}
