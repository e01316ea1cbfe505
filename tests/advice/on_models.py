"""Advice on configs, names and tokenizers."""

import json
import os
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import fsdpconv
from tests.advice.scenario import (
    TOKENIZER,
    advises,
    computes_as,
    config_like,
    holds,
    stored,
    succeeds,
    with_tokenizer,
)
from tests.support.common import (
    FIXTURES,
    edit_json,
    language_model,
    randomize,
    read_folder,
    read_json,
    save_config,
)
from tests.support.families import FAMILIES

BARE, WITH_BASE, WITH_WRONG = (f"to-safetensors ckpt out{rest}" for rest in ("", " --model base", " --model wrong"))
TRAINERS = FIXTURES / "trainers"


def llama(kind="llama", **changes):
    (model := language_model(kind, **changes)).save_pretrained("base")
    return model


def in_checkpoint(model):
    stored(model.state_dict())
    return computes_as(model)


@advises(("Name the base model with --model", "Name a folder or Hub id that has one"), BARE, "--model base")
def no_config():
    model = llama()
    with_tokenizer("base")
    return in_checkpoint(model)


@advises("No tokenizer was found", WITH_BASE, f"--tokenizer {TOKENIZER}")
def no_tokenizer():
    in_checkpoint(llama())
    return lambda: transformers.AutoTokenizer.from_pretrained("out")("every")


@advises("Name the trained tokenizer with", WITH_BASE, f"--tokenizer {TOKENIZER}")
def tokenizer_without_vocabulary():
    judge = in_checkpoint(llama())
    with_tokenizer("base")
    Path("ckpt/added_tokens.json").write_text('{"<tool>": 36}')
    return judge


@advises("names its base: pass --model", BARE, "--model me/base")
def base_in_a_model_card():
    judge = in_checkpoint(llama())
    os.renames("base", "me/base")
    Path("ckpt/README.md").write_text("---\nbase_model: me/base\n---\n")
    return judge


@advises("has no config.json to change", f"{BARE} --set-config use_cache=false", "--model base")
def nothing_to_set():
    return in_checkpoint(llama())


@advises("If the config is another model's", WITH_WRONG, "--model base", "--set-config intermediate_size=24")
def another_models_config():
    judge = in_checkpoint(llama())
    config_like("base", intermediate_size=8)
    return judge


@advises("If the config is wrong", WITH_WRONG, "--model base", "--set-config hidden_size=16")
def another_config_of_an_unknown_model():
    judge = stored(llama().state_dict())
    config_like("base", model_type="mine", architectures=["Mine"], hidden_size=8)
    return judge


@advises("If they were frozen and not saved", WITH_BASE, "--fill-missing")
def frozen_tensors():
    model = llama()
    stored({name: tensor for name, tensor in model.state_dict().items() if ".1." not in name})
    return computes_as(model)


@advises("match the names with --rename, leave", WITH_BASE, "--rename ffn=mlp", "--names stored")
def other_names():
    model = llama()
    return computes_as(model), stored({name.replace("mlp", "ffn"): t for name, t in model.state_dict().items()})


@advises("Those may be the trained ones", f"{WITH_BASE} --fill-missing", "--rename ffn=mlp", "--exclude *ffn*")
def other_names_are_not_filled_in():
    return other_names()[0]


@advises("and the trained weights are not", f"{WITH_WRONG} --fill-missing", "--model base")
def quantized_base():
    judge, state = frozen_tensors(), read_folder("base")
    name = "model.layers.1.mlp.up_proj.weight"
    config_like("base", quantization_config={"quant_method": "fbgemm_fp8"})
    save_file(
        state | {name: state[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)},
        "wrong/model.safetensors",
    )
    return judge


@advises("holds a model under", WITH_BASE, "--include policy.*", "--names stored")
def two_models():
    model = llama()
    return computes_as(model), stored(
        torch.nn.ModuleDict({"ref": language_model(seed=1), "policy": model}).state_dict()
    )


