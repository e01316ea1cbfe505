import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import fsdpconv
from tests.support.common import CASES, IDS, edit_json, language_model, on_gloo, raw, save_config, save_dcp


def kinds(source, **options):
    return {(finding.severity, finding.kind) for finding in fsdpconv.check(source, **options).findings}


@pytest.mark.parametrize(
    ("save", "file"), [(save_dcp, "ckpt/__0_0.distcp"), (lambda state: torch.save(state, "ckpt"), "ckpt")]
)
def test_a_flipped_bit_fails_its_crc(save, file, cli):
    weights = {name: torch.rand(8, 8) for name in ("a.weight", "b.weight", "c.weight")}
    save(weights)
    assert kinds("ckpt") == set()
    data = bytearray(Path(file).read_bytes())
    data[data.index(raw(weights["b.weight"])) + 4] ^= 1
    Path(file).write_bytes(data)
    (finding,) = json.loads(cli("check", "ckpt", "--json", status=1).out)["findings"]
    assert (finding["kind"], finding["tensor"]) == ("crc", "b.weight")
    assert "CRC" in cli("to-safetensors", "ckpt", "out", "--verify", status=1).err
    assert os.listdir() == ["ckpt"]


def test_a_file_saved_without_crcs_is_not_damaged():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"a.weight": torch.rand(8, 8)}, "w.pt")
        save_dcp({"a.weight": torch.rand(8, 8), "b.weight": torch.rand(8, 8)})
    finally:
        torch.serialization.set_crc32_options(True)
    for source in ("w.pt", "ckpt"):
        report = fsdpconv.check(source)
        assert report.ok and any("CRC" in item for item in report.not_checked)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2])
@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
def test_non_finite_parameters_are_damage(dtype, value):
    weight = torch.rand(600, 1000)
    weight[-1, -3] = value
    torch.save({"fc.weight": weight.to(dtype), "attn.mask": torch.full((2, 2), -torch.inf)}, "w.pt")
    assert [(f.severity, f.tensor) for f in fsdpconv.check("w.pt").findings] == [
        ("damage", "fc.weight"),
        ("note", "attn.mask"),
    ]


def test_a_resized_vocabulary_and_drifted_buffers_are_notes():
    resized, drifted = CASES / "dcp-vocab-resized", CASES / "flat-111-buffers-differ"
    assert kinds(resized / "ckpt", model=resized / "model") == {("note", "resized-vocabulary")}
    assert kinds(drifted / "ckpt", layout=f"{drifted}/model/model.py:build") == {("note", "drifted-buffer")}


def test_replicas_that_disagree_are_damage():
    assert kinds(CASES / "bad-ranks-mixed-steps/ckpt") == {("damage", "replicas")}


def test_zeroed_shards_still_show_after_conversion():
    fsdpconv.convert(CASES / "check-zeroed-shards/ckpt", "out", allow="zero-shard")
    assert kinds("out") == {("damage", "zero-shard")}


def test_names_and_shapes_are_compared_with_the_model():
    model = language_model()
    save_config(model)
    state = model.state_dict()
    del state["model.layers.1.mlp.up_proj.weight"]
    save_dcp(state | {"value_head.weight": torch.rand(1, 16)})
    assert kinds("ckpt", model="base") == {("damage", "missing"), ("note", "unexpected")}
    edit_json("base/config.json", intermediate_size=30)
    assert ("damage", "shape") in kinds("ckpt", model="base")


@pytest.mark.parametrize("writeback", [True, False])
@pytest.mark.parametrize(
    ("world", "changes"), [(2, {}), (3, {"hidden_size": 10, "num_attention_heads": 2}), (4, {"kind": "gpt2"})]
)
def test_generating_inside_summon_full_params_is_found_in_every_form(world, changes, writeback):
    plain = language_model(**changes)
    save_config(plain)
    block = next(module for name, module in plain.named_modules() if name.endswith(".0"))

    def work(rank):
        model = FSDP(
            plain, auto_wrap_policy=ModuleWrapPolicy({type(block)}), device_id=torch.device("cpu"), use_orig_params=True
        )
        model(input_ids=IDS, labels=IDS).loss.backward()
        model.zero_grad()
        with torch.no_grad(), FSDP.summon_full_params(model, writeback=writeback):
            model.generate(IDS, max_new_tokens=1, do_sample=False)
        for folder, kind in (("flat", StateDictType.LOCAL_STATE_DICT), ("named", StateDictType.SHARDED_STATE_DICT)):
            with FSDP.state_dict_type(model, kind):
                save_dcp(model.state_dict(), folder)

    on_gloo(world, work)
    for source in ("flat", "named"):
        converted = fsdpconv.convert(source, f"{source}-out", model="base", allow="summon-full-params")
        assert any("summon_full_params" in warning for warning in converted.warnings) == writeback
    fsdpconv.convert("named", "converted", dtype="bf16", allow="summon-full-params")
    shutil.copy("base/config.json", shutil.copytree("converted", "with-config"))
    for source in ("flat", "named", "converted", "with-config"):
        findings = [f for f in fsdpconv.check(source).findings if f.kind == "summon-full-params"]
        assert len(findings) == 2 * writeback, source
        assert all("writeback=False" in f.message and f"of {world} " in f.message for f in findings)


def test_constant_and_repeated_weights_are_no_summon_damage():
    expert = torch.rand(8, 8)
    state = {f"layers.0.experts.{number}.weight": expert for number in range(16)}
    torch.save(state | {"layers.1.norm.weight": torch.ones(512), "layers.1.norm.bias": torch.zeros(512)}, "w.pt")
    assert kinds("w.pt") == set()
