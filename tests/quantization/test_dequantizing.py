"""--dequantize gives the values that the codes stand for, from any source, or refuses."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fsdpconv
from fsdpconv.quantization import mxfp4
from tests.support import quantized
from tests.support.common import (
    assert_same,
    edit_json,
    load_strictly,
    logits,
    on_gloo,
    read_folder,
    read_json,
    save_dcp,
)
from tests.support.quantized import gpt_oss, publish_compressed, publish_fp8, publish_mxfp4, rounded, store, wide

pytestmark = pytest.mark.filterwarnings("ignore")
UP = "model.layers.1.mlp.up_proj.weight"
FP8, INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
SCHEMES = {
    "blocks": lambda: publish_fp8(wide()),
    "short blocks": lambda: publish_fp8(wide(hidden_size=192, intermediate_size=200), block=(128, 64)),
    "bf16 scales": lambda: publish_fp8(wide(), dtype=torch.bfloat16),
    "scales as bytes": lambda: publish_fp8(wide(), dtype=torch.uint8, scale_fmt="ue8m0"),
    "experts": lambda: publish_fp8(wide("qwen3_moe", num_experts_per_tok=2, num_experts=3, moe_intermediate_size=128)),
    "mxfp4": lambda: publish_mxfp4(gpt_oss()),
    "by tensor": lambda: publish_compressed(wide(), "float-quantized", FP8 | {"strategy": "tensor"}),
    "by channel": lambda: publish_compressed(wide(), "float-quantized", FP8 | {"strategy": "channel"}),
    "by block": lambda: publish_compressed(
        wide(), "float-quantized", FP8 | {"strategy": "block", "block_structure": [64, 32]}
    ),
    "int4": lambda: publish_compressed(wide(), "pack-quantized", INT4),
}


def assert_plain(values):
    assert_same(read_folder("out"), rounded(values))
    assert "quantization_config" not in read_json("out/config.json")
    assert load_strictly("out").dtype is torch.bfloat16


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme(scheme):
    values = SCHEMES[scheme]()
    fsdpconv.convert("base", "out", dequantize=True)
    assert_plain(values)


@pytest.mark.parametrize("scheme", ["blocks", "mxfp4"])
def test_the_outputs_are_those_that_transformers_gives_for_the_codes(scheme):
    SCHEMES[scheme]()
    fsdpconv.convert("base", "out", dequantize=True)
    expected = logits(quantized.open_dequantized("base", torch.bfloat16))
    assert torch.equal(logits(load_strictly("out").bfloat16()), expected)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_the_product_is_rounded_once(dtype):
    values = SCHEMES["short blocks"]()
    fsdpconv.convert("base", "out", dequantize=True, dtype=dtype)
    assert_same(read_folder("out"), rounded(values, {"fp32": torch.float32, "fp16": torch.float16}[dtype]))


@pytest.mark.parametrize("scheme", ["short blocks", "mxfp4", "int4"])
@pytest.mark.parametrize("axis", [0, -1])
def test_chunks_that_cut_through_blocks(scheme, axis):
    values, stored = SCHEMES[scheme](), read_folder("base")

    def save(rank):
        mesh = init_device_mesh("cpu", (3,))
        save_dcp({n: distribute_tensor(t, mesh, [Shard(axis % t.ndim)], src_data_rank=None) for n, t in stored.items()})

    on_gloo(3, save)
    fsdpconv.convert("ckpt", "out", model="base", dequantize=True)
    assert_plain(values)


def test_an_expert_that_is_too_large_to_hold_is_taken_in_parts(monkeypatch):
    values = SCHEMES["mxfp4"]()
    monkeypatch.setattr(mxfp4, "_MOST_CODES", 2100)
    fsdpconv.convert("base", "out", dequantize=True)
    assert_plain(values)


def test_plain_weights_stay_as_they_are():
    stored = quantized.published(wide())
    fsdpconv.convert("plain", "out", dequantize=True)
    assert_same(read_folder("out"), stored)


def test_load_and_to_torch_take_the_option():
    values = rounded(SCHEMES["int4"]())
    assert_same(fsdpconv.load_state_dict("base", dequantize=True), values)
    fsdpconv.to_torch("base", "out.pt", dequantize=True)
    assert_same(torch.load("out.pt"), values)


DAMAGE = {
    "no scale": lambda stored: stored.pop(f"{UP}_scale_inv"),
    "turned": lambda stored: stored.update({f"{UP}_scale_inv": stored[f"{UP}_scale_inv"].T}),
    "one scale": lambda stored: stored.update({f"{UP}_scale_inv": torch.ones(1, 1)}),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("options", [{}, {"dequantize": True}], ids=str)
def test_a_missing_or_misshapen_scale_is_refused(damage, options, tmp_path):
    publish_fp8(wide())
    DAMAGE[damage](stored := {name: tensor.clone() for name, tensor in read_folder("base").items()})
    store(stored)
    with pytest.raises(fsdpconv.DamagedError, match=f"{UP}_scale_inv") as refusal:
        fsdpconv.convert("base", "out", **options)
    assert refusal.value.code == "scales" and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("name", "byte"), [("down_proj_scales", 255), ("up_proj.weight", 0x7F)])
@pytest.mark.parametrize("options", [{}, {"dequantize": True}], ids=str)
def test_a_byte_that_stands_for_nan_is_refused(name, byte, options):
    SCHEMES["mxfp4" if byte == 255 else "blocks"]()
    stored = {key: tensor.clone() for key, tensor in read_folder("base").items()}
    next(tensor for key, tensor in stored.items() if key.endswith(name)).view(torch.uint8).view(-1)[5] = byte
    store(stored)
    with pytest.raises(fsdpconv.DamagedError, match="NaN"):
        fsdpconv.convert("base", "out", **options)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
    ],
)
def test_any_other_method_is_refused_by_name(settings, named):
    publish_fp8(wide())
    edit_json("base/config.json", quantization_config=settings)
    with pytest.raises(fsdpconv.UnsupportedError, match=named):
        fsdpconv.convert("base", "out", dequantize=True)


def test_zero_points_are_refused():
    publish_compressed(wide(), "pack-quantized", INT4 | {"symmetric": False})
    with pytest.raises(fsdpconv.UnsupportedError, match="weight_zero_point"):
        fsdpconv.convert("base", "out", dequantize=True)


def test_a_selection_may_not_part_codes_from_their_scales():
    values = SCHEMES["blocks"]()
    with pytest.raises(fsdpconv.Error, match="Add --dequantize") as refusal:
        fsdpconv.convert("base", "out", exclude="*scale_inv")
    assert refusal.value.code == "quantization"
    fsdpconv.convert("base", "out", dequantize=True)
    assert_plain(values)


def in_compressed(pattern, *ignore):
    return publish_compressed(wide(), "pack-quantized", INT4, pattern, ignore)


ALL, MLP = quantized.LINEAR, r"mlp.*_proj"
LISTS = {
    "a listed layer has codes": (False, lambda: publish_fp8(wide(), modules_to_not_convert=["model.layers.1"])),
    "by a pattern": (False, lambda: publish_fp8(wide(), ignored_layers=["model.layers.*.mlp"])),
    "plain layers are not listed": (False, lambda: publish_fp8(wide(), MLP)),
    "a plain head is not": (False, lambda: in_compressed(ALL, "nothing")),
    "an ignored layer has codes": (False, lambda: in_compressed(ALL, "lm_head", "re:.*up_proj")),
    "they are": (True, lambda: publish_fp8(wide(), MLP, modules_to_not_convert=["model.layers.*.self_attn"])),
    "by their ends": (True, lambda: publish_fp8(wide(), MLP, ignored_layers=[f"{x}_proj" for x in "qkvo"])),
    "or ignored": (True, lambda: in_compressed(MLP, "lm_head", "re:.*self_attn.*")),
    "a router is no gate_proj": (True, lambda: publish_fp8(wide(), ignored_layers=["model.layers.0.mlp.gate"])),
    "an endless pattern": (True, lambda: publish_fp8(wide(), ignored_layers=["(.*.*)*x"])),
}


@pytest.mark.parametrize("case", LISTS)
def test_the_list_of_spared_layers_must_agree_with_the_tensors(case):
    agrees, publish = LISTS[case]
    values = publish()
    if agrees:
        fsdpconv.convert("base", "out")
        assert_same(read_folder("out"), read_folder("base"))
        return
    with pytest.raises(fsdpconv.Error, match="would be misread"):
        fsdpconv.convert("base", "out")
    fsdpconv.convert("base", "out", dequantize=True)
    assert_plain(values)
