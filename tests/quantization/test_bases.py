"""A quantized --model, under a LoRA merge or --fill-missing."""

import shutil

import peft
import pytest
import torch
import transformers

import fsdpconv
from tests.support.common import assert_same, edit_json, load_strictly, logits, read_folder, read_json, save_dcp
from tests.support.peft_runs import QV, shake
from tests.support.quantized import (
    gpt_oss,
    open_dequantized,
    publish_compressed,
    publish_fp8,
    publish_mxfp4,
    rounded,
    store,
    wide,
)

pytestmark = pytest.mark.filterwarnings("ignore")
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}


def experts():
    return wide("qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=128)


def adapt(values, **settings):
    """Trains an adapter on the values of `base`, and gives PEFT's merge in fp32."""
    shutil.copytree("base", "values")
    store(rounded(values, torch.float32), "values")
    edit_json("values/config.json", quantization_config=None, dtype="float32")
    config = read_json("values/config.json")
    del config["quantization_config"]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "values", config=transformers.AutoConfig.for_model(**config)
    )
    model = shake(peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=1, **settings)))
    model.save_pretrained("adapter")
    return model.merge_and_unload()


def merge(**options):
    return fsdpconv.convert("adapter", "out", model="base", lora="merge", overwrite=True, **options)


def assert_is_plain_and_runs_as(model):
    assert "quantization_config" not in read_json("out/config.json")
    torch.testing.assert_close(logits(load_strictly("out")), logits(model), atol=1e-4, rtol=1e-4)


def test_a_merge_into_a_quantized_base_is_plain_or_quantized_as_the_base():
    merged = adapt(publish_fp8(wide(), block=(64, 64)), target_modules=QV)
    assert "--quantize quantizes the result again" in " ".join(merge().notes)
    assert {tensor.dtype for tensor in read_folder("out").values()} == {torch.bfloat16}
    merge(dtype="fp32")
    assert_is_plain_and_runs_as(merged)

    merge(quantize="fp8")
    found, base = read_folder("out"), read_folder("base")
    changed = {name for name in base if not torch.equal(found[name].float(), base[name].float())}
    assert found.keys() == base.keys() and {name.split(".")[4] for name in changed} == set(QV)
    before, after = (logits(open_dequantized(folder)) - logits(merged) for folder in ("base", "out"))
    assert after.norm() < before.norm() / 3


BASES = {
    "fp8": lambda: publish_fp8(experts()),
    "int4": lambda: publish_compressed(experts(), "pack-quantized", INT4, r"experts.*_proj"),
    "mxfp4": lambda: publish_mxfp4(gpt_oss()),
}


@pytest.mark.parametrize("scheme", BASES)
def test_an_adapter_on_quantized_experts(scheme):
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    merged = adapt(BASES[scheme](), target_modules=QV, target_parameters=stacks)
    merge(dtype="fp32")
    assert_is_plain_and_runs_as(merged)


@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
def test_a_merge_that_touches_no_quantized_weight_keeps_the_form_of_the_base(scheme):
    merged = adapt(BASES[scheme](), target_modules=QV)
    merge()
    found, base = read_folder("out"), read_folder("base")
    adapted = {name: t for name, t in merged.state_dict().items() if name.endswith(("q_proj.weight", "v_proj.weight"))}
    torch.testing.assert_close({name: found.pop(name) for name in adapted}, rounded(adapted))
    assert_same(found, {name: base[name] for name in base.keys() - adapted.keys()})
    assert read_json("out/config.json")["quantization_config"] == read_json("base/config.json")["quantization_config"]
    merge(dequantize=True, dtype="fp32")
    assert_is_plain_and_runs_as(merged)


def test_an_adapter_is_quantized_only_as_a_merge():
    adapt(publish_fp8(wide()), target_modules=QV)
    with pytest.raises(fsdpconv.UnsupportedError, match="Add --lora merge"):
        fsdpconv.convert("adapter", "out", model="base", quantize="fp8")


@pytest.mark.parametrize("scheme", BASES)
def test_what_is_filled_in_is_plain(scheme):
    values = BASES[scheme]()
    trained = {name: tensor.float() + 1 for name, tensor in values.items() if "0.self_attn" in name}
    save_dcp(trained)
    fsdpconv.convert("ckpt", "out", model="base", fill_missing=True)
    assert_same(read_folder("out"), rounded(values | trained))
    assert "quantization_config" not in read_json("out/config.json")


def test_a_quantized_source_that_a_plain_base_fills_is_plain():
    values = publish_fp8(model := wide(), folder="ckpt")
    store({name: t for name, t in read_folder("ckpt").items() if ".1.mlp." not in name}, "ckpt")
    model.bfloat16().save_pretrained("base")
    fsdpconv.convert("ckpt", "out", model="base", fill_missing=True)
    assert_same(read_folder("out"), rounded(values) | {n: t for n, t in read_folder("base").items() if ".1.mlp." in n})
    assert "quantization_config" not in read_json("out/config.json")


def test_an_update_that_rounding_loses_is_warned_of():
    merged = adapt(publish_fp8(wide()), target_modules=QV)
    assert not any("update" in warning for warning in merge(quantize="fp8").warnings)
    with pytest.raises(fsdpconv.Error, match=r"Only about \d+% of the adapter's update"):
        merge(quantize="fp8", lora_alpha=0.001, strict=True, allow=["no-tokenizer"])
    merge(dtype="fp32")
    assert_is_plain_and_runs_as(merged)
