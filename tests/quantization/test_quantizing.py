"""--quantize writes the codes that the formats define, and a config by which transformers opens them."""

import re

import pytest
import torch
import transformers
from transformers.quantizers import AutoHfQuantizer

import fsdpconv
from fsdpconv.quantization import mxfp4
from fsdpconv.quantization import quantized as codes_and_scales
from tests.support import zoo
from tests.support.common import (
    SIZES,
    assert_same,
    language_model,
    logits,
    read_folder,
    read_json,
    save_config,
    save_dcp,
)
from tests.support.families import EXPERTS, TOWER, vision_model
from tests.support.quantized import (
    LINEAR,
    WIDE,
    gpt_oss,
    in_fp8,
    nearest_mxfp4,
    open_dequantized,
    publish_fp8,
    publish_mxfp4,
    published,
    rounded,
    uneven,
    unpack_mxfp4,
    wide,
)

pytestmark = pytest.mark.filterwarnings("ignore")
MOE = EXPERTS | {"num_experts": 3, "moe_intermediate_size": 128}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 96, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
LATENT |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "head_dim": 32}
MODELS = {
    "qwen3": wide,
    "tied": lambda: wide("llama", tie_word_embeddings=True),
    "biases and a shared expert": lambda: wide("qwen2_moe", **MOE, shared_expert_intermediate_size=128),
    "mixtral": lambda: wide("mixtral", num_local_experts=3, num_experts_per_tok=2),
    "deepseek": lambda: wide(
        "deepseek_v3", **LATENT, num_experts_per_tok=2, moe_intermediate_size=128, num_key_value_heads=4
    ),
}


def settings():
    return read_json("out/config.json")["quantization_config"]


