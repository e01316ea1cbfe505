"""What transformers does not train comes along, and three models get the form that they are published in."""

import json
import os
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import fsdpconv
from fsdpconv.pipeline.prediction_layers import ONE_BY_DEFAULT
from tests.support import zoo
from tests.support.common import (
    SIZES,
    assert_same,
    edit_json,
    language_model,
    load_strictly,
    logits,
    randomize,
    read_folder,
    read_json,
    save_config,
    save_dcp,
)
from tests.support.families import EXPERTS, FAMILIES, LATENT, QWEN_TOWER, TOWER, vision_model
from tests.support.peft_runs import QV, shake

DEEPSEEK = {"num_key_value_heads": 4, "n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
DEEPSEEK |= EXPERTS | LATENT
COUNT = "num_nextn_predict_layers"


def deepseek(seed=1, **changes):
    return language_model("deepseek_v3", seed, **DEEPSEEK | changes)


@pytest.fixture
def layer():
    """Publishes DeepSeek-V3 as `base`, and gives its prediction layer, which is the third."""
    deepseek(0, num_hidden_layers=3).save_pretrained("base")
    edit_json("base/config.json", num_hidden_layers=2)
    weights = read_folder("base") | {"model.layers.2.eh_proj.weight": torch.randn(16, 32)}
    weights["model.layers.2.embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["model.layers.2.shared_head.head.weight"] = weights["lm_head.weight"].clone()
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    return {name: tensor for name, tensor in weights.items() if ".layers.2." in name}


def in_layer(number):
    return {name: tensor for name, tensor in read_folder("out").items() if f".layers.{number}." in name}


def test_the_prediction_layer_is_carried_and_cast(layer):
    save_dcp((model := deepseek()).state_dict())
    result = fsdpconv.convert("ckpt", "out", model="base", dtype="bf16")
    assert_same(in_layer(2), {name: t if "e_score" in name else t.bfloat16() for name, t in layer.items()})
    assert read_json("out/config.json")[COUNT] == 1 and any("further tokens" in note for note in result.notes)
    assert fsdpconv.diff("ckpt", "out", model="base", dtype="bf16").equal
    assert fsdpconv.check("out").ok
    model.load_state_dict(fsdpconv.load_state_dict("ckpt", model="base", names="stored"))


def test_a_layer_that_is_filled_in_follows_a_resized_vocabulary_too(layer):
    save_dcp((model := deepseek(vocab_size=40)).state_dict())
    fsdpconv.convert("ckpt", "out", model="base", fill_missing=True)
    assert torch.equal(in_layer(2)["model.layers.2.shared_head.head.weight"], model.lm_head.weight)


def test_it_follows_a_pruned_model_and_a_resized_vocabulary(layer):
    save_dcp((model := deepseek(num_hidden_layers=1, vocab_size=40)).state_dict())
    save_config(model, "ckpt")
    fsdpconv.convert("ckpt", "out", model="base")
    wanted = {name.replace(".2.", ".1.", 1): tensor for name, tensor in layer.items()}
    wanted["model.layers.1.embed_tokens.weight"] = model.model.embed_tokens.weight
    assert_same(in_layer(1), wanted | {"model.layers.1.shared_head.head.weight": model.lm_head.weight})


@pytest.mark.parametrize("cause", ["no weights", "no field", "other sizes", "excluded", "switched off", "quantized"])
def test_where_it_does_not_come_along_the_config_says_so(cause, layer):
    save_dcp((model := deepseek(**{"kv_lora_rank": 6} if cause == "other sizes" else {})).state_dict())
    save_config(model, "ckpt")
    if cause in ("no weights", "no field"):
        os.remove("base/model.safetensors")
    if cause == "quantized":
        scale = {"model.layers.2.self_attn.o_proj.weight_scale_inv": torch.ones(1, 1)}
        save_file(read_folder("base") | scale, "base/model.safetensors")
    options = {"excluded": {"exclude": "model.layers.2.*"}, "switched off": {"set_config": {COUNT: 0}}}
    if cause == "no field":
        config = read_json("ckpt/config.json")
        del config[COUNT]
        Path("ckpt/config.json").write_text(json.dumps(config))
    fsdpconv.convert("ckpt", "out", model="base", **options.get(cause, {}))
    assert getattr(load_strictly("out").config, COUNT) == 0 and not in_layer(2)


def test_the_types_that_announce_a_layer_by_default_are_known():
    def count(kind):
        return getattr(kind, "num_mtp_layers", None) or getattr(kind, COUNT, None)

    kinds = transformers.CONFIG_MAPPING.items()
    assert {name for name, kind in kinds if count(kind) == 1 and kind.model_type == name} == set(ONE_BY_DEFAULT)


def qwen3_5():
    text = SIZES | {"head_dim": 16, "layer_types": ["full_attention"] * 2, "mtp_num_hidden_layers": 1}
    return vision_model("qwen3_5", text, QWEN_TOWER | {"num_position_embeddings": 4})


MULTIMODAL = {
    "Gemma3ForCausalLM": FAMILIES["gemma3"],
    "LlamaForCausalLM": FAMILIES["llava"],
    "Qwen3_5ForCausalLM": qwen3_5,
    "Llama4ForCausalLM": lambda: zoo.small_model("Llama4ForConditionalGeneration"),
    "MixtralForCausalLM": lambda: vision_model(
        "llava", SIZES | {"model_type": "mixtral", "num_local_experts": 3}, TOWER | {"model_type": "clip_vision_model"}
    ),
}


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("how", ["fine-tune", "adapter"])
@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_side_goes_back_into_the_whole_model(name, how, has_config):
    (whole := MULTIMODAL[name]()).save_pretrained("base")
    further = {"mtp.fc.weight": torch.randn(16, 32)} if "Qwen" in name else {}
    save_file(read_folder("base") | further, "base/model.safetensors", {"format": "pt"})
    text = getattr(transformers, name)(whole.config.text_config)
    body, head = whole.get_decoder(), whole.get_output_embeddings()
    body = getattr(body, "model", body)
    text.model.load_state_dict(body.state_dict())
    text.lm_head.load_state_dict(head.state_dict())
    if how == "adapter":
        adapted = shake(peft.get_peft_model(text, peft.LoraConfig(target_modules=QV, task_type="CAUSAL_LM")))
        adapted.save_pretrained("ckpt")
        text = adapted.merge_and_unload()
    else:
        save_dcp(shake(text).state_dict())
    if has_config:
        save_config(text, "ckpt")

    options = {"lora": "merge"} if how == "adapter" else {"fill_missing": True}
    assert fsdpconv.convert("ckpt", "out", model="base", **options).loads
    assert read_json("out/config.json")["architectures"] == [type(whole).__name__]
    body.load_state_dict(text.model.state_dict())
    head.load_state_dict(text.lm_head.state_dict())
    opened = load_strictly("out", type(whole))
    torch.testing.assert_close(opened.state_dict(), whole.state_dict())
    torch.testing.assert_close(logits(opened), logits(text), atol=1e-4, rtol=1e-4)
    assert read_folder("out").keys() >= further.keys()


def kimi():
    text = SIZES | DEEPSEEK | {"model_type": "deepseek_v3", COUNT: 0}
    vision = {key: TOWER[key] for key in TOWER if key != "image_size"} | {"pos_emb_height": 2, "pos_emb_width": 2}
    return vision_model("kimi_k25", text, vision, projection_hidden_size=16, tie_word_embeddings=False)


def deepseek_v4():
    sizes = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "head_dim": 8}
    sizes |= {"q_lora_rank": 8, "o_groups": 2, "o_lora_rank": 4, "partial_rotary_factor": 0.5, "n_routed_experts": 2}
    sizes |= {"index_n_heads": 2, "index_head_dim": 8, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
    return randomize(transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**sizes | EXPERTS)))


