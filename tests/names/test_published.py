import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fsdpconv
from tests.support.common import (
    FIXTURES,
    assert_same,
    language_model,
    load_strictly,
    read_folder,
    save_config,
    save_dcp,
)
from tests.support.families import FAMILIES, publish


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


def test_fused_experts_are_warned_of_only_without_a_model():
    model = language_model("olmoe", num_experts=3, num_experts_per_tok=2)
    save_config(model)
    save_dcp(model.state_dict())
    for out, base, is_warned in (("with", "base", False), ("without", None, True)):
        warnings = fsdpconv.convert("ckpt", out, model=base).warnings
        assert any("only transformers 5" in warning for warning in warnings) == is_warned


def test_a_frozen_vision_tower_is_reported_and_can_be_filled_in():
    model = FAMILIES["llava"]()
    published = publish(model)
    save_dcp(
        {name: t for name, t in model.state_dict().items() if "vision_tower" not in name}
        | {"value.weight": torch.ones(1, 2)}
    )
    with pytest.raises(fsdpconv.DamagedError, match=r"vision_tower.vision_model.*--fill-missing"):
        fsdpconv.convert("ckpt", "partial", model="republished")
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
