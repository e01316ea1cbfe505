"""nanotron's files and those of RL trainers, written after their source, since they need a GPU."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file

import fsdpconv
from tests.support import zoo
from tests.support.common import language_model, load_strictly, logits, randomize, save_config, save_dcp


def assert_computes_as(model):
    torch.testing.assert_close(logits(load_strictly("out")), logits(model), atol=1e-4, rtol=0)


def save_parameter(module, parts, axis=None):
    """Each of two ranks has its half of every part of a fused layer."""
    (folder := Path("ckpt/model/model", *module.split("."))).mkdir(parents=True)
    if axis is None:
        return save_file({"data": parts[0]}, folder / "model_weight.safetensors", {"version": "1.4"})
    for rank in range(2):
        pairs, own, whole = [], 0, 0
        for part in parts:
            half = part.shape[axis] // 2
            boxes = [["None,None,None"] * 2 for _ in range(2)]
            for box, start in zip(boxes, (own, whole + rank * half), strict=True):
                box[axis] = f"{start},{start + half},None"
            pairs.append("#".join(map("|".join, boxes)))
            own, whole = own + half, whole + 2 * half
        shape = str(tuple(torch.cat(parts, axis).shape))
        save_file(
            {"data": torch.cat([part.chunk(2, axis)[rank] for part in parts], axis)},
            folder / f"model_weight_pp-rank-0-of-1_tp-rank-{rank}-of-2.safetensors",
            {"version": "1.4", "unsharded_shape": shape, "local_global_slices_pairs": ";".join(pairs)},
        )


def nanotron(is_interleaved):
    model = language_model(vocab_size=64)
    config = model.config
    save_config(model)

    def rotated(layer, heads):
        weight = layer.weight.detach()
        return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2) if is_interleaved else weight

    save_parameter("token_position_embeddings.pp_block.token_embedding", [model.model.embed_tokens.weight], 0)
    save_parameter("lm_head.pp_block", [model.lm_head.weight], 0)
    save_parameter("final_layer_norm.pp_block", [model.model.norm.weight])
    for number, layer in enumerate(model.model.layers):
        block, attention, mlp = f"decoder.{number}.pp_block", layer.self_attn, layer.mlp
        q, k = (
            rotated(attention.q_proj, config.num_attention_heads),
            rotated(attention.k_proj, config.num_key_value_heads),
        )
        save_parameter(f"{block}.attn.qkv_proj", [q, k, attention.v_proj.weight], 0)
        save_parameter(f"{block}.attn.o_proj", [attention.o_proj.weight], 1)
        save_parameter(f"{block}.mlp.gate_up_proj", [mlp.gate_proj.weight, mlp.up_proj.weight], 0)
        save_parameter(f"{block}.mlp.down_proj", [mlp.down_proj.weight], 1)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            save_parameter(f"{block}.{norm}", [layer.get_submodule(norm).weight])
    Path("ckpt/checkpoint_metadata.json").write_text(json.dumps({"version": "1.4", "tp": 2, "dp": 1}))
    Path("ckpt/model_config.json").write_text(json.dumps({"rope_interleaved": is_interleaved}))
    return model


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_nanotron(is_interleaved):
    model = nanotron(is_interleaved)
    fsdpconv.convert("ckpt", "out", model="base")
    assert_computes_as(model)


def test_nanotron_without_its_settings_needs_the_users_word():
    model = nanotron(is_interleaved=False)
    Path("ckpt/model_config.json").unlink()
    with pytest.raises(fsdpconv.AmbiguousError, match="--trainer nanotron"):
        fsdpconv.convert("ckpt", "out", model="base")
    fsdpconv.convert("ckpt", "out", model="base", trainer="nanotron")
    assert_computes_as(model)


def test_nanotron_without_a_slice():
    nanotron(is_interleaved=False)
    next(Path("ckpt").rglob("o_proj/*tp-rank-1-*")).unlink()
    with pytest.raises(fsdpconv.DamagedError, match="tensor-parallel rank 1 is missing"):
        fsdpconv.convert("ckpt", "out", model="base")


def test_prime_rl():
    model = language_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
    save_config(model)
    state = {name.replace("mlp.gate.", "mlp.router.gate."): each for name, each in model.state_dict().items()}
    for mlp in [name.removesuffix(".router.gate.weight") for name in state if ".router." in name]:
        state[f"{mlp}.experts.w1"], state[f"{mlp}.experts.w3"] = state.pop(f"{mlp}.experts.gate_up_proj").chunk(2, 1)
        state[f"{mlp}.experts.w2"] = state.pop(f"{mlp}.experts.down_proj")
    save_dcp({"app": {"model": state}}, "ckpt/step_10/trainer")
    fsdpconv.convert("ckpt/step_10", "out", model="base")
    assert_computes_as(model)


def adapted():
    (base := language_model()).save_pretrained("base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "up_proj"]))
    for name, module in model.named_modules():
        if name.endswith("lora_B"):
            randomize(module)
    return model


@pytest.mark.parametrize("role", ["actor", "policy"], ids=["verl", "SkyRL"])
def test_rank_files_beside_a_lora_adapter_folder(role):
    model, folder = adapted(), Path("ckpt/global_step_3", role)
    model.save_pretrained(folder / "lora_adapter")
    save_config(model.get_base_model(), folder / "huggingface")
    torch.save(model.state_dict(), folder / "model_world_size_1_rank_0.pt")
    (folder / "fsdp_config.json").write_text('{"world_size": 1}')
    fsdpconv.convert(folder, "out")
    assert_computes_as(model)


def test_an_adapter_that_the_trainer_stored_twice():
    model = adapted()
    model.save_pretrained("ckpt")
    torch.save(peft.get_peft_model_state_dict(model), "ckpt/pytorch_model_fsdp.bin")
    fsdpconv.convert("ckpt", "out", model="base", lora="merge")
    assert_computes_as(model)


def test_a_model_that_is_published_with_prime_rls_router():
    model = zoo.small_model("AfmoeForCausalLM")
    save_config(model)
    save_dcp(model.state_dict())
    assert fsdpconv.convert("ckpt", "out", model="base").loads
