"""Checkpoints that would give a wrong model, each with its code and a remedy that gives the right one."""

import argparse
import json
import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import peft
import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.advice.scenario import computes_as
from tests.support.common import (
    CASES,
    SIZES,
    edit_json,
    language_model,
    load_strictly,
    logits,
    on_gloo,
    randomize,
    read_json,
    save_dcp,
)
from tests.support.families import FAMILIES

BROKEN = {}
VOCABULARY = SIZES["vocab_size"]
ENCODER = {key: SIZES[key] for key in SIZES if key not in ("num_key_value_heads", "head_dim")}


class Broken(NamedTuple):
    """What a case gives once it has written `ckpt` and `base`."""

    code: str
    remedy: dict | None = None
    """The options that the message recommends. None where the values are lost."""
    judge: object = None
    options: dict | None = None
    takes_values: bool = False
    """Whether only reading the weights shows it."""


def broken(prepare):
    BROKEN[prepare.__name__] = prepare
    return prepare


def tokenizer(size=VOCABULARY, **options):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}, "w3"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "eos_token": "w2", "unk_token": "w3"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special | options)


def publish(model, folder="base", tokens=VOCABULARY):
    model.save_pretrained(folder)
    tokenizer(tokens).save_pretrained(folder)
    return model


def encoder(name, **changes):
    kind = getattr(transformers, name)
    return randomize(kind(kind.config_class(**ENCODER | changes)))


def without(model, part):
    return {name: tensor for name, tensor in model.state_dict().items() if part not in name}


def has_token(word, number):
    def judge():
        assert transformers.AutoTokenizer.from_pretrained("out").encode(word, add_special_tokens=False) == [number]

    return judge


def _frozen(model, part, **options):
    save_dcp(without(publish(model), part))
    return Broken("missing", {"fill_missing": True}, computes_as(model), options)


@broken
def a_missing_layer():
    return _frozen(language_model(), ".layers.1.")


@broken
def a_missing_layer_under_stored_names():
    return _frozen(language_model(), ".layers.1.", names="stored")


@broken
def a_missing_layer_of_a_type_that_the_table_lacks():
    sizes = {"num_hidden_layers": 8, "num_experts": 3, "mamba_d_state": 4, "use_mamba_kernels": False}
    return _frozen(language_model("jamba", **sizes), ".experts.")


@broken
def a_missing_buffer():
    sizes = {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
    return _frozen(language_model("glm4_moe", **sizes), "e_score_correction_bias")


@broken
def a_missing_layer_of_a_class_with_code_of_its_own():
    case = _frozen(language_model(), ".layers.1.")
    edit_json("base/config.json", auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})
    Path("base/own.py").touch()
    return case


@broken
def a_missing_layer_inside_the_selection():
    model = publish(language_model())
    state = {f"policy.{name}": tensor for name, tensor in without(model, ".layers.1.").items()}
    save_dcp(state | {f"ref.{name}": tensor for name, tensor in language_model(seed=1).state_dict().items()})
    options = {"include": "policy.*", "rename": r"^policy\.="}
    return Broken("missing", {"fill_missing": True}, computes_as(model), options)


def _trained_as(model, code, remedy):
    publish(language_model())
    publish(model, "right")
    save_dcp(model.state_dict())
    return Broken(code, remedy, computes_as(model))


@broken
def a_further_layer():
    return _trained_as(language_model(num_hidden_layers=3), "unexpected", {"set_config": "num_hidden_layers=3"})


@broken
def further_biases():
    return _trained_as(language_model(attention_bias=True), "unexpected", {"model": "right"})


@broken
def a_layer_that_the_base_has_and_the_runs_config_lacks():
    model = publish(language_model())
    save_dcp(model.state_dict())
    Path("ckpt/config.json").write_text(json.dumps(read_json("base/config.json") | {"num_hidden_layers": 1}))
    return Broken("unexpected", {"set_config": "num_hidden_layers=2"}, computes_as(model))


