"""Each trainer's names, against the logits that the trainer's own model computed."""

import argparse
import json
import math
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import fsdpconv
from tests.support import zoo
from tests.support.common import (
    CASES,
    FIXTURES,
    assert_matches_case,
    assert_same,
    edit_json,
    load_strictly,
    logits,
    randomize,
    read_folder,
    read_json,
    real_warnings,
    save_config,
    save_dcp,
)

TRAINERS = FIXTURES / "trainers"
IDS = torch.arange(3, 15)[None] * 7 % 37
META = TRAINERS / "meta-llama"


def state_of(folder):
    return torch.load(folder / "saved.pt")["model"]


def assert_computes_as(folder, source="ckpt", **options):
    result = fsdpconv.convert(source, "out", model=folder, dtype="fp32", overwrite=True, **options)
    assert real_warnings(result) == [] and "opens this, with every" in result.verdict
    with torch.no_grad():
        found = load_strictly("out").eval()(IDS).logits[0, -3:]
    torch.testing.assert_close(found, torch.tensor(torch.load(folder / "saved.pt")["logits"]), atol=2e-4, rtol=0)


@pytest.mark.parametrize("fixture", sorted(path.name for path in TRAINERS.iterdir()))
def test_the_result_computes_what_the_trainers_model_did(fixture):
    save_dcp({"model": state_of(TRAINERS / fixture)})
    assert_computes_as(TRAINERS / fixture)
    assert fixture.startswith(fsdpconv.inspect("ckpt").trainer.lower())


def test_behind_a_wrappers_prefix():
    folder = TRAINERS / "torchtune-llama"
    save_dcp({"state_dict": {f"net.{name}": tensor for name, tensor in state_of(folder).items()}})
    assert_computes_as(folder)


def test_without_a_config_the_names_stay_and_a_warning_names_the_option():
    state = state_of(TRAINERS / "olmo-core-olmo2")
    save_dcp(state)
    assert re.search("OLMo-core.*--model", fsdpconv.convert("ckpt", "out").warnings[0])
    assert_same(read_folder("out"), state)


def test_olmo_cores_own_config_tells_where_its_norms_are():
    save_dcp({"model": state_of(TRAINERS / "olmo-core-llama")}, "step1/model_and_optim")
    Path("step1/config.json").write_text(json.dumps({"model": {"block": {"name": "reordered_norm"}}}))
    with pytest.raises(fsdpconv.DamagedError, match="reordered_norm"):
        fsdpconv.convert("step1", "out", model=TRAINERS / "olmo-core-llama")


def test_litgpts_old_order_of_rows():
    folder, state = TRAINERS / "litgpt-qwen2", {}
    for name, tensor in state_of(folder).items():
        if ".qkv." in name:
            tensor = torch.cat([part.unflatten(0, (2, -1)) for part in tensor.split([16, 8, 8])], 1).flatten(0, 1)
        state[name.replace(".qkv.", ".attn.")] = tensor
    save_dcp(state)
    assert_computes_as(folder)


def fused(order):
    state = state_of(META)
    for layer in range(2):
        parts = [state.pop(f"layers.{layer}.attention.w{letter}.weight") for letter in "qkv"]
        grouped = torch.cat([part.unflatten(0, (2, -1)) for part in parts], 1).flatten(0, 1)
        state[f"layers.{layer}.attention.wqkv.weight"] = grouped if order == "torchtitan" else torch.cat(parts)
    return state


@pytest.mark.parametrize("trainer", ["gpt-fast", "torchtitan"])
def test_two_orders_under_one_name_need_evidence_or_the_option(trainer):
    save_dcp(fused(trainer))
    with pytest.raises(fsdpconv.AmbiguousError, match=f"--trainer {trainer}"):
        fsdpconv.convert("ckpt", "out", model=META)
    assert_computes_as(META, trainer=trainer)
    if trainer == "gpt-fast":
        torch.save(fused(trainer), source := "model.pth")
    else:
        save_dcp(fused(trainer) | {"train_state": {"step": 1}}, source := "step-1")
    assert_computes_as(META, source)


def test_linguas_tied_head():
    state = state_of(META)
    state["output.tied_module.weight"] = state.pop("output.weight")
    save_dcp({"model": state})
    assert_computes_as(META)


