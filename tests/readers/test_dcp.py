import json
import os
import pickle
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import fsdpconv
from fsdpconv.containers import unpickler
from tests.support.common import CASES, COMMAND, assert_matches_case, assert_same, on_gloo, read_folder, save_dcp


def test_pipeline_stages_each_save_their_own_layers():
    stages = [{f"layers.{rank}.weight": torch.rand(3, 4)} for rank in range(2)]
    on_gloo(2, lambda rank: save_dcp({"model": stages[rank], "step": 1}))
    assert_same(fsdpconv.load_state_dict("ckpt"), stages[0] | stages[1])


def test_foreign_classes_in_the_metadata_need_not_exist(copy_case):
    copy_case("dcp-llama-uneven")
    path = Path("ckpt/.metadata")
    path.write_bytes(
        path.read_bytes().replace(b"\x8c\x08Metadata", b"\x8c\x08Homemade").replace(b"pathlib", b"nowhere")
    )
    fsdpconv.convert("ckpt", "out")
    assert_matches_case("out", "dcp-llama-uneven")


def test_a_file_from_another_save_is_refused(copy_case, cli):
    copy_case("dcp-llama-uneven")
    shutil.copy(CASES / "dcp-compile-ac-prefixes/ckpt/__1_0.distcp", "ckpt")
    for command in (
        ["to-safetensors", "ckpt", "out"],
        ["to-safetensors", "ckpt", "out", "--dry-run"],
        ["inspect", "ckpt"],
    ):
        assert "__1_0.distcp does not hold" in cli(*command, "--allow", "mixed-saves", status=1).text
    assert not Path("out").exists()


def test_a_copy_that_ends_in_zeros_is_refused():
    save_dcp({"a.weight": torch.rand(200, 200), "b.weight": torch.rand(200, 200)})
    path = Path("ckpt/__0_0.distcp")
    path.write_bytes(path.read_bytes()[:-5000] + bytes(5000))
    with pytest.raises(fsdpconv.DamagedError, match=r"b\.weight"):
        fsdpconv.convert("ckpt", "out")


def test_files_left_by_a_larger_run_are_ignored(copy_case):
    copy_case("dcp-llama-tied")
    shutil.copy(CASES / "dcp-llama-uneven/ckpt/__2_0.distcp", "ckpt")
    assert "__2_0.distcp" in fsdpconv.convert("ckpt", "out").notes[0]
    assert_matches_case("out", "dcp-llama-tied")


def test_a_lost_per_rank_metadata_file_is_named(copy_case):
    copy_case("dcp-rank-local-metadata")
    os.remove("ckpt/__2.metadata")
    with pytest.raises(fsdpconv.DamagedError, match=r"__2\.metadata"):
        fsdpconv.convert("ckpt", "out")


def test_damage_to_the_optimizer_alone_spares_the_weights(cli):
    weights = {"fc.weight": torch.rand(3, 3)}
    save_dcp({"model": weights, "optimizer": {"state": {"fc.weight": {"exp_avg": torch.rand(300, 300)}}}})
    os.truncate("ckpt/__0_0.distcp", 100_000)
    assert "truncated" in cli("to-safetensors", "ckpt", "out").err
    assert_same(read_folder("out"), weights)
    assert "truncated" in cli("inspect", "ckpt").err
    cli("inspect", "ckpt", "--key", "optimizer", status=1)


def test_inspect_shows_what_is_left_of_a_damaged_checkpoint(cli):
    report = json.loads(cli("inspect", CASES / "bad-dcp-missing-file/ckpt", "--json", status=1).out)
    assert (report["ok"], report["ranks"], len(report["tensors"]), len(report["problems"])) == (False, 3, 12, 1)
    assert "__1_0.distcp" in report["problems"][0] and report["command"] is None


def test_1024_files_convert_with_256_descriptors():
    weights = {f"layers.{number}.weight": torch.rand(2, 3) for number in range(1024)}
    save_dcp(weights, single_file_per_rank=False)
    assert (
        len({i.relative_path for i in pickle.loads(Path("ckpt/.metadata").read_bytes()).storage_data.values()}) == 1024
    )
    subprocess.run(
        [*COMMAND, "to-safetensors", "ckpt", "out", "--verify", "--max-shard-size", "64"],
        check=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    assert_same(read_folder("out"), weights)


def test_chunks_of_one_shape_and_length_may_have_other_strides():
    weights = {"a": torch.rand(6, 6), "b": torch.rand(6, 6).T, "c": torch.rand(6, 6)}
    save_dcp(weights)
    assert len({info.length for info in pickle.loads(Path("ckpt/.metadata").read_bytes()).storage_data.values()}) == 1
    assert_same(fsdpconv.load_state_dict("ckpt"), weights)


def test_metadata_is_parsed_once_even_beside_another_checkpoint(monkeypatch):
    save_dcp({"model": (weights := {"fc.weight": torch.rand(2, 2)})})
    save_file(weights, "ckpt/model.safetensors")
    Path("ckpt/__7_0.distcp").touch()
    parsed, load = [], unpickler.load
    monkeypatch.setattr(unpickler, "load", lambda data, where: parsed.append(str(where)) or load(data, where))
    notes = fsdpconv.convert("ckpt", "out").notes
    assert parsed.count("ckpt/.metadata") == 1 and any("__7_0.distcp" in note for note in notes)