# The names that llama.cpp's converter maps.
PUBLISHED = {
    kimi: r"language_model\.(model\.(layers\.\d\..*|embed_tokens|norm)|lm_head)|mm_projector\.(pre_norm|proj\.[02])"
    r"|vision_tower\.(patch_embed\.(proj|pos_emb)|encoder\.(final_layernorm|blocks\.0\.(wqkv|wo|norm[01]|mlp\.fc[01])))",
    deepseek_v4: r"embed|norm|head|hc_head_(fn|base|scale)|layers\.\d\.(hc_\w+|(attn|ffn)_norm|ffn\..*"
    r"|attn\.(attn_sink|wq_[ab]|wo_[ab]|wkv|(q|kv)_norm|indexer\.(wq_b|weights_proj)"
    r"|(indexer\.)?compressor\.(ape|wkv|wgate|norm)))",
}


@pytest.mark.parametrize("source", ["ckpt", "saved"])
@pytest.mark.parametrize("build", PUBLISHED)
def test_the_published_names_are_restored(build, source):
    save_dcp((model := build()).state_dict())
    save_config(model, "ckpt")
    model.save_pretrained("saved")
    assert fsdpconv.convert(source, "out").loads
    assert [
        name for name in read_folder("out") if not re.fullmatch(rf"({PUBLISHED[build]})(\.weight|\.bias)?", name)
    ] == []
    assert_same(load_strictly("out", type(model)).state_dict(), model.state_dict())
    fsdpconv.convert("ckpt", "again", model="out")
    assert_same(read_folder("again"), read_folder("out"))


def test_a_class_keeps_the_spelling_that_engines_know():
    save_dcp((model := kimi()).state_dict())
    save_config(model, "ckpt")
    save_config(model)
    edit_json("base/config.json", architectures=["KimiK25ForConditionalGeneration"])
    fsdpconv.convert("ckpt", "out", model="base")
    assert read_json("out/config.json")["architectures"] == ["KimiK25ForConditionalGeneration"]


def test_square_stacks_of_experts_stay_as_5_reads_them():
    model = zoo.small_model("Qwen3VLMoeForConditionalGeneration", zoo.HALF)
    save_dcp(model.state_dict())
    save_config(model, "ckpt")
    assert any("square" in note for note in fsdpconv.convert("ckpt", "out").notes)
    assert_same(load_strictly("out", type(model)).state_dict(), model.state_dict())
