import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import fsdpconv
from tests.support.common import CASES, assert_matches_case, assert_same, save_dcp

WEIGHTS = {"model.fc.weight": torch.rand(3, 2), "head.bias": torch.rand(3)}
OTHER = {name: tensor + 1 for name, tensor in WEIGHTS.items()}
MOMENTS = {
    "state": {"model.fc.weight": {"exp_avg": torch.rand(3, 2), "step": torch.tensor(1.0)}},
    "param_groups": [{"lr": 1}],
}
SPLITTABLE = ["dcp-llama-uneven", "dcp-rank-local-metadata", "ranks-verl-fsdp2", "hfshard-uneven", "bin-cuda3-neox"]


@pytest.mark.parametrize("case", [*SPLITTABLE, "flat-fairscale-metaseq-opt"])
def test_several_folders_are_the_parts_of_one_checkpoint(case, copy_case):
    copy_case(case)
    os.mkdir("elsewhere")
    for path in sorted(Path("ckpt").iterdir()):
        if any(mark in path.name for mark in ("__1", "rank_1", "00002-", "shard1")):
            path.rename(f"elsewhere/{path.name}")
    with pytest.raises(fsdpconv.DamagedError):
        fsdpconv.convert("ckpt", "out")
    fsdpconv.convert(["elsewhere", "ckpt"], "out")
    assert_matches_case("out", case)


@pytest.mark.parametrize(
    ("case", "spread"),
    [
        ("ranks-nested-model-key", lambda name: f"run/{Path(name).stem}/checkpoint.pt"),
        ("flat-fairscale-metaseq-opt", lambda name: f"run/rank_{name[-4]}/model.pt"),
        ("dcp-llama-uneven", lambda name: f"run/{'gpu-b' if '1_' in name else 'gpu-a'}/step-5/{name}"),
    ],
)
def test_sibling_folders_with_complementary_shards_are_one(case, spread, copy_case):
    copy_case(case)
    for name in os.listdir("ckpt"):
        os.renames(f"ckpt/{name}", spread(name))
    fsdpconv.convert("run", "out")
    assert_matches_case("out", case)


def test_two_whole_steps_are_not_parts():
    save_dcp(WEIGHTS, "first")
    save_dcp(OTHER, "second")
    with pytest.raises(fsdpconv.DamagedError, match="not the parts of one"):
        fsdpconv.load_state_dict(["first", "second"])


def test_steps_are_listed_in_numeric_order(cli):
    for step in (1000, 20, 300):
        save_dcp({"model": WEIGHTS}, f"run/checkpoint-{step}/pytorch_model_fsdp_0")
        save_dcp({"optimizer": MOMENTS}, f"run/checkpoint-{step}/optimizer_0")
    os.symlink("checkpoint-1000", "run/latest")
    lines = cli("inspect", "run", status=1).err.splitlines()[1:]
    assert [line.split("/")[1] for line in lines] == ["checkpoint-20", "checkpoint-300", "checkpoint-1000"]


def test_the_sharded_copy_of_a_step_wins_and_that_is_said():
    save_dcp({"model": WEIGHTS}, "checkpoint-5/pytorch_model_fsdp_0")
    save_file(OTHER, "checkpoint-5/model.safetensors")
    torch.save({"lr": 1}, "checkpoint-5/training_args.bin")
    assert "model.safetensors" in fsdpconv.convert("checkpoint-5", "out").notes[0]
    assert_same(fsdpconv.load_state_dict("out"), WEIGHTS)
    torch.save(OTHER, "checkpoint-5/best.pt")
    with pytest.raises(fsdpconv.AmbiguousError, match=r"best\.pt"):
        fsdpconv.load_state_dict("checkpoint-5")


@pytest.mark.parametrize(
    ("case", "file"),
    [
        ("dcp-llama-uneven", ".metadata"),
        ("dcp-llama-uneven", "__1_0.distcp"),
        ("ranks-verl-fsdp2", "model_world_size_3_rank_2.pt"),
        ("bin-cuda3-neox", "pytorch_model-00002-of-00003.bin"),
        ("bin-cuda3-neox", "pytorch_model.bin.index.json"),
        ("hfshard-uneven", "shard-00001-model-00001-of-00001.safetensors"),
    ],
)
def test_one_file_stands_for_its_checkpoint(case, file):
    fsdpconv.convert(CASES / case / "ckpt" / file, "out")
    assert_matches_case("out", case)


def test_one_epoch_can_be_chosen_by_its_file():
    torch.save(WEIGHTS, "model_0.pt")
    torch.save(OTHER, "model_1.pt")
    assert_same(fsdpconv.load_state_dict("model_1.pt"), OTHER)


@pytest.mark.parametrize("case", SPLITTABLE)
def test_paths_as_people_give_them(case, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    source = shutil.copytree(CASES / case / "ckpt", tmp_path / "mön run [v2]")
    for name in (".DS_Store", *(f"._{name}" for name in os.listdir(source))):
        (source / name).write_bytes(b"\0\5\26\7 litter")
    for path in (*source.rglob("*"), source):
        path.chmod(0o555)
    cli("to-safetensors", "~/mön run [v2]/", "~/résultat [1]/deep/")
    assert_matches_case(tmp_path / "résultat [1]/deep", case)


TREES = {
    "top": WEIGHTS | {"step": torch.tensor(3), "optimizer": MOMENTS},
    "model": {"model": WEIGHTS, "optim": MOMENTS, "loss": torch.tensor(0.5), "rng": {"cpu": torch.get_rng_state()}},
    "app": {"app": {"model": WEIGHTS, "adam": MOMENTS}},
    "composer": {"state": {"model": WEIGHTS, "optimizers": {"AdamW": MOMENTS}}},
    "unusual": {"policy": WEIGHTS, "epoch": 1},
    "ema": {"model_state_dict": WEIGHTS, "model_ema": OTHER},
    "ddp": {"state_dict": {f"module._orig_mod.{name}": tensor for name, tensor in WEIGHTS.items()}},
}


@pytest.mark.parametrize("save", [save_dcp, lambda tree: torch.save(tree, "ckpt")])
@pytest.mark.parametrize("tree", TREES)
def test_the_weights_are_found(tree, save):
    save(TREES[tree])
    assert_same(fsdpconv.load_state_dict("ckpt"), WEIGHTS)


def test_key_chooses_between_models():
    save_dcp({"actor": {"model": WEIGHTS}, "critic": {"model": OTHER}})
    with pytest.raises(fsdpconv.AmbiguousError, match=r"actor\.model, critic\.model.*--key"):
        fsdpconv.load_state_dict("ckpt")
    assert_same(fsdpconv.load_state_dict("ckpt", key="critic.model"), OTHER)
    with pytest.raises(fsdpconv.AmbiguousError, match=r"nothing under.*actor\.model"):
        fsdpconv.load_state_dict("ckpt", key="reward")


def test_a_child_named_module_keeps_its_name():
    torch.save(weights := {"module.weight": torch.rand(2, 2), "head.weight": torch.rand(2, 2)}, "w.pt")
    assert_same(fsdpconv.load_state_dict("w.pt"), weights)


def test_a_buffer_named_step_stays_in_a_file_of_weights_alone():
    torch.save(weights := WEIGHTS | {"step": torch.tensor(3)}, "w.pt")
    assert_same(fsdpconv.load_state_dict("w.pt"), weights)


def test_a_lone_plain_rank_file_is_warned_of():
    torch.save(WEIGHTS, "model_rank_0.pt")
    assert "one rank's file" in fsdpconv.convert(".", "out").warnings[0]
