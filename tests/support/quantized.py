"""The quantized formats by their definitions in torch, and small models that are published in them."""

import re
import shutil

import torch
import transformers
from safetensors.torch import save_file

from tests.support.common import edit_json, language_model, read_folder, read_json

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
LINEAR = r"(_proj|_proj_with_mqa|\.w[123])\.weight$"


def floats(scales):
    return (scales.view(E8M0) if scales.dtype is torch.uint8 else scales).float()


def block_maxima(matrix, block):
    padded = torch.nn.functional.pad(matrix.abs(), (0, -matrix.shape[-1] % block[1], 0, -matrix.shape[-2] % block[0]))
    return padded.unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0])).amax((-3, -1))


def spread(scales, block, shape):
    each = floats(scales).repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return each[..., : shape[-2], : shape[-1]]


def scales_for(largest, dtype=torch.float32, has_powers=False):
    scales = torch.where(largest == 0, 1, largest / 448)
    scales = scales.double().log2().ceil().exp2().float() if has_powers else scales
    return scales.to(E8M0).view(torch.uint8) if dtype is torch.uint8 else scales.to(dtype)


def to_e4m3(values):
    return values.clamp(-448, 448).to(E4M3)


def pack_fp8(weight, block=(128, 128), dtype=torch.float32, has_powers=False):
    """The stored tensors by their suffixes, and the values that they stand for."""
    scales = scales_for(block_maxima(weight.float(), block), dtype, has_powers)
    each = spread(scales, block, weight.shape)
    codes = to_e4m3(weight.float() / each)
    return {"": codes, "_scale_inv": scales}, codes.float() * each


def unpack_mxfp4(blocks, scales):
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long()
    return (torch.cat([E2M1, -E2M1])[codes] * floats(scales)[..., None]).flatten(-2).mT


def nearest_mxfp4(stack):
    groups = stack.double().mT.unflatten(-1, (-1, 32))
    largest = groups.abs().amax(-1, keepdim=True)
    scales = torch.where(largest.isfinite(), (largest / 6).log2().ceil().clamp(min=-127).exp2(), torch.nan)
    even_first = E2M1[[0, 2, 4, 6, 1, 3, 5, 7]].double()
    sizes = even_first[((groups / scales).abs().nan_to_num()[..., None] - even_first).abs().argmin(-1)]
    return (sizes * scales).copysign(groups).float().flatten(-2).mT


def random_mxfp4(weight):
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
    return {"_blocks": blocks, "_scales": scales}, unpack_mxfp4(blocks, scales)


def uneven(model):
    """Its matrices grow along both axes, so that a scale that is taken for another block's shows."""
    for matrix in (parameter.data for parameter in model.parameters() if parameter.ndim > 1):
        rows, columns = (torch.logspace(-4, -1, length, base=2) for length in matrix.shape[-2:])
        matrix *= rows[:, None] * columns
    return model


def wide(kind="qwen3", **changes):
    return uneven(language_model(kind, **WIDE | changes))


def gpt_oss(**changes):
    return wide(
        "gpt_oss", **{"hidden_size": 64, "intermediate_size": 96} | changes, num_local_experts=3, num_experts_per_tok=2
    )


def store(tensors, folder="base"):
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()},
        f"{folder}/model.safetensors",
        {"format": "pt"},
    )


def published(model, folder="plain"):
    model.save_pretrained(folder)
    return {name: tensor.clone() for name, tensor in read_folder(folder).items()}


def rounded(tensors, dtype=torch.bfloat16):
    return {name: t if name.endswith("e_score_correction_bias") else t.to(dtype) for name, t in tensors.items()}


def in_fp8(plain, pattern=LINEAR, *form):
    """The tensors of a folder in which the weights that match are packed, and the rest is in bf16."""
    stored = rounded(plain)
    for name in filter(re.compile(pattern).search, plain):
        stored |= {name + suffix: part for suffix, part in pack_fp8(plain[name], *form)[0].items()}
    return stored


def publish(model, pattern, pack, settings, folder="base"):
    """With the weights that match packed, and the rest in bf16. Gives the values that the folder stands for."""
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    values, stored = rounded(published(model, folder)), {}
    for name, weight in values.items():
        parts, values[name] = pack(weight) if re.search(pattern, name) else ({"": weight}, weight)
        stored |= {name + suffix: part for suffix, part in parts.items()}
    store(stored, folder)
    edit_json(f"{folder}/config.json", dtype="bfloat16", quantization_config=settings)
    return values


def publish_fp8(model, pattern=LINEAR, block=(128, 128), dtype=torch.float32, folder="base", **settings):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block} | settings
    has_powers = settings.get("scale_fmt") == "ue8m0"
    return publish(model, pattern, lambda weight: pack_fp8(weight, block, dtype, has_powers), settings, folder)


def publish_mxfp4(model):
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return publish(
        model, r"experts\.\w+_proj$", random_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": spared}
    )


def publish_compressed(model, form, rule, pattern=LINEAR, ignore=("lm_head",)):
    """Packed and unpacked by compressed-tensors itself."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=rule)
    arguments, compressor = scheme.weights, BaseCompressor.get_value_from_registry(form)

    def pack(weight):
        blocks = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, arguments.group_size)}
        largest = block_maxima(weight, arguments.block_structure or blocks[arguments.strategy])
        largest = largest.view(1) if arguments.strategy == "tensor" else largest
        scale, zero = calculate_qparams(-largest / (1 if arguments.symmetric else 2), largest, arguments)
        parts = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        values = compressor.decompress(parts, scheme)["weight"]
        return {name.removeprefix("weight"): part for name, part in parts.items()}, values

    groups = {"group_0": scheme}
    settings = QuantizationConfig(config_groups=groups, format=form, ignore=ignore, quantization_status="compressed")
    return publish(model, pattern, pack, settings.model_dump(mode="json"))


def open_dequantized(folder, dtype=torch.float32):
    """As transformers reads a quantized folder on a CPU."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    kind = getattr(transformers, read_json(f"{folder}/config.json")["architectures"][0])
    model, report = kind.from_pretrained(folder, config=config, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.to(dtype).eval()
