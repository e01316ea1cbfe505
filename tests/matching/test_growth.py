"""Large mixtures of experts, in small."""

import pytest
import torch
from safetensors.torch import save_file

import fsdpconv
from fsdpconv.matching import matcher
from tests.support.common import assert_same, language_model, read_folder, save_config, save_dcp

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


@pytest.fixture
def published():
    language_model("qwen3_moe", **EXPERTS).save_pretrained("base")
    return read_folder("base")


@pytest.fixture
def comparisons(monkeypatch):
    calls, real = [], matcher.compare
    monkeypatch.setattr(matcher, "compare", lambda *arguments: calls.append(1) or real(*arguments))
    return calls


@pytest.mark.parametrize("prefix", ["", "policy.backbone."])
def test_a_sound_model_takes_one_comparison(prefix, published, comparisons):
    save_file({prefix + name: tensor for name, tensor in published.items()}, "model.safetensors")
    fsdpconv.convert("model.safetensors", "out", model="base")
    assert_same(read_folder("out"), published)
    assert len(comparisons) == 1


def test_the_one_misshapen_expert_is_blamed(published):
    name = "model.layers.1.mlp.experts.4.up_proj.weight"
    save_file(published | {name: torch.rand(9, 16)}, "model.safetensors")
    with pytest.raises(fsdpconv.DamagedError) as refusal:
        fsdpconv.convert("model.safetensors", "out", model="base")
    assert refusal.value.code == "shape" and str(refusal.value).startswith(name)


def test_stacks_that_claim_millions_of_experts_are_refused_before_any_comparison(comparisons):
    save_config(language_model("qwen3_moe", **EXPERTS))
    stack = torch.zeros(1).expand(16_000, 1, 1)
    torch.save({f"model.layers.{layer}.mlp.experts.down_proj": stack for layer in range(100)}, "model.pt")
    with pytest.raises(fsdpconv.UnsupportedError) as refusal:
        fsdpconv.convert("model.pt", "out", model="base")
    assert refusal.value.code == "limit" and not comparisons


def test_a_stack_that_lacks_its_last_expert_is_missing_and_not_misshapen(published):
    save_dcp({name: tensor for name, tensor in published.items() if ".1.mlp.experts.5." not in name})
    assert fsdpconv.inspect("ckpt", model="base").codes == ["missing"]
    fsdpconv.convert("ckpt", "out", model="base", fill_missing=True)
    assert_same(read_folder("out"), published)
