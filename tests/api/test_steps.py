"""--step, on the folders of a run."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import fsdpconv
from tests.advice.scenario import computes_as
from tests.problems.cases import publish, tokenizer
from tests.support.common import (
    CASES,
    assert_matches_case,
    assert_same,
    language_model,
    read_folder,
    save_config,
    save_dcp,
    snapshot,
)


def weights(step):
    return {"fc.weight": torch.full((3, 3), float(step))}


def save(pattern, step):
    path = Path("run", pattern.format(step))
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".pt", ".ckpt"):
        torch.save({"model": weights(step)}, path)
    else:
        save_dcp({"model": weights(step)}, path)


@pytest.mark.parametrize(
    ("pattern", "folder"),
    [
        ("checkpoint-{}/pytorch_model_fsdp_0", "checkpoint-100"),
        ("global_step_{}/actor/model.pt", "global_step_100"),
        ("checkpoint/step-{}", "step-100"),
        ("iter_{:07}", "iter_0000100"),
        ("checkpoints/{:010}", "0000000100"),
        ("step{}/model_and_optim", "step100"),
        ("ep1-ba{}", "ep1-ba100"),
        ("epoch_{}/model.pt", "epoch_100"),
        ("lightning_logs/version_0/checkpoints/epoch=1-step={}.ckpt", "epoch=1-step=100"),
        ("checkpoint_{}.pt", "checkpoint_100"),
    ],
)
def test_each_trainers_way_of_naming_steps(pattern, folder):
    for step in (9, 20, 100):
        save(pattern, step)
    with pytest.raises(fsdpconv.AmbiguousError, match="--step latest"):
        fsdpconv.convert("run", "out")
    assert_same(fsdpconv.load_state_dict("run", step="latest"), weights(100))
    assert_same(fsdpconv.load_state_dict("run", step=9), weights(9))
    with pytest.raises(fsdpconv.AmbiguousError, match="It has: 9, 20, 100"):
        fsdpconv.inspect("run", step=10)
    assert fsdpconv.convert("run", "run/hf", step="all").complete
    assert_same(read_folder(f"run/hf/{folder}"), weights(100))
    assert [row.step for row in fsdpconv.inspect("run", step="all").steps] == [9, 20, 100]
    assert fsdpconv.diff("run", f"run/hf/{folder}", step=100).equal


def statuses(cli, status):
    steps = json.loads(cli("to-safetensors", "run", "out", "--step", "all", "--json", status=status).out)["steps"]
    return [step["status"] for step in steps]


def test_running_it_again_during_training_converts_what_is_new(cli):
    for step in (1, 2, 3, 4):
        save("step-{}", step)
    os.truncate("run/step-2/__0_0.distcp", 100)
    os.rename("run/step-4/.metadata", "metadata")
    os.mkdir("run/step-5")
    source = snapshot("run")
    assert statuses(cli, 1) == ["converted", "failed", "converted", "unfinished", "unfinished"]
    assert sorted(os.listdir("out")) == ["step-1", "step-3"] and snapshot("run") == source
    table = cli("inspect", "run", "--step", "all", status=1).out
    assert "damaged" in table and "unfinished" in table and "OUT --step all" in table.replace(" --model BASE_MODEL", "")
    assert_same(fsdpconv.load_state_dict("run", step="latest"), weights(3))
    os.rename("metadata", "run/step-4/.metadata")
    shutil.rmtree("run/step-2")
    assert statuses(cli, 0) == ["skipped", "skipped", "converted", "unfinished"]
    assert_same(read_folder("out/step-4"), weights(4))


@pytest.mark.parametrize("sign", ["run/latest_checkpointed_iteration.txt", "run/step-1/trainer_state.json"])
def test_a_step_whose_weights_are_whole_may_still_be_being_saved(sign):
    for step in (1, 2):
        save("step-{}/model", step)
    Path(sign).write_text("1")
    assert_same(fsdpconv.load_state_dict("run", step="latest"), weights(1))
    assert_same(fsdpconv.load_state_dict("run", step=2), weights(2))


def test_a_deepspeed_tag_without_its_fp32_weights_yet_is_not_the_latest():
    case = "zero-2-tied-round-robin"
    shutil.copytree(CASES / case / "ckpt/global_step1", "run/global_step1")
    shutil.copytree("run/global_step1", "run/global_step2", ignore=shutil.ignore_patterns("*optim*"))
    fsdpconv.convert("run", "out", step="latest", model=CASES / case / "model")
    assert_matches_case("out", case)


def test_two_runs_are_not_mixed_and_a_run_is_no_out():
    save("actor/step-{}", 1)
    save("critic/step-{}", 2)
    with pytest.raises(fsdpconv.AmbiguousError, match="actor, critic"):
        fsdpconv.convert("run", "out", step="latest")
    with pytest.raises(fsdpconv.OutputError, match="own steps"):
        fsdpconv.convert("run/actor", "run/actor", step="all", overwrite=True)


@pytest.mark.parametrize(
    ("names", "others"),
    [
        (["checkpoint-1-900", "checkpoint-1-1000", "checkpoint-2-1100"], []),
        (["epoch_0_step_100", "epoch_0_step_200", "epoch_1_step_100"], []),
        (["step_500", "step_1k", "step_2k"], []),
        (["model_step_1.pt", "model_step_2.pt"], ["ema_step_1.pt", "ema_step_2.pt"]),
        (["epoch=0-step=1.ckpt", "epoch=1-step=2-v1.ckpt"], ["epoch=1-step=2.ckpt"]),
        (["step_100", "step_200"], ["epoch_0", "epoch_1", "epoch_2"]),
        (["checkpoint-4", "checkpoint-8"], ["hf-step-12", "avg-step-99"]),
    ],
)
def test_the_order_of_time_and_what_is_no_step(names, others):
    for number, name in enumerate([*others, *names]):
        save(name, number)
    Path("run/eval-step-999").mkdir()
    result = fsdpconv.convert("run", "out", step="all")
    assert [Path(step.source).name for step in result.steps] == names and result.complete
    assert all(Path(name).stem in " ".join(result.notes + result.warnings) for name in others)
    assert_same(fsdpconv.load_state_dict("run", step="latest"), weights(number))


def test_a_step_that_has_lost_its_weights_or_is_rotated_away():
    for step in (1, 2, 3):
        save("checkpoint-{}/model.pt", step)
    os.rename("run/checkpoint-3/model.pt", "run/checkpoint-3/rng_state.pth")
    assert_same(fsdpconv.load_state_dict("run", step="latest"), weights(2))
    rotate = lambda *_: shutil.rmtree("run/checkpoint-2", ignore_errors=True)  # noqa: E731
    result = fsdpconv.convert("run", "out", step="all", progress=rotate)
    assert [step.status for step in result.steps] == ["converted", "skipped", "unfinished"]


def test_a_trainers_safetensors_are_never_out():
    for step in (1, 2):
        save("checkpoint-{}", step)
    fsdpconv.convert("run", "other", step="all")
    Path("other/checkpoint-2/trainer_state.json").write_text("{}")
    with pytest.raises(fsdpconv.OutputError, match="Did you forget OUT"):
        fsdpconv.convert("run", "other", step="all", overwrite=True)
    with pytest.raises(fsdpconv.OutputError, match="Did you forget OUT"):
        fsdpconv.average(["run/checkpoint-1", "run/checkpoint-2"], "other/checkpoint-2", overwrite=True)
    assert "order 2, 1" in fsdpconv.average(["run/checkpoint-2", "run/checkpoint-1"], "out", ema=0.5).warnings[0]


def test_a_step_takes_the_config_and_the_tokenizer_of_its_run_ahead_of_the_bases():
    publish(language_model())
    model = language_model(rope_parameters={"rope_type": "default", "rope_theta": 3.0})
    save_dcp(model.state_dict(), "run/checkpoints/step-10")
    save_config(model, "run")
    tokenizer(chat_template="RUN").save_pretrained("run")
    fsdpconv.convert("run", "all", model="base", step="all")
    fsdpconv.convert("run", "out", model="base", step="latest")
    computes_as(model)()
    assert Path("out/chat_template.jinja").read_text() == "RUN" and snapshot("out") == snapshot("all/step-10")


@pytest.mark.parametrize("change", ["one value", "an older save", "dtype", "config", "names"])
def test_a_result_is_skipped_only_while_its_step_and_the_options_are_the_same(change):
    model, options = publish(language_model()), {"model": "base", "step": "all"}
    other = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    other["lm_head.weight"][0, 0] += 1
    save_dcp(other, "older")
    save_dcp(model.state_dict(), "run/step-1")
    fsdpconv.convert("run", "out", **options)
    before = snapshot("out")
    Path("run/step-1/__0_0.distcp").chmod(0o640)
    assert [step.status for step in fsdpconv.convert("run", "out", **options).steps] == ["skipped"]
    if change in ("one value", "an older save"):
        shutil.rmtree("run/step-1")
        save_dcp(other, "run/step-1") if change == "one value" else shutil.copytree("older", "run/step-1")
    options |= {
        "dtype": {"dtype": "bf16"},
        "config": {"set_config": "rms_norm_eps=0.5"},
        "names": {"rename": ["gate_proj=x", "up_proj=gate_proj", r"\.x\.=.up_proj."]},
    }.get(change, {})
    (step,) = fsdpconv.convert("run", "out", **options).steps
    assert (step.status, step.code) == ("failed", "occupied") and snapshot("out") == before
    assert fsdpconv.convert("run", "out", overwrite=True, **options).complete
    fsdpconv.convert("run", "alone", **options | {"step": 1})
    assert snapshot("out/step-1") == snapshot("alone")


def test_a_sound_step_that_strict_refuses_is_not_called_damaged():
    model = publish(language_model())
    save_dcp(model.state_dict() | {"v_head.weight": torch.ones(1, 16)}, "run/step-1")
    report = fsdpconv.inspect("run", step="all", model="base", strict=True)
    assert (report.ok, report.damaged, report.codes) == (False, False, ["outside-model"])
    assert report.steps[0].state != "damaged" and "v_head" in report.problems[0]
