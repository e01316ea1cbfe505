"""Each way in which a checkpoint can stand to its model, and the advice that goes with it."""

import json
import shlex
from pathlib import Path

import pytest
import torch
import transformers

import fsdpconv
from fsdpconv.matching import table
from tests.support.common import (
    assert_same,
    edit_json,
    language_model,
    load_strictly,
    logits,
    read_folder,
    read_json,
    real_warnings,
    save_config,
    save_dcp,
    snapshot,
)
from tests.support.families import FAMILIES, publish
from tests.support.zoo import small_model


@pytest.fixture
def model():
    model = language_model()
    save_config(model)
    return model


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def test_a_conversion_ends_with_the_summary_that_inspect_and_check_give(model, cli):
    save_dcp(model.state_dict())
    verdict = "LlamaForCausalLM opens this, with every name and shape checked by the built-in table."
    assert " ".join(cli("to-safetensors", "ckpt", "out", "--model", "base").out.split()).endswith(verdict)
    for command in ("inspect", "check"):
        assert json.loads(cli(command, "ckpt", "--model", "base", "--json").out)["verdict"] == verdict
    assert fsdpconv.convert("ckpt", "bare").verdict.startswith("Not checked")


@pytest.mark.parametrize("prefix", ["model.", "backbone.", "module.policy.model."])
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "LlamaForCausalLM", "OlmoeForCausalLM", "BertModel"])
def test_a_wrappers_prefix_is_removed(name, prefix):
    model = small_model(name)
    model.save_pretrained("base")
    save_dcp({"state_dict": prefixed(prefix, model.state_dict())})
    result = fsdpconv.convert("ckpt", "out", model="base")
    assert_same(read_folder("out"), read_folder("base"))
    assert not real_warnings(result) and read_json("out/config.json")["architectures"] == [name]


def test_tensors_outside_the_prefix_are_kept_and_named(model):
    save_dcp(prefixed("net.", model.state_dict()) | {"loss.weight": torch.ones(3)})
    (warning,) = real_warnings(fsdpconv.convert("ckpt", "out", model="base"))
    assert "loss.weight" in warning and "'net.'" in warning
    assert_same(read_folder("out"), model.state_dict() | {"loss.weight": torch.ones(3)})


def test_a_bare_model_beside_its_head_gets_the_prefix(model):
    save_dcp(prefixed("backbone.", model.model.state_dict()) | {"lm_head.weight": model.lm_head.weight.detach()})
    fsdpconv.convert("ckpt", "out", model="base")
    assert torch.equal(logits(load_strictly("out")), logits(model))


def test_two_whole_models_are_refused_and_the_advice_chooses_one(model, cli):
    other = language_model(seed=1)
    save_dcp(prefixed("policy.", model.state_dict()) | prefixed("reference.", other.state_dict()))
    said = " ".join(cli("to-safetensors", "ckpt", "out", "--model", "base", status=1).err.split())
    assert "--include 'policy.*'" in said
    cli("to-safetensors", "ckpt", "out", "--model", "base", "--include", "policy.*")
    assert torch.equal(logits(load_strictly("out")), logits(model))


def test_absent_layers_that_are_allowed_are_warned_of_and_can_be_filled_in(model):
    model.save_pretrained("base")
    save_dcp({name: tensor for name, tensor in model.state_dict().items() if ".layers.1." not in name})
    result = fsdpconv.convert("ckpt", "partial", model="base", allow="missing")
    (warning,) = real_warnings(result)
    assert "model.layers.1." in warning and "--fill-missing" in warning and "9 random tensors" in result.verdict
    assert not real_warnings(fsdpconv.convert("ckpt", "out", model="base", fill_missing=True))
    assert_same(read_folder("out"), model.state_dict())


@pytest.mark.parametrize("fill_missing", [False, True])
def test_other_names_are_refused_until_they_are_matched(model, fill_missing):
    language_model(seed=1).save_pretrained("base")
    save_dcp({name.replace("self_attn", "attention"): tensor for name, tensor in model.state_dict().items()})
    with pytest.raises(fsdpconv.Error, match=r"self_attn.*attention.*--rename"):
        fsdpconv.convert("ckpt", "out", model="base", fill_missing=fill_missing)
    assert not Path("out").exists()
    fsdpconv.convert("ckpt", "out", model="base", fill_missing=fill_missing, rename=r"\.attention\.=.self_attn.")
    assert_same(read_folder("out"), model.state_dict())


def test_stored_names_turn_the_refusal_into_a_warning(model):
    save_dcp(state := {name.replace("mlp", "ffn"): tensor for name, tensor in model.state_dict().items()})
    result = fsdpconv.convert("ckpt", "out", model="base", names="stored")
    assert "random weights" in real_warnings(result)[0] and "does not open" in result.verdict
    assert_same(read_folder("out"), state)


def test_a_transposed_tensor_is_refused(model):
    name = "model.layers.1.mlp.up_proj.weight"
    save_dcp(model.state_dict() | {name: model.state_dict()[name].T.contiguous()})
    with pytest.raises(fsdpconv.DamagedError, match=rf"{name} has the shape \[16, 24\].*transpose"):
        fsdpconv.convert("ckpt", "out", model="base")
    assert not fsdpconv.check("ckpt", model="base").ok


