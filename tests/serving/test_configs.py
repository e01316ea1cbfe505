"""A config that transformers 5 has saved gives the trained outputs in 4.57 too. scripts/sweep_configs.py tries all."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

import fsdpconv
from tests.support import transformers4, zoo
from tests.support.common import (
    SIZES,
    assert_same,
    edit_json,
    language_model,
    read_folder,
    read_json,
    save_config,
    save_dcp,
    snapshot,
)
from tests.support.families import EXPERTS, FAMILIES, QWEN_TOWER, TOWER, vision_model
from tests.support.transformers4 import assert_served_as

WIDE = {"head_dim": 16, "max_position_embeddings": 64}
PLAIN = {"rope_type": "default", "rope_theta": 50.0}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 4.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE = PLAIN | {"rope_type": "longrope", "original_max_position_embeddings": 16}
LONGROPE |= {"short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
LOCAL = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}


def wide(kind="llama", **changes):
    return language_model(kind, **WIDE | changes)


def by_layer(kind, full, sliding):
    return wide(kind, **LOCAL, rope_parameters={"full_attention": dict(full), "sliding_attention": dict(sliding)})


def qwen3_vl_moe(**rope):
    text = SIZES | WIDE | EXPERTS | {"num_experts": 3, "moe_intermediate_size": 12}
    text["rope_parameters"] = PLAIN | {"mrope_section": [4, 2, 2], "mrope_interleaved": True} | rope
    return vision_model(
        "qwen3_vl_moe", text, QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4}
    )


MODELS = {
    "base": lambda: wide(rope_parameters=dict(PLAIN)),
    "yarn": lambda: wide("qwen2", rope_parameters=dict(YARN)),
    "longrope with a factor of its own": lambda: wide(rope_parameters=LONGROPE | {"factor": 16.0}),
    "phi3": lambda: wide("phi3", hidden_size=64, original_max_position_embeddings=16, rope_parameters=dict(LONGROPE)),
    "olmo2": lambda: wide("olmo2", rope_parameters=dict(LINEAR)),
    "gpt_neox": lambda: wide("gpt_neox", hidden_size=64, rope_parameters=PLAIN | {"partial_rotary_factor": 0.5}),
    "gemma3": lambda: by_layer("gemma3_text", LINEAR, PLAIN | {"rope_theta": 7.0}),
    "olmo3": lambda: by_layer("olmo3", YARN, PLAIN),
    "experts": FAMILIES["qwen3_moe"],
    "nested": lambda: vision_model("gemma3", SIZES | WIDE, TOWER, mm_tokens_per_image=4, tie_word_embeddings=False),
    "turned experts": qwen3_vl_moe,
    "infinity": lambda: wide(
        "granitemoehybrid",
        head_dim=4,
        mamba_n_heads=4,
        mamba_d_state=4,
        mamba_chunk_size=8,
        layer_types=["mamba", "attention"],
    ),
    "zamba2": lambda: wide(
        "zamba2", head_dim=8, layers_block_type=["mamba", "hybrid"], n_mamba_heads=2, mamba_d_state=4, chunk_size=64
    ),
    "a rotated share that 5 ignores": lambda: qwen3_vl_moe(partial_rotary_factor=0.75),
    "modernbert": lambda: zoo.small_model(
        "ModernBertForMaskedLM", layer_types=["full_attention", *LOCAL["layer_types"]]
    ),
}


def save_run(model, config_folder="ckpt"):
    save_dcp(model.state_dict())
    model.config.dtype = model.dtype
    save_config(model, config_folder)
    return model


@pytest.mark.parametrize("config_folder", ["ckpt", "base"])
@pytest.mark.parametrize("name", MODELS)
def test_both_releases_give_the_trained_outputs(name, config_folder):
    model = MODELS[name]()
    model.set_attn_implementation("eager")
    save_run(model, config_folder)
    result = fsdpconv.convert("ckpt", "out", model="base" if config_folder == "base" else None)
    assert not [note for note in result.notes if "transformers 4" in note]
    assert_served_as(model)
    assert fsdpconv.convert("out", "again").config_changes == []


def test_the_dtype_is_stated_under_both_names_in_each_section():
    model = FAMILIES["llava"]().bfloat16()
    model.config.text_config.dtype = torch.bfloat16
    save_run(model, "base")
    fsdpconv.convert("ckpt", "out", model="base")
    config = read_json("out/config.json")
    assert {each[name] for each in (config, config["text_config"]) for name in ("dtype", "torch_dtype")} == {"bfloat16"}


@pytest.mark.parametrize(
    ("model", "field"),
    [
        (lambda: by_layer("olmo3", PLAIN, PLAIN | {"rope_theta": 7.0}), "rope_parameters"),
        (lambda: wide("nemotron", rope_parameters=dict(LINEAR)), "rope_parameters"),
        (lambda: wide("gpt_oss", num_local_experts=4, swiglu_limit=0.1), "swiglu_limit"),
    ],
)
def test_what_4_cannot_be_told_gets_a_note_and_stays_right_in_5(model, field):
    trained = save_run(model())
    trained.set_attn_implementation("eager")
    assert any("transformers 4" in note and field in note for note in fsdpconv.convert("ckpt", "out").notes)
    wanted, name = transformers4.behaviour(trained), type(trained).__name__
    assert transformers4.difference(wanted, transformers4.opened("out", name)) is None
    assert transformers4.difference(wanted, transformers4.call(transformers4.opened, "out", name))


@pytest.mark.parametrize("form", ["of 5", "of 4", "both"])
@pytest.mark.parametrize(
    ("settings", "rope"),
    [
        ({"rope_theta": 7.0}, YARN | {"rope_theta": 7.0}),
        ({"rope_parameters.rope_theta": 7.0}, YARN | {"rope_theta": 7.0}),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, LINEAR),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, LINEAR),
        ({"rope_scaling.factor": 2.0}, YARN | {"factor": 2.0}),
        ({"rope_parameters.factor": 2.0, "rope_theta": 7.0}, YARN | {"factor": 2.0, "rope_theta": 7.0}),
        ({"rope_scaling": None}, PLAIN),
        ({"rope_parameters": None}, YARN),
    ],
)
def test_set_config_takes_effect_in_both(settings, rope, form):
    save_run(wide(rope_parameters=dict(YARN)))
    if form != "of 5":
        edit_json(
            "ckpt/config.json", rope_theta=50.0, rope_scaling={key: YARN[key] for key in YARN if key != "rope_theta"}
        )
    if form == "of 4":
        config = read_json("ckpt/config.json") | {"transformers_version": "4.57.6"}
        del config["rope_parameters"]
        Path("ckpt/config.json").write_text(json.dumps(config))
    fsdpconv.convert("ckpt", "out", set_config=settings)
    assert_served_as(wide(rope_parameters=dict(rope)))


@pytest.mark.parametrize(
    ("settings", "full", "sliding"),
    [
        ({"rope_theta": 7.0}, LINEAR | {"rope_theta": 7.0}, PLAIN),
        ({"rope_local_base_freq": 7.0}, LINEAR, PLAIN | {"rope_theta": 7.0}),
        ({"rope_parameters.sliding_attention.rope_theta": 7.0}, LINEAR, PLAIN | {"rope_theta": 7.0}),
        ({"rope_scaling": None}, PLAIN, PLAIN),
    ],
)
def test_set_config_reaches_one_kind_of_layer_inside_a_multimodal_model(settings, full, sliding):
    def build(full, sliding):
        ropes = {"full_attention": dict(full), "sliding_attention": dict(sliding)}
        return vision_model("gemma3", SIZES | WIDE | LOCAL | {"rope_parameters": ropes}, TOWER, mm_tokens_per_image=4)

    save_run(build(LINEAR, PLAIN))
    fsdpconv.convert("ckpt", "out", set_config=settings)
    assert_served_as(build(full, sliding))


@pytest.mark.parametrize("name", ["num_experts", "num_local_experts"])
def test_set_config_changes_a_field_under_each_of_its_names(name):
    model = save_run(FAMILIES["qwen3_moe"]())
    edit_json("ckpt/config.json", num_local_experts=5, num_experts=5)
    fsdpconv.convert("ckpt", "out", set_config={name: 11})
    assert_served_as(model)


def test_a_run_in_4_keeps_the_rope_that_4_has_read():
    """It has started from a config of 5's, ignored `rope_parameters`, and saved that along."""
    model = save_run(wide())
    edit_json(
        "ckpt/config.json", rope_parameters=YARN, rope_theta=1e4, rope_scaling=None, transformers_version="4.57.6"
    )
    fsdpconv.convert("ckpt", "out")
    assert_served_as(model)


