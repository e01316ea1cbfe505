"""What --dtype spares, and bases that are published quantized."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import fsdpconv
from tests.support.common import assert_same, edit_json, language_model, read_folder, read_json, save_config, save_dcp
from tests.support.families import FAMILIES


def in_fp32(folder):
    return {name for name, tensor in read_folder(folder).items() if tensor.dtype == torch.float32}


def test_what_the_class_keeps_in_fp32_is_not_rounded():
    model = FAMILIES["deepseek_v3"]()
    model.model.layers[1].mlp.gate.e_score_correction_bias.uniform_()
    model.save_pretrained("trained")
    save_config(model)
    save_dcp(model.state_dict())
    fsdpconv.convert("ckpt", "out", model="base", dtype="bf16")
    found, wanted = (type(model).from_pretrained(each, dtype=torch.bfloat16) for each in ("out", "trained"))
    assert_same(found.state_dict(), wanted.state_dict())
    assert in_fp32("out") == {f"model.layers.1.mlp.gate.{leaf}" for leaf in ("e_score_correction_bias", "weight")}


def test_what_the_base_publishes_in_fp32_stays_so():
    model = FAMILIES["mixtral"]()
    model.save_pretrained("base")
    gates = {name for name in read_folder("base") if name.endswith(".gate.weight")}
    mixed = {name: tensor if name in gates else tensor.bfloat16() for name, tensor in read_folder("base").items()}
    save_file(mixed, "base/model.safetensors")
    save_dcp(model.state_dict())
    fsdpconv.convert("ckpt", "out", model="base", dtype="bf16")
    assert gates and in_fp32("out") == gates


def test_a_base_that_is_all_fp32_spares_nothing():
    model = language_model()
    model.save_pretrained("base")
    save_dcp(model.state_dict())
    fsdpconv.convert("ckpt", "out", model="base", dtype="bf16")
    assert not in_fp32("out")


def test_what_the_trainers_dtype_map_has_in_fp32_stays_so():
    model = language_model()
    save_dcp(model.state_dict())
    save_config(model, "ckpt/.hf_metadata")
    dtypes = dict.fromkeys(model.state_dict(), "BF16") | {"model.norm.weight": "F32"}
    Path("ckpt/.hf_metadata/fqn_to_dtype_mapping.json").write_text(json.dumps(dtypes))
    fsdpconv.convert("ckpt", "out", dtype="bf16")
    assert in_fp32("out") == {"model.norm.weight"}


@pytest.fixture
def fp8():
    """The model, and the tensors of its base."""
    model = language_model()
    save_config(model)
    edit_json("base/config.json", quantization_config={"quant_method": "fp8"})
    packed = {}
    for name, tensor in model.state_dict().items():
        packed[name] = tensor
        if name.endswith("_proj.weight"):
            packed |= {name: tensor.to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)}
    save_file(packed, "base/model.safetensors")
    return model, packed


@pytest.mark.parametrize("fill_missing", [False, True])
def test_plain_weights_get_neither_the_bases_quantization_nor_its_scales(fp8, fill_missing):
    save_dcp(fp8[0].state_dict())
    fsdpconv.convert("ckpt", "out", model="base", fill_missing=fill_missing)
    assert "quantization_config" not in read_json("out/config.json")
    assert_same(read_folder("out"), fp8[0].state_dict())


def test_quantized_weights_keep_both(fp8):
    save_dcp(fp8[1])
    fsdpconv.convert("ckpt", "out", model="base")
    assert "quantization_config" in read_json("out/config.json")
    assert_same(read_folder("out"), fp8[1])
