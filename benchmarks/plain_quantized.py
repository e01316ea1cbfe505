"""The usual way to quantize or dequantize a folder: with torch, shard by shard.

plain_quantized.py to-fp8|from-fp8|to-mxfp4|from-mxfp4 SRC OUT
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# A magnitude's code is how many of these lie below it. Every other one is a hair lower, so that ties go to even codes.
STEPS = (E2M1[1:] + E2M1[:-1]) / 2
STEPS[1::2] = STEPS[1::2].nextafter(torch.tensor(0.0))


def in_blocks(matrix):
    return matrix.float().unflatten(0, (-1, 128)).unflatten(2, (-1, 128))


def to_fp8(name, tensor, shard):
    if not name.endswith("_proj.weight"):
        return {name: tensor}
    blocks = in_blocks(tensor)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {name: codes.view(tensor.shape), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}


def from_fp8(name, tensor, shard):
    if tensor.dtype != torch.float8_e4m3fn:
        return {} if name.endswith("_scale_inv") else {name: tensor}
    return {name: (in_blocks(tensor) * shard[f"{name}_scale_inv"][:, None, :, None]).bfloat16().view(tensor.shape)}


def to_mxfp4(name, tensor, shard):
    if not name.endswith("_proj"):
        return {name: tensor}
    blocks, scales = [], []
    for expert in tensor:
        groups = expert.T.contiguous().float().unflatten(1, (-1, 32))
        exponents = (groups.abs().amax(-1, keepdim=True).double() / 6).log2().ceil().clamp(min=-127).float()
        codes = torch.bucketize(groups.abs() / exponents.exp2(), STEPS).byte() | groups.signbit().byte() << 3
        blocks.append(codes[..., ::2] | codes[..., 1::2] << 4)
        scales.append((exponents[..., 0] + 127).byte())
    return {f"{name}_blocks": torch.stack(blocks), f"{name}_scales": torch.stack(scales)}


def from_mxfp4(name, tensor, shard):
    if not name.endswith("_blocks"):
        return {} if name.endswith("_scales") else {name: tensor}
    name, table, experts = name.removesuffix("_blocks"), torch.cat([E2M1, -E2M1]), []
    for blocks, scales in zip(tensor, shard[f"{name}_scales"], strict=True):
        values = table[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()]
        experts.append((values * (scales[..., None] - 127.0).exp2()).bfloat16().flatten(1).T)
    return {name: torch.stack(experts)}


def main(work, source, out):
    convert, config = globals()[work.replace("-", "_")], json.loads((source / "config.json").read_text())
    out.mkdir()
    homes = {}
    for path in sorted(source.glob("*.safetensors")):
        shard = load_file(path)
        made = {new: each for name, tensor in shard.items() for new, each in convert(name, tensor, shard).items()}
        save_file(made, out / path.name, {"format": "pt"})
        homes |= dict.fromkeys(made, path.name)
    config.pop("quantization_config", None)
    if work.startswith("to-"):
        blocks = {"weight_block_size": [128, 128]} if work == "to-fp8" else {}
        config["quantization_config"] = {"quant_method": work.removeprefix("to-")} | blocks
    (out / "config.json").write_text(json.dumps(config))
    (out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
