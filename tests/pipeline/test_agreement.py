"""Every job takes the same steps, so an option means the same to each."""

import os
import shlex
from pathlib import Path

import peft
import pytest
import torch

import fsdpconv
from tests.support.common import FIXTURES, assert_same, language_model, randomize, read_folder, save_config, save_dcp
from tests.support.families import FAMILIES, publish


@pytest.mark.parametrize(("family", "frozen"), [("llava", "vision_tower"), ("mixtral", "layers.1.mlp")])
def test_filled_tensors_get_the_stored_names(family, frozen):
    model = FAMILIES[family]()
    publish(model)
    save_dcp({name: tensor for name, tensor in model.state_dict().items() if frozen not in name})
    found = fsdpconv.load_state_dict("ckpt", model="republished", names="stored", fill_missing=True)
    assert_same(found, model.state_dict())


def test_an_adapter_that_is_merged_onto_published_weights_keeps_the_stored_names():
    model = FAMILIES["llava"]()
    publish(model)
    trained = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"]))
    for name, module in trained.named_modules():
        if name.endswith("lora_B"):
            randomize(module)
    save_dcp(peft.get_peft_model_state_dict(trained))
    found = fsdpconv.load_state_dict("ckpt", model="republished", names="stored", lora="merge", lora_alpha=6)
    torch.testing.assert_close(found, dict(trained.merge_and_unload().state_dict()))


def test_the_advice_to_keep_torchtitans_names_works_beside_a_base_with_weights():
    folder = FIXTURES / "torchtitan" / "qwen3_moe-0.2.2"
    fsdpconv.convert(folder / "ckpt", "base", model=folder / "model")
    stored = fsdpconv.load_state_dict(folder / "ckpt", names="stored") | {"layers.0.moe.expert_bias": torch.ones(4)}
    save_dcp(stored)
    with pytest.raises(fsdpconv.UnsupportedError, match="--names stored"):
        fsdpconv.convert("ckpt", "out", model="base")
    fsdpconv.convert("ckpt", "out", model="base", names="stored")
    assert_same(read_folder("out"), stored)


def test_check_reads_what_an_include_by_published_name_selects():
    model = FAMILIES["llava"]()
    publish(model)
    save_dcp(model.state_dict() | {"lm_head.weight": torch.full((37, 16), torch.nan)})
    options = {"model": "republished", "include": "vision_tower.*"}
    report = fsdpconv.check("ckpt", **options)
    assert report.ok and report.tensors == fsdpconv.convert("ckpt", "out", **options).tensors
    assert not fsdpconv.check("ckpt", model="republished", include="language_model.lm_head.*").ok


def test_check_counts_on_what_fill_missing_supplies():
    model = language_model()
    model.save_pretrained("base")
    save_dcp({name: tensor for name, tensor in model.state_dict().items() if ".layers.0." not in name})
    assert fsdpconv.check("ckpt", model="base", fill_missing=True).ok
    assert not fsdpconv.check("ckpt", model="base").ok


def test_inspect_lists_the_stored_names_whatever_is_cast_or_selected():
    model = FAMILIES["mixtral"]()
    save_config(model)
    save_dcp(state := model.state_dict())

    def listed(**options):
        return {tensor.name: tensor.dtype for tensor in fsdpconv.inspect("ckpt", model="base", **options).tensors}

    assert listed() == dict.fromkeys(state, "float32")
    cast = listed(dtype="bf16", keep_fp32="*.w2.weight")
    assert cast == {name: "float32" if name.endswith("down_proj") else "bfloat16" for name in state}
    assert list(listed(include="*.0.block_sparse_moe.gate.*")) == ["model.layers.0.mlp.gate.weight"]


def test_the_command_that_inspect_prints_keeps_values_that_look_like_defaults(cli):
    model = language_model()
    save_config(model, "hub")
    save_dcp({"auto": model.state_dict()})
    words = shlex.split(fsdpconv.inspect("ckpt", model="hub", key="auto", names="hub").command)
    assert words[4:] == ["--model", "hub", "--key", "auto"]
    cli(*words[1:])
    assert Path("OUT/config.json").exists()


def test_diff_borrows_names_from_a_config_that_need_not_fit():
    language_model(hidden_size=8).save_pretrained("narrow")
    save_dcp(language_model().state_dict())
    assert all(tensor.different for tensor in fsdpconv.diff("ckpt", "narrow").tensors)


def test_a_handle_looks_only_at_its_own_files_but_does_look(monkeypatch):
    save_dcp({f"layers.{number}.weight": torch.rand(2) for number in range(50)}, single_file_per_rank=False)
    with fsdpconv.open_checkpoint("ckpt") as checkpoint:
        looked_at, stat = [], os.stat
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", lambda path, **options: looked_at.append(path) or stat(path, **options))
            checkpoint["layers.7.weight"].to_torch()
        (file,) = [path for path in looked_at if str(path).endswith(".distcp")]
        os.utime(file, (1, 1))
        with pytest.raises(fsdpconv.SourceError, match="changed"):
            checkpoint["layers.7.weight"].to_torch()