@pytest.mark.parametrize("embedding_axis", [0, 1])
def test_metas_tensor_parallel_files(embedding_axis):
    Path("ckpt").mkdir()
    for rank in range(2):
        slices = {}
        for name, tensor in state_of(META).items():
            axis = embedding_axis if "embed" in name else int(name.endswith(("wo.weight", "w2.weight")))
            slices[name] = tensor.chunk(2, axis)[rank].clone() if tensor.ndim == 2 else tensor
        torch.save(slices | {"rope.freqs": torch.ones(2)}, f"ckpt/consolidated.0{rank}.pth")
    assert_computes_as(META)


def test_an_average_that_is_kept_as_optimizer_state():
    state = state_of(META)
    average = {f"state.{name}.ema_params": tensor for name, tensor in state.items()}
    save_dcp({name: tensor * 2 for name, tensor in state.items()} | {"ema_optimizer": average})
    assert_computes_as(META, key="ema_optimizer")


@pytest.mark.parametrize("has_biases", [False, True])
def test_nanogpt(has_biases):
    """Its tensors are made as its from_pretrained makes them, from GPT-2's."""
    config = transformers.GPT2Config(vocab_size=37, n_embd=16, n_layer=2, n_head=2, n_positions=16)
    model, state = randomize(transformers.GPT2LMHeadModel(config)), {}
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") and not has_biases:
            tensor.zero_()
        elif "wte" in name or "lm_head" in name:
            state[f"_orig_mod.{name}"] = torch.nn.functional.pad(tensor, (0, 0, 0, 27))
        else:
            state[f"_orig_mod.{name}"] = tensor.t().contiguous() if ".c_" in name else tensor
    save_config(model)
    torch.save({"model": state, "model_args": {}, "best_val_loss": 1.0}, "ckpt.pt")
    assert real_warnings(fsdpconv.convert("ckpt.pt", "out", model="base")) == []
    torch.testing.assert_close(logits(load_strictly("out")), logits(model))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (
            {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
            fsdpconv.DamagedError,
            "num_attention_heads=8",
        ),
        ({"model_type": "olmo2"}, fsdpconv.UnsupportedError, "not to 'olmo2'"),
    ],
)
def test_megatron_under_a_config_whose_shapes_fit_and_values_would_not(changes, error, words, copy_case):
    copy_case("megatron-llama-tp2-pp2")
    edit_json("model/config.json", **changes)
    with pytest.raises(error, match=words):
        fsdpconv.convert("ckpt", "out", model="model")
    assert fsdpconv.convert("ckpt", "out", model="model", names="stored").complete


@pytest.mark.parametrize(
    "setting", [{"rotary_interleaved": True}, {"apply_layernorm_1p": True}, {"rotary_base": 500}], ids=str
)
def test_megatrons_stored_arguments(setting, copy_case):
    copy_case("megatron-llama-v0.12")
    torch.save({"args": argparse.Namespace(**setting)}, "ckpt/iter_0000010/common.pt")
    with pytest.raises(fsdpconv.Error, match=next(iter(setting))) as refusal:
        fsdpconv.convert("ckpt", "out", model="model")
    if advice := re.search(r"--set-config (\S+)\.$", str(refusal.value)):
        fsdpconv.convert("ckpt", "out", model="model", set_config=advice[1])
        assert transformers.AutoConfig.from_pretrained("out").rope_parameters["rope_theta"] == 500


def test_a_megatron_key_that_is_not_known_is_refused_by_name():
    case = CASES / "megatron-mixtral-ep2"
    state = fsdpconv.load_state_dict(case / "ckpt")
    save_dcp(state | {"mtp.layers.0.eh_proj.weight": torch.ones(2, 2)})
    with pytest.raises(fsdpconv.UnsupportedError, match=r"mtp\.layers\.0"):
        fsdpconv.convert("ckpt", "out", model=case / "model")
    fsdpconv.convert("ckpt", "out", model=case / "model", exclude="mtp.*")
    assert read_folder("out").keys() == read_json(case / "case.json")["tensors"].keys()