@broken
def a_stray_scale():
    model = publish(language_model())
    save_dcp(model.state_dict() | {"model.layers.0.mlp.up_proj.input_scale": torch.ones(())})
    return Broken("unexpected", {"exclude": "*.input_scale"}, computes_as(model))


@broken
def a_rename_away_from_the_model():
    save_dcp((model := publish(language_model())).state_dict())
    return Broken("names", {"rename": None}, computes_as(model), {"rename": r"^model\.=transformer."})


@broken
def another_size():
    return _trained_as(language_model(intermediate_size=8), "shape", {"set_config": "intermediate_size=8"})


def _in_fp8(model):
    state = model.state_dict()
    for name in [name for name in state if name.endswith("_proj.weight")]:
        state |= {name: state[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)}
    return state


@broken
def another_size_in_fp8():
    publish(language_model())
    edit_json("base/config.json", quantization_config={"quant_method": "fp8"})
    save_dcp(_in_fp8(language_model(intermediate_size=8)))
    return Broken("shape", {"set_config": "intermediate_size=8"}, lambda: None)


@broken
def codes_under_a_plain_config():
    save_dcp(_in_fp8(publish(language_model())))
    stated = {"quant_method": "fp8"}

    def judge():
        assert read_json("out/config.json")["quantization_config"] == stated

    return Broken("quantization", {"set_config": {"quantization_config": stated}}, judge)


@broken
def classes_with_the_same_tensors():
    sizes = {"cls_token_id": 1, "sep_token_id": 2}
    publish(encoder("ModernBertForMaskedLM", **sizes))
    save_dcp((model := encoder("ModernBertForTokenClassification", **sizes)).state_dict())
    return Broken("class", {"set_config": {"architectures": [type(model).__name__]}}, computes_as(model))


@broken
def a_classifier_without_its_pooler():
    save_dcp(without(model := publish(encoder("BertForSequenceClassification")), "pooler"))
    return Broken("class", {"fill_missing": True}, computes_as(model))


def _config_with(field, wrong, right):
    save_dcp((model := publish(language_model())).state_dict())
    edit_json("base/config.json", **{field: wrong})
    return Broken("config", {"set_config": {field: right}}, computes_as(model))


@broken
def an_unknown_activation():
    return _config_with("hidden_act", "swiglu", "silu")


@broken
def a_number_as_text():
    return _config_with("rms_norm_eps", "1e-06", 1e-6)


@broken
def padding_outside_the_vocabulary():
    return _config_with("pad_token_id", VOCABULARY, 0)


def _with_added_token(rows_before, rows_now):
    model = publish(language_model(vocab_size=rows_before))
    model.resize_token_embeddings(rows_now, mean_resizing=False)
    (trained := tokenizer()).add_tokens(["<tool>"])
    trained.save_pretrained("trained")
    save_dcp(model.state_dict())
    return Broken("vocabulary", {"tokenizer": "trained"}, has_token("<tool>", VOCABULARY))


@broken
def a_grown_vocabulary():
    return _with_added_token(VOCABULARY, VOCABULARY + 1)


@broken
def a_vocabulary_that_shrank_to_hold_an_added_token():
    return _with_added_token(64, VOCABULARY + 1)


@broken
def a_token_added_in_a_spare_row():
    case = _with_added_token(64, 64)
    Path("ckpt/added_tokens.json").write_text(json.dumps({"<tool>": VOCABULARY}))
    return case


@broken
def a_tokenizer_with_too_many_tokens():
    save_dcp((model := publish(language_model())).state_dict())
    tokenizer(VOCABULARY + 1).save_pretrained("other")
    return Broken("vocabulary", {"tokenizer": "base"}, computes_as(model), {"tokenizer": "other"})