@pytest.mark.parametrize(
    "make",
    [
        wide,
        lambda: wide("gpt_oss", num_local_experts=3, num_experts_per_tok=2),  # Its YaRN is 4's default too.
        lambda: zoo.small_model("LightOnOcrForConditionalGeneration"),  # 4 knows only its parts.
    ],
)
def test_a_published_config_that_needs_no_change_stays_byte_for_byte(make):
    save_run(make(), "base")
    fsdpconv.convert("ckpt", "out", model="base")
    assert snapshot("out")["config.json"] == snapshot("base")["config.json"]


def test_a_sources_own_folder_is_refused_if_4_would_misread_its_config():
    model = wide(rope_parameters=dict(PLAIN))
    save_config(model, "run")
    torch.save(model.state_dict(), "run/pytorch_model.bin")
    before = snapshot("run")
    with pytest.raises(fsdpconv.Error, match="rope_theta") as refusal:
        fsdpconv.convert("run", "run", overwrite=True)
    assert refusal.value.code == "settings" and snapshot("run") == before
    fsdpconv.convert("run", "run", overwrite=True, allow="settings")
    assert before.items() < snapshot("run").items()


@pytest.mark.parametrize("has_weights", [True, False])
def test_overwrite_removes_a_model_in_mistrals_format(has_weights):
    save_run(wide()).save_pretrained("out")
    Path("out/params.json").write_text("{}")
    mistrals = ["consolidated-00001-of-00001.safetensors", "consolidated.safetensors.index.json"]
    for name in mistrals if has_weights else ():
        shutil.copy("out/model.safetensors", f"out/{name}")
    fsdpconv.convert("ckpt", "out", overwrite=True)
    assert not set(mistrals) & snapshot("out").keys() and Path("out/params.json").exists() != has_weights


