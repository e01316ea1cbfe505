"""The LoRA of Megatron's trainers and torchtune. tests/test_fixtures.py merges it."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fsdpconv
from tests.support.common import edit_json, read_folder

DENSE = ("megatron-lora-bridge-tp2", "megatron-lora-swift-tp2", "torchtune-dora")


@pytest.mark.parametrize("case", DENSE)
def test_peft_computes_with_the_adapter_what_the_trainer_did(case, copy_case):
    copy_case(case)
    fsdpconv.convert("ckpt", "out", model="model")
    base = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    trained = load_file("logits.safetensors")
    found = peft.PeftModel.from_pretrained(base, "out")(trained["ids"]).logits
    torch.testing.assert_close(found, trained["logits"], atol=1e-4, rtol=0)


def test_bridges_adapter_on_experts_that_were_cut_is_no_product(copy_case):
    copy_case("megatron-lora-bridge-experts")
    Path("ckpt/iter_0000010/run_config.yaml").write_text("peft: {alpha: 6}\nmodel: {expert_tensor_parallel_size: 2}\n")
    with pytest.raises(fsdpconv.UnsupportedError, match="not B times A"):
        fsdpconv.convert("ckpt", "out", model="model", lora="merge")
    fsdpconv.convert("ckpt", "out", lora="keep")
    assert "decoder.layers.mlp.experts.experts.linear_fc1.adapter.linear_in.weight" in read_folder("out")


def test_an_adapter_under_another_models_config(copy_case):
    copy_case("torchtune-dora")
    edit_json("model/config.json", head_dim=8)
    with pytest.raises(fsdpconv.DamagedError, match=r"The rows of .* contradict"):
        fsdpconv.convert("ckpt", "out", model="model")


def test_an_adapter_on_the_experts_first_layers_alone_must_be_merged(copy_case):
    copy_case("megatron-lora-bridge-experts")
    options = {"model": "model", "exclude": ["*linear_fc2*"]}
    with pytest.raises(fsdpconv.UnsupportedError, match="Pass --lora merge"):
        fsdpconv.convert("ckpt", "out", **options)
    fsdpconv.convert("ckpt", "out", lora="merge", **options)
    name = "model.layers.0.mlp.experts.0.gate_proj.weight"
    assert not torch.equal(read_folder("out")[name], read_folder("model")[name])