@broken
def a_truncated_tokenizer():
    save_dcp(publish(language_model()).state_dict())
    tokenizer().save_pretrained("ckpt")
    os.truncate("ckpt/tokenizer.json", 200)
    return Broken("side-file", {"tokenizer": "base"}, has_token("w5", 5))


@broken
def a_link_to_a_private_file():
    save_dcp(publish(language_model()).state_dict())
    Path("netrc").write_text("password made-up")
    Path("base/chat_template.jinja").symlink_to("../netrc")
    return Broken("link")


@broken
def code_that_imports_a_lost_file():
    save_dcp(publish(language_model()).state_dict())
    edit_json("base/config.json", architectures=["Own"], auto_map={"AutoModel": "own.Own"})
    Path("base/own.py").write_text("from .layers import Own\n")
    Path(shutil.copytree("base", "whole"), "layers.py").write_text("class Own: ...\n")
    return Broken("missing-code", {"model": "whole"}, lambda: Path("out/layers.py").stat())


@broken
def an_adapter_for_other_weights():
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"], init_lora_weights="pissa")
    trained = peft.get_peft_model(publish(language_model()), config)
    save_dcp(trained.state_dict())
    return Broken("adapter-base", {"lora": "merge"}, computes_as(trained), {"lora": "adapter", "lora_alpha": 6}, True)


@broken
def a_template_that_trl_did_not_save():
    save_dcp((model := publish(language_model())).state_dict())
    torch.save(argparse.Namespace(chat_template_path="gone.jinja"), "ckpt/training_args.bin")
    Path("chat.jinja").write_text("{{ messages }}")
    return Broken("chat", {"chat_template": "chat.jinja"}, computes_as(model))


def _holding(value, dtype=torch.float32, name="model.layers.1.mlp.down_proj.weight"):
    state = publish(language_model()).to(dtype).state_dict()
    state[name].view(-1)[-1] = value
    save_dcp(state)
    return name


@broken
def nan():
    _holding(torch.nan, torch.bfloat16)
    return Broken("non-finite", takes_values=True)


@broken
def infinity_under_a_cast():
    _holding(-torch.inf, name="model.norm.weight")
    return Broken("non-finite", options={"dtype": "bf16"}, takes_values=True)


@broken
def nan_in_the_base_of_a_merge():
    model = language_model()
    model.model.norm.weight.data[0] = torch.nan
    trained = randomize(peft.get_peft_model(publish(model), peft.LoraConfig(r=2, target_modules=["q_proj"])))
    trained.save_pretrained("ckpt")
    return Broken("non-finite", options={"lora": "merge"}, takes_values=True)


@broken
def an_overflow():
    name = _holding(1e5)

    def judge():
        assert logits(load_strictly("out")).isfinite().all()

    return Broken("overflow", {"keep_fp32": name}, judge, {"dtype": "fp16"}, True)


@broken
def shards_of_zeros():
    shutil.copytree(CASES / "check-zeroed-shards/ckpt", "ckpt")
    shutil.copytree(CASES / "check-zeroed-shards/model", "base")
    tokenizer(read_json("base/config.json")["vocab_size"]).save_pretrained("base")
    return Broken("zero-shard", takes_values=True)


@broken
def only_rank_0s_rows():
    state = publish(language_model()).state_dict()
    state["model.layers.0.mlp.up_proj.weight"][6:] = 0
    Path("ckpt").mkdir()
    save_file(state, "ckpt/model.safetensors")
    return Broken("zero-shard", takes_values=True)


def _with_zeros(model, part, rows):
    state = publish(model).state_dict()
    for name in state:
        if part in name:
            state[name][rows] = 0
    save_dcp(state)
    return Broken("zero-shard", takes_values=True)


@broken
def only_rank_0s_tokens():
    return _with_zeros(language_model(), "embed_tokens", slice(10, None))


@broken
def only_rank_0s_part_of_a_norm():
    return _with_zeros(language_model(), "model.norm", slice(4, None))