def assert_runs_nearly_as(model, tolerance=0.1):
    found, expected = logits(open_dequantized("out")), logits(model)
    assert 0 < (found - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize("name", MODELS)
def test_fp8(name):
    plain = published(model := MODELS[name]())
    save_dcp(model.state_dict())
    fsdpconv.convert("ckpt", "out", model="plain", quantize="fp8")
    held_in_fp32 = {key: t for key, t in plain.items() if key.endswith(tuple(model._keep_in_fp32_modules_strict))}
    assert_same(read_folder("out"), in_fp8(plain) | held_in_fp32)
    assert_runs_nearly_as(model)
    spared = {key.removesuffix(".weight") for key, t in plain.items() if t.ndim == 2 and not re.search(LINEAR, key)}
    assert spared | {"lm_head"} <= set(settings()["ignored_layers"])
    assert settings()["ignored_layers"] == settings()["modules_to_not_convert"]
    assert (settings()["weight_block_size"], settings()["activation_scheme"]) == ([128, 128], "dynamic")


def test_a_vision_tower_and_its_projector_are_spared():
    plain = published(model := uneven(vision_model("llava", SIZES | WIDE | {"model_type": "llama"}, TOWER)))
    fsdpconv.convert("plain", "out", quantize="fp8")
    found = {name.replace(".vision_model.", "."): tensor for name, tensor in read_folder("out").items()}
    assert_same(found, in_fp8(plain, rf"^language_model.*{LINEAR}"))
    assert_runs_nearly_as(model)


def test_a_layer_that_the_class_holds_in_fp32_is_spared():
    config = transformers.T5Config(vocab_size=37, d_model=128, d_kv=32, d_ff=128, num_layers=1, num_heads=4)
    published(transformers.T5ForConditionalGeneration(config))
    fsdpconv.convert("plain", "out", quantize="fp8")
    packed = {name.split(".")[-2] for name in read_folder("out") if name.endswith("_scale_inv")}
    assert packed == {"q", "k", "v", "o", "wi"}
    open_dequantized("out")


def test_scales_that_found_no_room_are_made_again(monkeypatch):
    plain = published(wide())
    monkeypatch.setattr(codes_and_scales, "_ROOM", 600)
    fsdpconv.convert("plain", "out", quantize="fp8")
    assert_same(read_folder("out"), in_fp8(plain))


def test_short_blocks_are_written_with_a_warning(cli):
    plain = published(wide(hidden_size=192, intermediate_size=200))
    assert "their last blocks are short" in cli("to-safetensors", "plain", "out", "--quantize", "fp8").err
    assert_same(read_folder("out"), in_fp8(plain))


def test_keep_fp32_spares_whole_groups_only():
    plain = published(wide())
    with pytest.raises(fsdpconv.UnsupportedError, match="spare all of them or none"):
        fsdpconv.convert("plain", "out", quantize="fp8", keep_fp32=["*.0.self_attn.q_proj.*"])
    fsdpconv.convert("plain", "out", quantize="fp8", keep_fp32=["*.0.self_attn.?_proj.*"])
    kept = {name: tensor for name, tensor in plain.items() if re.search(r"0\.self_attn\.._proj", name)}
    assert_same(read_folder("out"), in_fp8({name: plain[name] for name in plain.keys() - kept.keys()}) | kept)
    assert {name.removesuffix(".weight") for name in kept} <= set(settings()["ignored_layers"])


@pytest.mark.parametrize(
    "form",
    [
        {"block": (64, 32), "dtype": torch.bfloat16},
        {"dtype": torch.float32, "scale_fmt": "ue8m0"},
        {"dtype": torch.uint8, "scale_fmt": "ue8m0"},
    ],
    ids=str,
)
def test_a_quantized_base_is_followed(form):
    publish_fp8(wide(), pattern=r"mlp.*_proj", **form)
    plain = published(trained := wide(seed=1))
    save_dcp(trained.state_dict())
    fsdpconv.convert("ckpt", "out", model="base", quantize="fp8")
    block, has_powers = form.get("block", (128, 128)), "scale_fmt" in form
    assert_same(read_folder("out"), in_fp8(plain, r"mlp.*_proj", block, form["dtype"], has_powers))
    assert read_json("base/config.json")["quantization_config"].items() <= settings().items()
    assert "model.layers.1.self_attn.o_proj" in settings()["ignored_layers"]


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_codes_are_not_rounded_again(method):
    publish_fp8(wide()) if method == "fp8" else publish_mxfp4(gpt_oss())
    fsdpconv.convert("base", "out", quantize=method)
    assert_same(read_folder("out"), read_folder("base"))


@pytest.mark.parametrize("room", [mxfp4._MOST_CODES, 2100])
def test_mxfp4(room, monkeypatch):
    monkeypatch.setattr(mxfp4, "_MOST_CODES", room)
    plain = published(model := gpt_oss())
    fsdpconv.convert("plain", "out", quantize="mxfp4")
    found = read_folder("out")
    for name in [name for name in plain if re.search(r"experts\.\w+_proj$", name)]:
        values = unpack_mxfp4(found.pop(f"{name}_blocks"), found.pop(f"{name}_scales"))
        assert torch.equal(values, nearest_mxfp4(plain.pop(name)))
    assert_same(found, rounded(plain))
    assert_runs_nearly_as(model, 0.2)


@pytest.mark.parametrize(("method", "make"), [("fp8", wide), ("mxfp4", gpt_oss)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_refused(method, make, value):
    save_config(model := make())
    state = model.state_dict()
    next(tensor for name, tensor in state.items() if "down_proj" in name).view(-1)[7] = value
    save_dcp(state)
    with pytest.raises(fsdpconv.DamagedError, match="down_proj"):
        fsdpconv.convert("ckpt", "out", model="base", quantize=method)


def test_each_method_is_for_its_own_models():
    published(wide())
    with pytest.raises(fsdpconv.UnsupportedError, match="Use --quantize fp8"):
        fsdpconv.convert("plain", "out", quantize="mxfp4")
    fsdpconv.convert("plain", "out", quantize="fp8")
    published(gpt_oss(intermediate_size=40), "odd")
    with pytest.raises(fsdpconv.UnsupportedError, match="multiple of 32"):
        fsdpconv.convert("odd", "other", quantize="mxfp4")
    published(language_model("gpt2"), "gpt2")
    with pytest.raises(fsdpconv.UnsupportedError, match="nothing to quantize"):
        fsdpconv.convert("gpt2", "other", quantize="fp8")


def test_it_takes_a_config():
    save_dcp(wide().state_dict())
    with pytest.raises(fsdpconv.AmbiguousError, match="--model"):
        fsdpconv.convert("ckpt", "out", quantize="fp8")


@pytest.mark.parametrize("name", ["NomicBertForMaskedLM", "Kimi_K25ForConditionalGeneration"])
def test_on_a_gpu_transformers_would_swap_just_the_layers_that_have_codes(name):
    published(model := zoo.small_model(name))
    fsdpconv.convert("plain", "out", quantize="fp8")
    found = dict(open_dequantized("out").named_parameters())
    errors = {key: (found[key] - t).norm() / t.norm() for key, t in model.named_parameters()}
    config = transformers.AutoConfig.from_pretrained("out")
    with torch.device("meta"):
        swapped = type(model)(config)
    AutoHfQuantizer.from_config(config.quantization_config)._process_model_before_weight_loading(swapped)
    scaled = {key.removesuffix("_scale_inv") for key in swapped.state_dict() if key.endswith("_scale_inv")}
    assert scaled == {key for key, error in errors.items() if error > 0.008} and max(errors.values()) < 0.06


def test_a_model_with_weights_that_are_named_as_scales_is_refused():
    published(zoo.small_model("ErgoForCausalLM"))
    with pytest.raises(fsdpconv.UnsupportedError, match="for a block's scale"):
        fsdpconv.convert("plain", "out", quantize="fp8")
