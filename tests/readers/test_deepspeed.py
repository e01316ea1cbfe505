"""DeepSpeed's folders when they are not as it left them. tests/test_fixtures.py converts the sound ones."""

import shutil
from pathlib import Path

import pytest
import torch

import fsdpconv
from tests.support.common import assert_matches_case, edit_json, load_without, raw, read_folder, real_warnings

STAGE_2, STAGE_3 = "zero-2-tied-round-robin", "zero-3-v0.14-tied-frozen"
TAG = Path("ckpt/global_step1")


@pytest.mark.parametrize(
    ("case", "lost", "words"),
    [
        (STAGE_2, "*rank_1_*optim*", r"optim_states.pt of rank 1 .* in 16 bits"),
        (STAGE_2, "mp_rank*", r"model_states.pt of rank 0"),
        (STAGE_3, "*rank_1_*optim*", r"optim_states.pt of rank 1"),
        (STAGE_3, "*optim*", r"optim_states.pt of ranks 0-.*ZeRO"),
        (STAGE_3, "*rank_1_*model*", r"model_states.pt of rank 1"),
    ],
)
def test_a_lost_file_is_named_and_may_be_in_another_nodes_folder(case, lost, words, copy_case):
    copy_case(case)
    ("node1" / TAG).mkdir(parents=True)
    for path in TAG.glob(lost):
        path.rename("node1" / path)
    with pytest.raises(fsdpconv.DamagedError, match=words):
        fsdpconv.convert("ckpt", "out", model="model")
    fsdpconv.convert(["ckpt", "node1/ckpt"], "out", model="model")
    assert_matches_case("out", case)


def test_the_model_file_itself_gives_its_16_bit_weights(copy_case):
    copy_case(STAGE_2)
    fsdpconv.convert(TAG / "mp_rank_00_model_states.pt", "out", model="model")
    assert {tensor.dtype for tensor in read_folder("out").values()} == {torch.bfloat16}


def test_latest_chooses_among_tags(copy_case):
    copy_case(STAGE_3)
    shutil.copytree(TAG, "ckpt/global_step2")
    assert fsdpconv.convert("ckpt", "out", model="model").source == str(TAG)
    Path("ckpt/latest").unlink()
    with pytest.raises(fsdpconv.AmbiguousError, match="global_step2"):
        fsdpconv.convert("ckpt", "second", model="model")


def test_the_partitions_of_another_model_are_refused(copy_case):
    copy_case("zero-2-aligned")
    shutil.copy(TAG / "mp_rank_00_model_states.pt", "other.pt")
    copy_case(STAGE_2)
    shutil.copy("other.pt", TAG / "mp_rank_00_model_states.pt")
    with pytest.raises(fsdpconv.DamagedError, match="do not fit the param_shapes"):
        fsdpconv.convert("ckpt", "out")


def test_inspect_names_the_trainer(copy_case):
    copy_case("zero-2-trainer")
    assert fsdpconv.inspect("ckpt").trainer == "transformers' Trainer with DeepSpeed"


def test_fp32_weights_that_are_not_the_model_files(copy_case):
    copy_case(STAGE_2)
    model_file = TAG / "mp_rank_00_model_states.pt"
    state = load_without("deepspeed", model_file)
    for tensor in state["module"].values():
        tensor.add_(1)
    torch.save({key: state[key] for key in ("module", "param_shapes", "mp_world_size")}, model_file)
    with pytest.raises(fsdpconv.DamagedError, match=f"{model_file} as SRC.*--allow master-weights"):
        fsdpconv.convert("ckpt", "out", model="model")
    assert real_warnings(fsdpconv.convert(model_file, "advised", model="model")) == []