@broken
def only_rank_0s_experts():
    return _with_zeros(FAMILIES["mixtral"](), ".experts.", slice(1, None))


@broken
def nothing_but_zeros():
    return _with_zeros(language_model(), "", slice(None))


def _zero_on_the_last_of_four_ranks(state, part):
    def save(rank):
        mesh = init_device_mesh("cpu", (4,))
        sharded = {name: distribute_tensor(tensor, mesh, [Shard(0)]) for name, tensor in state.items()}
        for name in sharded:
            if part in name and rank == 3:
                sharded[name].to_local().zero_()
        save_dcp(sharded)

    on_gloo(4, save)


@broken
def zeros_in_place_of_the_last_ranks_tokens():
    _zero_on_the_last_of_four_ranks(publish(language_model()).state_dict(), "lm_head")
    return Broken("zero-shard", takes_values=True)


@broken
def zeros_in_place_of_a_ranks_lora():
    adapted = peft.get_peft_model(publish(language_model()), peft.LoraConfig(r=8, init_lora_weights=False))
    _zero_on_the_last_of_four_ranks(adapted.state_dict(), "lora_A")
    return Broken("zero-shard", options={"lora_alpha": 8}, takes_values=True)


@broken
def an_ordinary_layer_where_the_prediction_layer_would_be():
    model = FAMILIES["deepseek_v3"]()
    publish(model)
    depth = model.config.num_hidden_layers
    edit_json("base/config.json", num_hidden_layers=depth - 1, num_nextn_predict_layers=1)
    os.remove("base/model.safetensors")
    save_dcp(model.state_dict())
    return Broken("unexpected", {"set_config": {"num_hidden_layers": depth}}, computes_as(model))


@broken
def no_head_under_a_config_that_names_no_class():
    model = publish(language_model())
    save_dcp(without(model, "lm_head"))
    edit_json(shutil.copy("base/config.json", "ckpt"), architectures=None)
    return Broken("missing", {"fill_missing": True}, lambda: load_strictly("out"))


@broken
def tokenizer_settings_without_a_vocabulary():
    save_dcp(publish(language_model()).state_dict())
    tokenizer().save_pretrained("whole")
    os.remove("base/tokenizer.json")
    return Broken("side-file", {"tokenizer": "whole"}, has_token("w5", 5))


@broken
def shards_that_summon_full_params_overwrote():
    model, world = publish(language_model()), 4
    for layer in model.model.layers:
        flat = torch.nn.utils.parameters_to_vector(layer.parameters()).detach()
        for rank, shard in list(enumerate(flat.chunk(world)))[1:]:
            copied = shard.chunk(world)[rank].clone()
            shard[: len(copied)] = copied
        torch.nn.utils.vector_to_parameters(flat, layer.parameters())
    save_dcp({name: tensor.clone() for name, tensor in model.state_dict().items()})
    return Broken("summon-full-params", takes_values=True)


@broken
def data_that_is_newer_than_its_metadata():
    save_dcp(publish(language_model()).state_dict())
    os.utime("ckpt/.metadata", (time.time() - 7200,) * 2)
    return Broken("mixed-saves")


@broken
def metadata_of_a_save_that_died():
    save_dcp(publish(language_model()).state_dict())
    shutil.copy("ckpt/.metadata", "ckpt/.metadata.tmp")
    return Broken("mixed-saves")


@broken
def a_flat_order_from_the_bases_stamp():
    model = publish(language_model("gemma2"))
    edit_json("base/config.json", transformers_version="4.46.3")
    save_dcp({"_flat_param": torch.nn.utils.parameters_to_vector(model.parameters()).detach()})
    tensors = [{"name": name, "shape": list(parameter.shape)} for name, parameter in model.named_parameters()]
    Path("layout.json").write_text(json.dumps({"version": 1, "tensors": tensors}))
    return Broken("flat-order", {"layout": "layout.json"}, computes_as(model))