def test_bookkeeping_is_dropped_without_a_warning(model):
    save_dcp(model.state_dict() | {"model.norm._extra_state": torch.zeros(4, dtype=torch.uint8)})
    assert not real_warnings(fsdpconv.convert("ckpt", "out", model="base"))
    assert_same(read_folder("out"), model.state_dict())


@pytest.mark.parametrize("family", ["llava", "mixtral"])
def test_a_type_that_is_newer_than_the_table_is_built(family, monkeypatch):
    monkeypatch.setattr(table, "entry", lambda model_type: None)
    model = FAMILIES[family]()
    published = publish(model)
    save_config(model, "config-only")
    save_dcp(prefixed("net.", model.state_dict()))
    result = fsdpconv.convert("ckpt", "out", model="config-only")
    assert f"checked by transformers {transformers.__version__}" in result.verdict
    assert_same(read_folder("out"), published)


def test_the_base_models_weights_decide_whether_experts_are_fused():
    model = FAMILIES["qwen3_moe"]()
    model.save_pretrained("base", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in read_folder("base")
    save_dcp(model.state_dict())
    fsdpconv.convert("ckpt", "out", model="base")
    assert_same(read_folder("out"), read_folder("base"))


def test_an_unknown_model_is_compared_with_its_base_or_said_to_be_unchecked(model):
    model.save_pretrained("base")
    edit_json("base/config.json", model_type="homemade", architectures=["Homemade"])
    save_dcp(prefixed("net.", model.state_dict()))
    assert "checked by the weights of base" in fsdpconv.convert("ckpt", "out", model="base").verdict
    assert_same(read_folder("out"), model.state_dict())
    Path("base/model.safetensors").unlink()
    assert fsdpconv.convert("ckpt", "unchecked", model="base").verdict.startswith("Not checked")


def test_a_class_with_its_own_code_is_not_taken_for_the_librarys(model):
    edit_json("base/config.json", architectures=["Mine"], auto_map={"AutoModel": "mine.Mine"})
    Path("base/mine.py").touch()
    save_dcp(state := prefixed("inner.", model.state_dict()))
    assert "--trust-remote-code" in fsdpconv.convert("ckpt", "out", model="base").verdict
    assert read_json("out/config.json")["architectures"] == ["Mine"]
    assert_same(read_folder("out"), state)


def test_set_config_comes_before_the_fit(model, cli):
    edit_json("base/config.json", intermediate_size=99, stale=1)
    save_dcp(model.state_dict())
    assert "--set-config" in cli("to-safetensors", "ckpt", "out", "--model", "base", status=1).err
    settings = "--set-config intermediate_size=24 --set-config stale=null --set-config rope_parameters.rope_theta=5e5"
    cli("to-safetensors", "ckpt", "out", "--model", "base", *shlex.split(settings))
    config = load_strictly("out").config
    assert (config.intermediate_size, config.rope_parameters["rope_theta"]) == (24, 5e5) and not hasattr(
        config, "stale"
    )


@pytest.mark.parametrize("setting", ["x", "=1", "a..b=1", "x={", "x=True", "vocab_size.x=1"])
def test_a_bad_setting_is_a_usage_error(model, setting, cli):
    save_dcp(model.state_dict())
    cli("to-safetensors", "ckpt", "out", "--model", "base", "--set-config", setting, status=2)


@pytest.mark.parametrize("layers", [10**12, -1, "two", 1.5, [2]])
def test_a_senseless_config_is_refused(model, layers):
    edit_json("base/config.json", num_hidden_layers=layers)
    save_dcp(model.state_dict())
    with pytest.raises(fsdpconv.Error) as refusal:
        fsdpconv.convert("ckpt", "out", model="base")
    assert refusal.value.code in ("limit", "config", "unexpected")


def test_strict_refuses_a_warning_and_leaves_the_old_result(model, cli):
    save_dcp(model.state_dict())
    Path("base/tokenizer.json").write_text("{}")
    cli("to-safetensors", "ckpt", "out", "--model", "base", "--strict")
    before = snapshot("out")
    save_dcp(model.state_dict() | {"v_head.weight": torch.ones(2)}, "extra")
    said = cli("to-safetensors", "extra", "out", "--model", "base", "--strict", "--overwrite", status=1).err
    assert "v_head.weight" in said and snapshot("out") == before


def test_modules_that_hold_codes_under_names_of_their_own_are_not_missing(model):
    """GPTQ stores `qweight` and `scales` in place of a layer's `weight`."""
    state = model.state_dict()
    for name in [name for name in state if name.endswith("_proj.weight")]:
        rows, columns = state.pop(name).shape
        state[name.replace("weight", "qweight")] = torch.ones(columns // 8, rows, dtype=torch.int32)
        state[name.replace("weight", "scales")] = torch.ones(1, rows, dtype=torch.float16)
    edit_json("base/config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    save_dcp(state)
    fsdpconv.convert("ckpt", "out", model="base")
    assert_same(read_folder("out"), state)
    save_dcp({name: tensor for name, tensor in state.items() if ".1.mlp.up_proj" not in name}, "lacking")
    assert fsdpconv.inspect("lacking", model="base").codes == ["missing"]
