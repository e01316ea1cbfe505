"""--step beside a trainer that is still saving, and after a job of ours was killed."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fsdpconv
from tests.support.common import assert_same, fork, on_gloo, read_folder, save_dcp


def weights(step):
    generator = torch.Generator().manual_seed(step)
    return {f"layers.{n}.weight": torch.rand(12, 64, generator=generator) for n in range(2)}


def save_ranks(step, world):
    """torch's safetensors writer: a file has its rows and their offset, and nothing states the whole shape."""

    def save(_):
        mesh = init_device_mesh("cpu", (world,))
        state = {name: distribute_tensor(tensor, mesh, [Shard(0)]) for name, tensor in weights(step).items()}
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(f"run/step-{step}", save_distributed=True))

    on_gloo(world, save)


def statuses(out="out"):
    return [step.status for step in fsdpconv.convert("run", out, step="all").steps]


def assert_skipped():
    result = fsdpconv.convert("run", "latest", step="latest")
    assert_same(read_folder("latest"), weights(10))
    assert any("step-20" in note for note in result.notes)
    assert statuses() == ["converted", "unfinished"] and os.listdir("out") == ["step-10"]


@pytest.mark.parametrize(("own", "other"), [("actor", "critic"), ("model", "ema"), ("transformer", "transformer_ema")])
def test_a_second_model_that_arrives_first_is_not_taken_for_the_model(own, other):
    save_dcp(weights(10), f"run/step-10/{own}")
    save_dcp(weights(21), f"run/step-20/{other}")
    assert_skipped()


def test_the_actor_is_taken_and_steps_with_only_a_critic_do_not_speak_for_each_other():
    save_dcp(weights(10), "run/step-10/actor")
    for step in (10, 20, 30):
        save_dcp(weights(step + 1), f"run/step-{step}/critic")
    assert statuses() == ["converted", "unfinished", "unfinished"]
    assert_same(read_folder("out/step-10"), weights(10))
    shutil.rmtree("run/step-10")
    assert statuses() == ["unfinished", "unfinished"]


def test_a_run_that_trains_a_reward_model_is_converted():
    save_dcp(weights(10), "run/step-10/reward_model")
    assert statuses() == ["converted"]


def test_what_only_one_step_has_besides_makes_no_other_unfinished():
    for step in (10, 20, 30):
        save_dcp(weights(step), f"run/step-{step}/model")
    torch.save({"logits": torch.rand(4)}, "run/step-20/eval_logits.pt")
    assert statuses()[::2] == ["converted", "converted"]


def test_a_step_without_its_last_rank_is_skipped_and_one_of_fewer_ranks_is_taken():
    for step in (10, 20):
        save_ranks(step, 3)
    max(Path("run/step-20").rglob("*.safetensors")).unlink()
    assert_skipped()
    save_ranks(30, 2)
    assert statuses() == ["skipped", "unfinished", "converted"]
    assert_same(read_folder("out/step-30"), weights(30))


def kill_a_job_on(run):
    def die(done, _):
        if done:
            os.kill(os.getpid(), signal.SIGKILL)

    job = fork(lambda: fsdpconv.convert(run, "out", step="all", progress=die))
    job.join()
    assert job.exitcode == -signal.SIGKILL


def test_what_a_killed_job_left_of_a_removed_step_goes_and_another_jobs_work_stays():
    save_dcp(weights(5), "other/step-5")
    kill_a_job_on("other")
    (theirs,) = os.listdir("out")
    save_dcp(weights(10), "run/step-10")
    kill_a_job_on("run")
    assert len(os.listdir("out")) == 2
    shutil.rmtree("run/step-10")
    save_dcp(weights(20), "run/step-20")
    assert statuses() == ["converted"]
    assert sorted(os.listdir("out")) == [theirs, "step-20"]
