"""Advice on LoRA."""

import shutil

import peft
import torch
import transformers
from safetensors.torch import save_file

from tests.advice.scenario import (
    adapts_as,
    advises,
    computes_as,
    config_like,
    holds,
    stored,
)
from tests.support.common import (
    edit_json,
    language_model,
    randomize,
    read_folder,
)
from tests.support.families import EXPERTS, FAMILIES
from tests.support.peft_runs import QV, SETTINGS, shake, train

ALONE, WHOLE = (f"to-safetensors {source} out --model base" for source in ("alone", "whole"))
CONFIG = f"--lora-config {SETTINGS}"


def trained(**settings):
    return train(language_model(), **{"target_modules": QV} | settings)


def other_settings(**changes):
    shutil.copy(SETTINGS, "other.json")
    edit_json("other.json", **changes)


@advises("their alpha is not stored", WHOLE, "--lora-alpha 7", CONFIG, "--lora keep")
def no_alpha():
    return computes_as(model := trained()), computes_as(model), holds(model.state_dict())


@advises("If it was trained with rsLoRA", f"{WHOLE} --lora-alpha 7", CONFIG)
def rslora():
    return computes_as(trained(use_rslora=True))


@advises("It is another adapter's config", f"{WHOLE} --lora-config other.json", CONFIG)
def another_adapters_config():
    model = trained()
    other_settings(r=5)
    return computes_as(model)


@advises("weights: name the base model with --model", f"to-safetensors alone out --lora merge {CONFIG}", "--model base")
def no_base():
    return computes_as(trained())


@advises(
    "Biases were taken for frozen", "to-safetensors whole out --lora adapter --lora-alpha 7", "--model base", CONFIG
)
def trained_biases():
    return adapts_as(train(language_model(attention_bias=True), target_modules=QV, bias="all"))


@advises("After PiSSA, pass --lora-config", f"{WHOLE} --lora adapter --lora-alpha 7", CONFIG, "--lora merge")
def pissa():
    return adapts_as(model := trained(init_lora_weights="pissa")), computes_as(model)


@advises("--lora merge gives a whole model", f"{WHOLE} --lora adapter {CONFIG}", "--lora merge")
def fast_pissa():
    return computes_as(trained(init_lora_weights="pissa_niter_2"))


@advises("Check --model, or keep the names with", f"{ALONE} {CONFIG} --model wrong", "--model base")
def a_shallower_base():
    model = trained()
    config_like("base", num_hidden_layers=1)
    return adapts_as(model)


@advises("which does not fit its base weight", f"{ALONE} {CONFIG} --model wrong", "--model base", "--lora keep")
def a_wider_base():
    model = trained()
    config_like("base", head_dim=8)
    return adapts_as(model), holds(read_folder("saved"))


@advises("Pass the config with its", f"{WHOLE} --lora adapter --lora-alpha 7", CONFIG)
def a_variant_with_tensors_of_its_own():
    return adapts_as(trained(kasa_config=peft.tuners.lora.config.KasaConfig()))


@advises("For BD-LoRA, pass --lora-config", f"{WHOLE} --lora adapter --lora-alpha 7", CONFIG)
def block_diagonal():
    blocks = peft.tuners.lora.config.BdLoraConfig(
        target_modules_bd_a=["v_proj"], target_modules_bd_b=["q_proj"], nblocks=2
    )
    return adapts_as(trained(r=4, use_bdlora=blocks))


@advises("cannot be merged exactly", f"{WHOLE} {CONFIG}", "--lora adapter", "--lora keep")
def replicated_layers():
    return adapts_as(model := trained(layer_replication=[(0, 2), (1, 2)])), holds(model.state_dict())


@advises(". Give --model the unquantized", f"{ALONE} {CONFIG} --lora merge --model wrong", "--model base")
def a_quantized_base():
    model, state, name = trained(), read_folder("base"), "model.layers.1.self_attn.q_proj.weight"
    config_like("base", quantization_config={"quant_method": "fbgemm_fp8"})
    save_file(
        state | {name: state[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)},
        "wrong/model.safetensors",
    )
    return computes_as(model)


