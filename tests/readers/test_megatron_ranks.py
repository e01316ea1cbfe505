"""Megatron's per-rank files when they are not as it left them. tests/test_fixtures.py converts the sound ones."""

import shutil
from pathlib import Path

import pytest
import torch

import fsdpconv
from tests.support.common import assert_matches_case, edit_json, load_without, read_json

GEMMA, GPT_OSS = "megatron-ranks-gemma3-tp2-pp2-vpp2", "megatron-ranks-gpt-oss-ep2"
STEP = Path("ckpt/iter_0000010")


def change(folder, how):
    path = STEP / folder / "model_optim_rng.pt"
    state = load_without("megatron", path)
    state["args"] = {name: value for name, value in vars(state["args"]).items() if isinstance(value, int | float | str)}
    how(state)
    torch.save(state, path)


def refusal(words):
    with pytest.raises(fsdpconv.Error, match=words) as caught:
        fsdpconv.convert("ckpt", "out", model="model")
    assert not Path("out").exists()
    return caught.value.code


@pytest.mark.parametrize(
    ("case", "lost", "words"),
    [
        (GEMMA, "mp_rank_00_000", "missing in mp_rank_00_000. If"),
        (GEMMA, "mp_rank_01_001", "missing in mp_rank_01_001. If"),
        (GEMMA, "mp_rank_*_001", "all of pipeline stage 1"),
        (GPT_OSS, "mp_rank_00_001", "missing in mp_rank_00_001. If"),
    ],
)
def test_a_lost_rank_is_named_and_may_be_in_another_nodes_folder(case, lost, words, copy_case):
    copy_case(case)
    ("node1" / STEP).mkdir(parents=True)
    for folder in STEP.glob(lost):
        folder.rename("node1" / folder)
    assert refusal(words) == "incomplete"
    fsdpconv.convert([STEP, "node1" / STEP], "out", model="model")
    assert_matches_case("out", case)


def test_ranks_of_different_steps(copy_case):
    copy_case(GEMMA)
    change("mp_rank_01_001", lambda state: state.update(iteration=20))
    assert refusal("different steps.* mp_rank_01_001 at 20") == "mixed-ranks"


def test_a_rank_of_another_run(copy_case):
    copy_case(GEMMA)
    shutil.copytree(STEP / "mp_rank_01_001", STEP / "mp_rank_02_001")
    assert refusal("mp_rank_02_001 is not among") == "mixed-ranks"


@pytest.mark.parametrize(
    ("case", "folder", "chunk", "name"),
    [
        (GEMMA, "mp_rank_01_001", "model1", "decoder.final_layernorm.weight"),
        (GPT_OSS, "mp_rank_00_001", "model", "decoder.layers.0.mlp.router.weight"),
    ],
)
def test_replicas_that_differ(case, folder, chunk, name, copy_case):
    copy_case(case)
    change(folder, lambda state: state[chunk][name].add_(1))
    assert refusal("differ") == "mixed-ranks"


def test_a_legacy_model_is_refused_by_name(copy_case):
    copy_case(GPT_OSS)
    change("mp_rank_00_000", lambda state: state.update(model={"language_model": {"encoder": state["model"]}}))
    refusal("legacy models")


def test_a_config_whose_shapes_fit_and_whose_window_does_not(copy_case):
    copy_case(GPT_OSS)
    edit_json("model/config.json", sliding_window=128)
    assert refusal("--set-config sliding_window=5") == "settings"


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        (GEMMA, {"layer_types": ["full_attention"] * 4}),
        (GPT_OSS, {"layer_types": ["full_attention", "sliding_attention"]}),
        (GEMMA, {"hidden_activation": "silu"}),
    ],
)
def test_a_config_with_other_kinds_of_layers(case, changes, copy_case):
    copy_case(case)
    edit_json("model/config.json", **changes)
    assert refusal(f"--set-config '?{min(changes)}=") == "settings"


def test_a_stage_of_another_run_at_the_same_step(copy_case):
    copy_case(GEMMA)
    change("mp_rank_00_001", lambda state: state["args"].update(layernorm_epsilon=0.1))
    assert refusal("different runs.* has 0.1") == "mixed-ranks"


@pytest.mark.parametrize(
    ("first", "second", "words"), [("00_000", "00_001", "out of order"), ("00_001", "01_001", "differ")]
)
def test_folders_that_have_changed_places(first, second, words, copy_case):
    copy_case(GEMMA)
    for old, new in ((first, "aside"), (second, first), ("aside", second)):
        (STEP / f"mp_rank_{old}").rename(STEP / f"mp_rank_{new}")
    assert refusal(words) == "mixed-ranks"


def test_the_config_counts_the_prediction_layers_that_the_run_had(copy_case):
    copy_case("megatron-ranks-glm-4.5-tp2-pp2")
    edit_json("model/config.json", num_nextn_predict_layers=2)
    fsdpconv.convert("ckpt", "out", model="model")
    assert read_json("out/config.json")["num_nextn_predict_layers"] == 1