def follow_advice(source, model):
    """Convert, adding each --set-config that a refusal asks for."""
    settings = []
    for _ in range(8):
        try:
            return fsdpconv.convert(source, "out", model=model, set_config=settings), settings
        except fsdpconv.DamagedError as error:
            settings += shlex.split(re.search(r"--set-config (.+?)\.( To go on|$)", str(error))[1])
    raise AssertionError(f"still refused with {settings}")


MIXTURE = {"num_experts": 4}


@pytest.mark.parametrize(
    ("case", "arguments", "field", "value"),
    [
        ("qwen2-moe-shared", MIXTURE | {"moe_router_pre_softmax": False}, "norm_topk_prob", True),
        ("deepseek-v3", MIXTURE | {"moe_router_topk_scaling_factor": None}, "routed_scaling_factor", 1.0),
        ("deepseek-v3", MIXTURE | {"moe_router_num_groups": 4, "moe_router_group_topk": 3}, "topk_group", 3),
        ("mixtral-ep2", {"window_size": (3, 0)}, "sliding_window", 4),
        ("mixtral-ep2", {"swiglu": False}, "hidden_act", "gelu"),
        ("mixtral-ep2", {"rotary_seq_len_interpolation_factor": 4.0}, "rope_parameters", "linear"),
        ("mixtral-ep2", {"use_rope_scaling": True}, "rope_parameters", "llama3"),
        ("mixtral-ep2", MIXTURE | {"moe_router_pre_softmax": True}, None, None),
        ("mixtral-ep2", MIXTURE | {"moe_router_score_function": "sigmoid"}, None, None),
        ("mixtral-ep2", {"softmax_scale": 0.1}, None, None),
        ("qwen2-moe-shared", {"window_size": (3, 0)}, None, None),
    ],
)
def test_megatrons_router_window_and_scaling(case, arguments, field, value):
    folder = CASES / f"megatron-{case}"
    save_dcp(fsdpconv.load_state_dict(folder / "ckpt"))
    torch.save({"args": argparse.Namespace(**arguments)}, "ckpt/common.pt")
    if field is None:
        with pytest.raises(fsdpconv.UnsupportedError, match=list(arguments)[-1]):
            fsdpconv.convert("ckpt", "out", model=folder / "model")
        return
    assert follow_advice("ckpt", folder / "model")[1]
    found = getattr(load_strictly("out").config, field)
    assert (found["rope_type"] if field == "rope_parameters" else found) == value


@pytest.mark.parametrize(
    ("fixture", "name", "text"),
    [
        ("meta-llama", "params.json", '{"rope_theta": 777}'),
        ("meta-llama", "params.json", '{"model": {"rope_theta": 777}}'),
        ("litgpt-qwen2", "model_config.yaml", "name: tiny\nrope_base: 777\n"),
        ("olmo-core-llama", "config.json", '{"model": {"block": {"a": {"attention": {"rope": {"theta": 777}}}}}}'),
    ],
)
def test_other_trainers_settings_against_a_config_that_leaves_the_field_to_its_default(fixture, name, text):
    save_dcp({"model": state_of(TRAINERS / fixture)})
    Path("ckpt", name).write_text(text)
    config = read_json(TRAINERS / fixture / "config.json")
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps({key: config[key] for key in config if "rope" not in key}))
    follow_advice("ckpt", "base")
    assert load_strictly("out").config.rope_parameters["rope_theta"] == 777


@pytest.mark.parametrize(
    "fixture", ["litgpt-llama-scaled", "litgpt-mistral-window", "litgpt-gemma3_text-local", "olmo-core-olmo3-yarn"]
)
def test_stored_rope_and_windows_are_held_against_the_config(fixture):
    folder = TRAINERS / fixture
    save_dcp({"model": state_of(folder)})
    shutil.copy(
        next(path for path in (folder / "model_config.yaml", folder / "step/config.json") if path.exists()), "ckpt"
    )
    assert_computes_as(folder)

    # The family's usual settings, in place of the run's.
    usual = {
        name: value
        for name, value in read_json(folder / "config.json").items()
        if not re.search("rope|window|_types", name)
    }
    Path("usual").mkdir()
    Path("usual/config.json").write_text(json.dumps(usual))
    shutil.copy(folder / "saved.pt", "usual")
    shutil.rmtree("out")
    settings = follow_advice("ckpt", "usual")[1]
    assert settings
    assert_computes_as(Path("usual"), set_config=settings)


