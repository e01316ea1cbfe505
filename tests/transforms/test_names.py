import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fsdpconv
from tests.support.common import (
    FIXTURES,
    SIZES,
    assert_same,
    language_model,
    load_strictly,
    randomize,
    read_folder,
    save_config,
    save_dcp,
)

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}  # Half the width, so that a swapped axis still fits.
TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
QWEN_TOWER = {
    "depth": 1,
    "num_heads": 2,
    "embed_dim": 8,
    "hidden_size": 16,
    "out_hidden_size": 16,
    "intermediate_size": 8,
}
QWEN_TEXT = SIZES | {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 0]}}
LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}


def vision_model(kind, text, vision, **fields):
    config = transformers.AutoConfig.for_model(kind, text_config=dict(text), vision_config=dict(vision), **fields)
    return randomize(transformers.AutoModelForImageTextToText.from_config(config))


FAMILIES = {
    "llama": language_model,
    "gpt_neox": lambda: language_model("gpt_neox"),
    "mixtral": lambda: language_model("mixtral", num_local_experts=3, intermediate_size=8),
    "qwen2_moe": lambda: language_model("qwen2_moe", num_experts=3, shared_expert_intermediate_size=6, **EXPERTS),
    "qwen3_moe": lambda: language_model("qwen3_moe", num_experts=11, **EXPERTS),
    "deepseek_v3": lambda: language_model(
        "deepseek_v3", n_routed_experts=4, first_k_dense_replace=1, n_group=1, topk_group=1, **EXPERTS, **LATENT
    ),
    "llava": lambda: vision_model(
        "llava", SIZES | {"model_type": "llama"}, TOWER | {"model_type": "clip_vision_model"}
    ),
    "gemma3": lambda: vision_model("gemma3", SIZES, TOWER, mm_tokens_per_image=4),
    "qwen2_vl": lambda: vision_model("qwen2_vl", QWEN_TEXT, QWEN_TOWER),
    "qwen2_5_vl": lambda: vision_model("qwen2_5_vl", QWEN_TEXT, QWEN_TOWER),
}


def publish(model):
    """What save_pretrained writes for a model that was loaded from its original release."""
    model.save_pretrained("published")
    # Built from a config, it omits a level of the vision tower that every published checkpoint has.
    original = {
        re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", n): t
        for n, t in read_folder("published").items()
    }
    save_file(original, "published/model.safetensors", {"format": "pt"})
    load_strictly("published", type(model)).save_pretrained("republished")
    return read_folder("republished")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_result_is_what_save_pretrained_publishes(family):
    model = FAMILIES[family]()
    published = publish(model)
    save_dcp({"model": model.state_dict()})
    result = fsdpconv.convert("ckpt", "out", model="republished")
    assert_same(read_folder("out"), published)
    assert [warning for warning in result.warnings if "tokenizer" not in warning] == []
    assert_same(fsdpconv.load_state_dict("ckpt", model="republished", names="stored"), model.state_dict())
    assert_same(fsdpconv.load_state_dict("republished"), published)
    assert fsdpconv.diff("ckpt", "out").equal
    assert not fsdpconv.check("out").findings and not fsdpconv.check("ckpt", model="out").findings


def test_names_that_are_not_mapped_are_warned_of():
    model = language_model("olmoe", num_experts=3, num_experts_per_tok=2)
    save_config(model)
    save_dcp(model.state_dict())
    for out, base in (("with", "base"), ("without", None)):
        assert any("only transformers 5" in warning for warning in fsdpconv.convert("ckpt", out, model=base).warnings)
    assert not any(
        "transformers 5" in w for w in fsdpconv.convert("ckpt", "stored", model="base", names="stored").warnings
    )