@advises("a kind of adapter that is not PEFT's LoRA", "to-safetensors ckpt out", "--lora keep")
def ia3():
    config = peft.IA3Config(target_modules=QV, feedforward_modules=[])
    return stored(peft.get_peft_model(language_model(), config).state_dict())


@advises("a PEFT model without LoRA tensors", "to-safetensors ckpt out", "--lora keep")
def adapters_left_out():
    return stored({name: tensor for name, tensor in trained().state_dict().items() if "lora_" not in name})


@advises("was adapted through PEFT's target_parameters", f"{WHOLE} --lora-alpha 7", CONFIG)
def experts():
    return computes_as(train(FAMILIES["qwen3_moe"](), target_modules="all-linear"))


@advises("which way round the adapter", f"to-safetensors whole out {CONFIG}", "--model base")
def square_experts():
    base = language_model("qwen3_moe", num_experts=3, **EXPERTS | {"moe_intermediate_size": 16})
    return computes_as(train(base, target_modules=[], target_parameters=["experts.down_proj"]))


@advises("fit each other's parameters", f"to-safetensors whole out {CONFIG}", "--model base")
def two_parameters_of_one_shape():
    sizes = {"d_model": 16, "n_heads": 2, "n_layers": 1, "vocab_size": 37}
    parts = {
        "attn_config": {"kv_n_heads": 1, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 16, "moe_num_experts": 2},
    }
    base = randomize(transformers.DbrxForCausalLM(transformers.DbrxConfig(**sizes, **parts)))
    merged = train(base, target_modules=[], target_parameters=["mlp.v1", "mlp.w1"]).merge_and_unload()
    return lambda: torch.testing.assert_close(read_folder("out"), dict(merged.state_dict()))


@advises("is square, and may be stored transposed", "to-safetensors ckpt out --lora-alpha 7", CONFIG)
def a_lone_conv1d():
    layers = torch.nn.ModuleDict({"c_proj": transformers.pytorch_utils.Conv1D(4, 4)})
    model = shake(
        peft.get_peft_model(layers, peft.LoraConfig(lora_alpha=7, target_modules=["c_proj"], fan_in_fan_out=True))
    )
    model.save_pretrained("saved")
    stored(model.state_dict())
    return lambda: torch.testing.assert_close(read_folder("out"), dict(model.merge_and_unload().state_dict()))


@advises("but the weights do not say which. Pass the run's", f"{WHOLE} --lora-alpha 7", CONFIG)
def trainable_tokens():
    return computes_as(trained(trainable_token_indices=[3, 5]))


@advises("which does not fit that weight and the", f"{WHOLE} --lora-config other.json", CONFIG)
def other_trainable_tokens():
    judge = trainable_tokens()
    other_settings(trainable_token_indices=[3])
    return judge


@advises("whose embedding has been resized", f"{ALONE} {CONFIG} --lora merge --model wrong", "--model base")
def tokens_beyond_the_base():
    judge = computes_as(trained(trainable_token_indices=[36]))
    language_model(vocab_size=30).save_pretrained("wrong")
    return judge


@advises(
    "was also trained for the adapter",
    f"to-safetensors ckpt out --model base {CONFIG} --exclude *.lora_?.other.*",
    "--exclude *.other.*",
)
def another_adapters_head():
    model = trained(modules_to_save=["lm_head"])
    model.add_adapter("other", peft.LoraConfig(target_modules=QV, modules_to_save=["lm_head"]))
    stored(model.state_dict())
    return computes_as(model)


@advises("holds adapters under", f"to-safetensors ckpt out --model base {CONFIG} --lora adapter", "--exclude critic.*")
def adapters_of_two_models():
    state = (model := trained()).state_dict()
    stored({f"{role}.{name}": tensor for role in ("critic", "policy") for name, tensor in state.items()})
    return adapts_as(model)


@advises("trained ones would be kept", "to-safetensors whole out --lora adapter --lora-alpha 7", "--model base", CONFIG)
def biases_taken_for_frozen():
    return adapts_as(train(language_model("qwen2"), target_modules=QV, bias="all"))