YARN = {"rotary_scaling_factor": 40.0, "rope_type": "yarn", "multi_latent_attention": True}


@pytest.mark.parametrize(
    "arguments",
    [
        YARN,
        YARN | {"rope_type": None, "mscale": 1.0, "mscale_all_dim": 1.0},
        YARN | {"mscale": 0.707, "mscale_all_dim": 0.0},
        YARN | {"mscale_all_dim": 1.0, "beta_fast": 16},
        YARN | {"mscale_all_dim": 1.0, "original_max_position_embeddings": 64},
        YARN | {"rope_type": "rope"},
    ],
)
def test_megatrons_latent_attention_gets_the_scales_that_it_ran_with(arguments):
    folder = CASES / "megatron-deepseek-v3"
    save_dcp(fsdpconv.load_state_dict(folder / "ckpt"))
    torch.save({"args": argparse.Namespace(**arguments)}, "ckpt/common.pt")
    shutil.copytree(folder / "model", "base")
    published = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
    edit_json("base/config.json", rope_parameters=published | {"mscale": 1.0, "mscale_all_dim": 1.0})
    is_as_published = arguments["rope_type"] is None
    assert bool(follow_advice("ckpt", "base")[1]) != is_as_published

    # As megatron/core/transformer/multi_latent_attention.py computes them.
    model, is_yarn = load_strictly("out").model, arguments["rope_type"] != "rope"
    on_rope, on_all = (0.1 * arguments.get(*each) * math.log(40) + 1 for each in (("mscale", 1), ("mscale_all_dim", 0)))
    attention = model.layers[0].self_attn
    assert attention.scaling == pytest.approx(on_all**2 / attention.qk_head_dim**0.5)
    assert model.rotary_emb.attention_scaling == pytest.approx(on_rope / on_all if is_yarn else 1)
    for name, default in (("beta_fast", 32), ("original_max_position_embeddings", 4096)) if is_yarn else ():
        assert model.config.rope_parameters.get(name, default) == arguments.get(name, default)


def test_megatrons_scaled_softmax_without_yarn_is_refused():
    folder = CASES / "megatron-deepseek-v3"
    save_dcp(fsdpconv.load_state_dict(folder / "ckpt"))
    torch.save({"args": argparse.Namespace(**YARN | {"rope_type": "rope", "mscale_all_dim": 1.0})}, "ckpt/common.pt")
    with pytest.raises(fsdpconv.UnsupportedError, match="mscale_all_dim"):
        fsdpconv.convert("ckpt", "out", model=folder / "model")


def test_kimi_k2_has_deepseeks_names(copy_case):
    copy_case("megatron-deepseek-v3")
    edit_json(
        "model/config.json", model_type="kimi_k2", auto_map={"AutoModelForCausalLM": "modeling.DeepseekV3ForCausalLM"}
    )
    Path("model/modeling.py").write_text("")
    fsdpconv.convert("ckpt", "out", model="model")
    assert_matches_case("out", "megatron-deepseek-v3")


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [({"use_qk_norm": True}, "use_qk_norm=false"), ({"no_rope_layers": [1, 0]}, r"no_rope_layers=\[0, ?1\]")],
)
def test_torchtitans_llama_4_lacks_what_the_published_one_computes(changes, remedy, copy_case):
    copy_case("torchtitan-llama4-0.2")
    edit_json("model/config.json", **changes)
    with pytest.raises(fsdpconv.Error, match=remedy):
        fsdpconv.convert("ckpt", "out", model="model")


def test_fsdp_dtensor_with_a_gate_that_goes_rank_by_rank(copy_case):
    copy_case("megatron-qwen3-verl")
    settings = {"ckpt_format": "fsdp_dtensor", "tensor_model_parallel_size": 2}
    Path("ckpt/global_step_10/actor/transformer_config.json").write_text(json.dumps(settings))
    with pytest.raises(fsdpconv.UnsupportedError, match="torch_dist format"):
        fsdpconv.convert("ckpt", "out")


def test_a_model_that_is_published_under_a_trainers_names_needs_no_base():
    zoo.small_model("ErgoForCausalLM").save_pretrained("base")
    assert fsdpconv.convert("base", "out").loads
    assert_same(read_folder("out"), read_folder("base"))