@advises("Leave out --names stored", f"{WITH_BASE} --names stored", "--names hub")
def a_prefix_is_kept():
    stored(torch.nn.ModuleDict({"net": (model := llama())}).state_dict())
    return computes_as(model)


@advises("The experts are fused", BARE, "--model base")
def fused_experts():
    (model := FAMILIES["qwen3_moe"]()).save_pretrained("base")
    stored(model.state_dict())
    return holds(read_folder("base"))


@advises("and cannot follow it", WITH_BASE, "--names stored")
def scales_of_fused_experts():
    (model := FAMILIES["qwen3_moe"]()).save_pretrained("base")
    edit_json("base/config.json", quantization_config={"quant_method": "fp8"})
    state, name = model.state_dict(), "model.layers.0.mlp.experts.gate_up_proj"
    return stored(
        state | {name: state[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(len(state[name]), 1, 1)}
    )


@advises(
    ("No tensor holds the names of the labels", "The config has no pad_token_id"),
    WITH_BASE,
    """--set-config pad_token_id=0 --set-config 'id2label={"0": "reward"}'""",
)
def reward_model():
    llama(pad_token_id=None)
    return in_checkpoint(
        transformers.LlamaForSequenceClassification.from_pretrained("base", num_labels=1, pad_token_id=0)
    )


@advises("Correct it with --set-config pad_token_id", WITH_WRONG, "--set-config pad_token_id=0")
def padding_beyond_the_vocabulary():
    judge = in_checkpoint(llama())
    config_like("base", vocab_size=99, pad_token_id=98)
    return judge


def with_own_code(folder):
    config_like("base", folder, architectures=["Mine"], auto_map={"AutoModelForCausalLM": "mine.Mine"})
    Path(folder, "mine.py").write_text(
        "from transformers import LlamaForCausalLM\nclass Mine(LlamaForCausalLM): pass\n"
    )


@advises("Give --model a folder or Hub id that has it", BARE, "--model code")
def absent_code():
    judge = stored(llama().state_dict())
    with_own_code("code")
    shutil.copy("code/config.json", "ckpt")
    return lambda: judge() or Path("out/mine.py").stat()


@advises("which --trust-remote-code would run", WITH_WRONG, "--trust-remote-code")
def code_that_was_not_run():
    judge = stored(llama().state_dict())
    with_own_code("wrong")
    return judge


@advises("--keep-fp32 for them", f"{BARE} --dtype fp16", "--dtype bf16", "--keep-fp32 w.*")
def overflow():
    judge = stored(state := {"w.weight": torch.full((2, 2), 1e6)})
    return holds({"w.weight": state["w.weight"].bfloat16()}), judge


def saved_by(trainer):
    shutil.copytree(TRAINERS / trainer, "base")
    saved = torch.load("base/saved.pt")

    def judge():
        model = transformers.AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
        found = model(torch.arange(3, 15)[None] * 7 % 37).logits[0, -3:]
        torch.testing.assert_close(found, torch.tensor(saved["logits"]), atol=2e-4, rtol=0)

    return saved["model"], judge


@advises("under which transformers would load random weights", BARE, "--model base")
def a_trainers_names():
    state, judge = saved_by("meta-llama")
    stored(state)
    return judge


@advises("which are mapped to", WITH_WRONG, "--model base", "--names stored")
def an_unmapped_type():
    state, judge = saved_by("meta-llama")
    config_like("base", model_type="gemma2", architectures=["Gemma2ForCausalLM"])
    return judge, stored(state)


@advises("which contradicts config.json", WITH_WRONG, "--model base", "--names stored")
def other_heads():
    state, judge = saved_by("meta-llama")
    config_like("base", head_dim=2)
    return judge, stored(state)


@advises("has no counterpart in", WITH_BASE, "--exclude extra.*", "--names stored")
def an_unknown_tensor():
    state, judge = saved_by("meta-llama")
    return judge, stored(state | {"extra.weight": torch.ones(2, 2)})


@advises("If they were frozen", WITH_BASE, "--fill-missing")
def a_frozen_head():
    state, judge = saved_by("meta-llama")
    stored(state, "whole")
    fsdpconv.convert("whole", "published", model="base")
    shutil.copytree("published", "base", dirs_exist_ok=True)
    stored({name: tensor for name, tensor in state.items() if name != "output.weight"})
    return judge


@advises("If the head was tied", WITH_BASE, "--set-config tie_word_embeddings=true")
def a_tied_head():
    model = llama(tie_word_embeddings=True)
    edit_json("base/config.json", tie_word_embeddings=False)
    stored({name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"})
    return computes_as(model)


@advises("The run's blocks are of the kind", WITH_WRONG, "--model base")
def norms_in_other_places():
    state, judge = saved_by("olmo-core-olmo2")
    stored(state)
    Path("ckpt/config.json").write_text(json.dumps({"model": {"block": {"name": "reordered_norm"}}}))
    config_like("base", model_type="qwen3", architectures=["Qwen3ForCausalLM"])
    return judge


@advises("which transformers' model does not have", WITH_BASE, "--names stored")
def a_setting_without_a_field():
    state, _ = saved_by("olmo-core-olmo2")
    judge = stored(state)
    Path("ckpt/config.json").write_text(json.dumps({"model": {"embed_scale": 4, "block": {"name": "reordered_norm"}}}))
    return judge


@advises(
    ("Cut the vocabulary's padding", "nanoGPT uses the exact GELU"),
    WITH_WRONG,
    "--set-config vocab_size=64 --set-config activation_function=gelu",
)
def nanogpt_with_added_tokens():
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, activation_function="gelu")
    save_config(model := randomize(transformers.GPT2LMHeadModel(config)))
    config_like("base", vocab_size=37, activation_function=None)
    stored({name: t.t().contiguous() if ".c_" in name else t for name, t in model.state_dict().items()})
    return computes_as(model)


@advises("no config.json of transformers", "check ckpt --run", f"--model {TOKENIZER}")
def nothing_to_run():
    shutil.copytree(FIXTURES / "example/checkpoint-100", "ckpt")
    return succeeds


@advises("no tokenizer was found; name one", "check ckpt --run --model wrong", f"--tokenizer {TOKENIZER}")
def nothing_to_run_on():
    config_like(TOKENIZER)
    return nothing_to_run()


@advises("the tokenizer has tokens that the model lacks", "check ckpt --run --model wrong", f"--tokenizer {TOKENIZER}")
def another_tokenizer():
    judge = nothing_to_run_on()
    with_tokenizer("wrong")
    fields = read_json("wrong/tokenizer.json")
    fields["model"]["vocab"]["the"] = 999
    Path("wrong/tokenizer.json").write_text(json.dumps(fields))
    return judge


@advises("The weights of --model would tell which", "check base --run", "--model base")
def an_untrained_model():
    llama()
    with_tokenizer("base")
    return succeeds


@advises(
    "Check --model and --trainer", "check ckpt --text text --model base --trainer gpt-fast", "--trainer torchtitan"
)
def rows_in_another_order():
    """The example model, with its q, k and v as torchtitan fuses them."""
    fsdpconv.convert(FIXTURES / "example/checkpoint-100", "base", model=TOKENIZER)
    Path("text").write_text("every shard is back in its place")
    config, state = transformers.AutoConfig.from_pretrained("base"), read_folder("base")
    for layer in range(config.num_hidden_layers):
        q, k, v = (state.pop(f"model.layers.{layer}.self_attn.{x}_proj.weight") for x in "qkv")
        q, k = (each.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2) for each in (q, k))
        groups = [each.unflatten(0, (config.num_key_value_heads, -1)) for each in (q, k, v)]
        state[f"layers.{layer}.attention.wqkv.weight"] = torch.cat(groups, 1).flatten(0, 1)
    names = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn.o_proj": "attention.wo"}
    names |= {"mlp.gate_proj": "feed_forward.w1", "mlp.up_proj": "feed_forward.w3", "mlp.down_proj": "feed_forward.w2"}
    for old, new in (names | {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}).items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    stored(state)
    return succeeds