def test_a_frozen_vision_tower_is_reported_and_can_be_filled_in():
    model = FAMILIES["llava"]()
    published = publish(model)
    save_dcp(
        {name: t for name, t in model.state_dict().items() if "vision_tower" not in name}
        | {"value.weight": torch.ones(1, 2)}
    )
    warnings = fsdpconv.convert("ckpt", "partial", model="republished").warnings
    assert (
        "vision_tower.vision_model" in warnings[0] and "--fill-missing" in warnings[0] and "value.weight" in warnings[1]
    )
    fsdpconv.convert("ckpt", "out", model="republished", fill_missing=True, exclude="value.*")
    assert_same(read_folder("out"), published)


@pytest.mark.parametrize("fixture", sorted(path.name for path in (FIXTURES / "torchtitan").iterdir()))
def test_torchtitan_models_give_their_own_logits(fixture):
    folder = FIXTURES / "torchtitan" / fixture
    fsdpconv.convert(folder / "ckpt", "out", model=folder / "model")
    expected = load_file(folder / "logits.safetensors")
    with torch.no_grad():
        torch.testing.assert_close(
            load_strictly("out")(expected["ids"][None]).logits[0],
            expected["logits"],
            atol=2e-2 if "moe" in fixture else 1e-4,
            rtol=0,
        )


@pytest.mark.parametrize(
    "respell",
    [
        lambda name: re.sub(r"experts\.(w[13])$", r"experts.\1_EFD", name).replace("experts.w2", "experts.w2_EDF"),
        lambda name: re.sub(r"experts\.(w\d)$", r"routed_experts.inner_experts.\1_EFD", name).replace(
            "w2_EFD", "w2_EDF"
        ),
        lambda name: re.sub(r"attention\.(w[qkv])\.", r"attention.qkv_linear.\1.", name).replace("output.", "lm_head."),
    ],
)
def test_torchtitans_spellings_between_those_releases(respell):
    folder = FIXTURES / "torchtitan" / "qwen3_moe-0.2.2"
    stored = fsdpconv.load_state_dict(folder / "ckpt", names="stored")
    save_dcp(respelled := {respell(name): tensor for name, tensor in stored.items()})
    assert respelled.keys() != stored.keys()
    options = {"model": folder / "model"}
    assert_same(fsdpconv.load_state_dict("ckpt", **options), fsdpconv.load_state_dict(folder / "ckpt", **options))


@pytest.mark.parametrize("key", ["layers.0.attention.sinks", "layers.0.moe.expert_bias"])
def test_a_torchtitan_key_without_a_counterpart_is_an_error(key):
    folder = FIXTURES / "torchtitan" / "qwen3_moe-0.2.2"
    save_dcp(fsdpconv.load_state_dict(folder / "ckpt", names="stored") | {key: torch.ones(4)})
    with pytest.raises(fsdpconv.UnsupportedError, match=key):
        fsdpconv.convert("ckpt", "out", model=folder / "model")
    assert not Path("out").exists()


def test_include_exclude_and_rename(cli):
    weights = {name: torch.rand(2) for name in ("a.0.w", "a.1.w", "a.1.b", "c.w")}
    torch.save(weights, "w.pt")
    cli(
        "to-safetensors",
        "w.pt",
        "out",
        "--include",
        "a.*",
        "--include",
        "typo",
        "--exclude",
        "*.b",
        "--rename",
        r"a\.(\d)=layer\1",
    )
    assert_same(read_folder("out"), {"layer0.w": weights["a.0.w"], "layer1.w": weights["a.1.w"]})
    assert "a.0.w and a.1.w" in cli("to-safetensors", "w.pt", "clash", "--rename", r"\d=x", status=1).err
    assert "no tensor" in cli("to-safetensors", "w.pt", "empty", "--include", "typo", status=1).err


def test_patterns_also_reach_the_published_names():
    model = FAMILIES["mixtral"]()
    published = publish(model)
    save_dcp(model.state_dict())
    found = fsdpconv.load_state_dict(
        "ckpt", model="published", include="*.0.block_sparse_moe.experts.2.*", rename="^.*experts=e"
    )
    assert_same(
        found,
        {f"e.2.w{n}.weight": published[f"model.layers.0.block_sparse_moe.experts.2.w{n}.weight"] for n in (1, 2, 3)},
    )
