"""--distributed under each launcher, and under one launcher inside another."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import fsdpconv
from tests.support.common import COMMAND, TORCHRUN, snapshot

OPTIONS = {"model": "model", "max_shard_size": "2kb"}
WORDS = ["to-safetensors", "ckpt", "out", "--model", "model", "--max-shard-size", "2kb"]
BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "3"}
INHERITED_RANK = {"RANK": "0", "WORLD_SIZE": "16"}
MPIRUN = {
    "mpirun.openmpi": ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "3"],
    "mpirun.mpich": ["-launcher", "fork", "-hosts", "127.0.0.1", "-n", "3"],
}


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI", "TORCHELASTIC_", "RANK", "WORLD_SIZE", "LOCAL_RANK")):
            monkeypatch.delenv(name)


@pytest.fixture
def whole(copy_case):
    copy_case("dcp-llama-uneven")
    fsdpconv.convert("ckpt", "whole", **OPTIONS)
    return snapshot("whole")


def test_torchrun_with_three_workers_equals_one_process(whole):
    subprocess.run([*TORCHRUN, "-m", "fsdpconv", *WORDS, "--distributed"], check=True, timeout=120)
    assert snapshot("out") == whole and not list(Path().glob(".out*"))


@pytest.mark.parametrize("workers", [3, 20])
def test_the_last_of_slurms_workers_commits(workers, whole, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", str(workers))
    for worker in reversed(range(workers)):
        assert not Path("out").exists()
        monkeypatch.setenv("SLURM_PROCID", str(worker))
        assert fsdpconv.convert("ckpt", "out", distributed=True, **OPTIONS).complete == (worker == 0)
    assert snapshot("out") == whole
    assert fsdpconv.convert("ckpt", "out", distributed=True, **OPTIONS).complete  # A straggler of a repeated job.


@pytest.mark.parametrize("inherited", [BATCH_SCRIPT, INHERITED_RANK], ids=["sbatch", "rank"])
@pytest.mark.parametrize("mpirun", MPIRUN)
def test_a_real_mpirun_is_believed_over_what_it_inherited(mpirun, inherited, whole):
    if not shutil.which(mpirun):
        pytest.skip("needs Debian's openmpi-bin and mpich")
    line = [mpirun, *MPIRUN[mpirun], *COMMAND, *WORDS, "--distributed"]
    # Without a job id, since mpirun would ask a Slurm that is not there for its nodes.
    environment = os.environ | {name: value for name, value in inherited.items() if name != "SLURM_JOB_ID"}
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    assert snapshot("out") == whole


def srun(task, tasks):
    return BATCH_SCRIPT | {"SLURM_PROCID": task, "SLURM_STEP_NUM_TASKS": tasks}


def pmi(rank, size):
    return {"PMI_RANK": rank, "PMI_SIZE": size}


OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 4}
RANK = {"RANK": 2, "WORLD_SIZE": 4}
WORKER_2_OF_4 = {
    "torchrun under srun": srun(1, 2) | RANK | {"TORCHELASTIC_RUN_ID": "none"},
    "mpirun in a batch script": BATCH_SCRIPT | pmi(2, 4),
    "mpirun's daemons under srun": srun(1, 2) | pmi(1, 2) | OPEN_MPI,
    "srun with PMI": srun(2, 4) | pmi(2, 4),
    "RANK copied from srun": srun(2, 4) | RANK,
    "RANK in an interactive shell": srun(0, 1) | RANK,
    "RANK in a batch script": BATCH_SCRIPT | RANK,
}


def convert_under(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return fsdpconv.convert("ckpt", "out", distributed=True, **OPTIONS)


@pytest.mark.parametrize("nesting", WORKER_2_OF_4)
def test_the_innermost_launcher_decides(nesting, whole, monkeypatch):
    assert convert_under(WORKER_2_OF_4[nesting], monkeypatch).awaited_parts == [0, 1, 3]


@pytest.mark.parametrize("variables", [INHERITED_RANK | srun(1, 2), OPEN_MPI | pmi(0, 3), {"RANK": 0}])
def test_launchers_that_leave_it_unclear_are_refused(variables, whole, monkeypatch):
    with pytest.raises(fsdpconv.UsageError, match="--part"):
        convert_under(variables, monkeypatch)