def test_one_ranks_file_from_another_run(copy_case):
    copy_case(STAGE_2)
    path = next(TAG.glob("*rank_1_*optim*"))
    data = path.read_bytes()
    for flat in load_without("deepspeed", path)["optimizer_state_dict"]["single_partition_of_fp32_groups"]:
        data = data.replace(raw(flat), raw(flat + 1))
    path.write_bytes(data)
    with pytest.raises(fsdpconv.DamagedError, match=r"rank 1 .* different runs"):
        fsdpconv.convert("ckpt", "out", model="model", no_crc=True)


def test_the_inner_folder_of_a_universal_checkpoint(copy_case):
    copy_case("zero-2-universal")
    fsdpconv.convert(next(Path("ckpt").rglob("zero")), "out", model="model")
    assert_matches_case("out", "zero-2-universal")


@pytest.mark.parametrize(
    ("case", "lost", "words"),
    [
        ("zero-2-autotp", "mp_rank_01*", "model_states.pt of mp_rank_01"),
        ("deepspeed-pipeline", "layer_01*", "hold 1 blocks, and the model has 2"),
        ("deepspeed-pipeline", "layer_0[34]*", "no layer_.* holds model.norm.weight"),
        ("zero-2-autotp", "*mp_rank_01_optim*", "mp_rank_01 has no"),
        ("deepspeed-autoep", "layer_0_expert_3*", "layer_0_expert_3_mp_rank_00_model_states.pt is missing"),
    ],
)
def test_a_lost_slice_layer_or_expert(case, lost, words, copy_case):
    copy_case(case)
    for file in Path("ckpt/global_step0").glob(lost):
        file.unlink()
    with pytest.raises(fsdpconv.Error, match=words):
        fsdpconv.convert("ckpt", "out", model="model")


@pytest.mark.parametrize(
    ("case", "words"), [("zero-2-autotp", "do not make the model's"), ("deepspeed-pipeline", "only by its layer")]
)
def test_slices_and_pipelines_need_the_right_model(case, words, copy_case):
    copy_case(case)
    shutil.copytree("model", "wrong")
    edit_json("wrong/config.json", hidden_size=32)
    Path("model").rename("elsewhere")
    with pytest.raises(fsdpconv.AmbiguousError, match="with --model"):
        fsdpconv.convert("ckpt/global_step0", "out")
    with pytest.raises(fsdpconv.Error, match=words):
        fsdpconv.convert("ckpt", "out", model="wrong")
    fsdpconv.convert("ckpt", "out", model="elsewhere", dtype="bf16")
    assert_matches_case("out", case)


def test_a_tensor_under_autotp_that_the_model_lacks_can_be_left_out(copy_case):
    copy_case("zero-2-autotp")
    for path in Path("ckpt").glob("*/mp_rank_*_model_states.pt"):
        state = load_without("deepspeed", path)
        kept = ("module", "param_shapes", "mp_world_size", "ds_config", "global_steps")
        state["module"]["value_head.weight"] = torch.ones(1, 16)
        torch.save({key: state[key] for key in kept}, path)
    with pytest.raises(fsdpconv.UnsupportedError, match="whether AutoTP has cut it"):
        fsdpconv.convert("ckpt", "out", model="model")
    fsdpconv.convert("ckpt", "out", model="model", dtype="bf16", exclude=["value_head.*"])
    assert_matches_case("out", "zero-2-autotp")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"top_k": 1}, "num_experts_per_tok=1"),
        ({"route_norm": True}, "norm_topk_prob=true"),
        ({"route_scale": 2.5}, "route_scale"),
        ({"score_func": "sigmoid"}, "score_func"),
    ],
)
def test_autoep_with_another_router_than_the_models(setting, words, copy_case):
    copy_case("deepspeed-autoep")
    state = load_without("deepspeed", path := "ckpt/global_step0/mp_rank_00_model_states.pt")
    state["ds_config"]["expert_parallel"] |= setting
    torch.save({key: state[key] for key in ("module", "num_experts", "ds_config")}, path)
    with pytest.raises(fsdpconv.Error, match=words):
        fsdpconv.convert("ckpt", "out", model="model")