def test_set_config_needs_a_kind_of_layer_where_4_has_no_field_for_each():
    save_run(by_layer("olmo3", PLAIN | {"rope_theta": 7.0}, PLAIN))
    with pytest.raises(fsdpconv.UsageError, match=r"rope_parameters\.full_attention\.rope_theta"):
        fsdpconv.convert("ckpt", "out", set_config={"rope_theta": 50.0})
    fsdpconv.convert("ckpt", "out", set_config={"rope_parameters.full_attention.rope_theta": 50.0})
    assert_served_as(by_layer("olmo3", PLAIN, PLAIN))


def publish_as_4(model, without=()):
    """With the fields of 4 alone."""
    save_run(model)
    fsdpconv.convert("ckpt", "both")
    config = read_json("both/config.json") | {"transformers_version": "4.57.6"}
    text = config.get("text_config", config)
    for name in ("rope_parameters", *without):
        text.pop(name)
    Path("ckpt/config.json").write_text(json.dumps(config))


def test_set_config_reaches_a_field_that_a_published_section_leaves_to_its_default():
    def build(**changes):
        return vision_model("gemma3", SIZES | changes, TOWER, mm_tokens_per_image=4)

    publish_as_4(build(), without=["rms_norm_eps"])
    fsdpconv.convert("ckpt", "out", set_config={"rms_norm_eps": 0.1})
    assert_served_as(build(rms_norm_eps=0.1))


PHI = {"kind": "phi3", "hidden_size": 64, "original_max_position_embeddings": 16, "rope_parameters": LONGROPE}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}


@pytest.mark.parametrize("by_4", [False, True])
@pytest.mark.parametrize(
    ("saved", "settings", "trained"),
    [
        ({}, {"rope_scaling": LINEAR}, {"rope_parameters": LINEAR}),
        ({"rope_parameters": YARN}, {"rope_scaling.type": "linear"}, {"rope_parameters": LINEAR}),
        ({"kind": "gpt_neox", "hidden_size": 64}, {"rope_theta": 50.0}, {"rope_parameters": PLAIN}),
        (PHI, {"rope_parameters.original_max_position_embeddings": 32}, {"original_max_position_embeddings": 32}),
        ({"kind": "qwen2"}, WINDOW, WINDOW),
    ],
)
def test_no_other_field_overrules_set_config(saved, settings, trained, by_4):
    (publish_as_4 if by_4 else save_run)(wide(**copy.deepcopy(saved)))
    fsdpconv.convert("ckpt", "out", set_config=settings)
    assert_served_as(wide(**copy.deepcopy(saved | trained)))


def filled_from_a_base_that_5_has_saved(model):
    model.save_pretrained("base")
    save_dcp({name: tensor for name, tensor in model.state_dict().items() if ".layers.0." not in name})
    return fsdpconv.convert("ckpt", "out", model="base", fill_missing=True)


def test_a_base_does_not_pass_on_experts_that_4_would_misread():
    filled_from_a_base_that_5_has_saved(model := MODELS["turned experts"]())
    assert_served_as(model)


def test_a_base_passes_on_names_that_only_5_reads_with_a_note():
    result = filled_from_a_base_that_5_has_saved(MODELS["nested"]())
    assert_same(read_folder("out"), read_folder("base"))
    assert "for transformers 5 alone" in " ".join([*result.notes, *result.warnings])
