"""Whatever happens, the source is untouched and OUT is the old model, the new one, or nothing that loads."""

import errno
import fcntl
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fsdpconv
from fsdpconv.cli.main import run
from tests.support.common import CASES, assert_matches_case, fork, save_dcp, snapshot

CASE = "dcp-llama-uneven"
NEW = ["to-safetensors", "ckpt", "out", "--model", "model", "--max-shard-size", "3kb", "--threads", "1"]
EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "fcntl.flock")


@pytest.fixture
def models(copy_case):
    """Snapshots of two results that differ in weights, shards and config. Both also lie in folders of their name."""
    copy_case(CASE)
    source = snapshot("ckpt")
    assert run([word.replace("out", "new") for word in NEW]) == 0
    fsdpconv.convert(CASES / "dcp-llama-tied/ckpt", "old", model=CASES / "dcp-llama-tied/model")
    yield {"old": snapshot("old"), "new": snapshot("new")}
    assert snapshot("ckpt") == source


def visible(folder="out"):
    return {name: data for name, data in snapshot(folder).items() if not name.startswith(".")}


def assert_no_mix(models):
    found = visible()
    if found.keys() & {"model.safetensors", "model.safetensors.index.json"}:
        index = "model.safetensors.index.json"  # A lone model.safetensors loads without it.
        assert any(found in (model, {n: d for n, d in model.items() if n != index}) for model in models.values())


def signalled_at(moment, number, arguments):
    """Run in a child that signals itself just before its n-th change to the disk. Returns its exit code."""

    def child():
        count, write = 0, os.pwrite

        def step():
            nonlocal count
            count += 1
            if count == moment:
                os.kill(os.getpid(), number)

        def counted_write(*args):
            step()
            return write(*args)

        os.pwrite = counted_write
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(
            lambda event, args: step() if event in EVENTS and not str(args[0]).endswith((".py", ".pyc")) else None
        )
        sys.exit(run(arguments))

    process = fork(child)
    process.join()
    return process.exitcode


def reset(old):
    for folder in ("out", ".out.fsdpconv-partial"):
        shutil.rmtree(folder, ignore_errors=True)
    if old:
        shutil.copytree("old", "out")


def assert_finished(models):
    assert snapshot("out") == models["new"]
    assert not list(Path().glob(".out*")) and not list(Path("out").glob(".*"))


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("recovery", [["--overwrite"], ["--overwrite", "--resume"]])
def test_sigkill_at_every_moment(old, recovery, models):
    for moment in range(1, 200):
        reset(old)
        if signalled_at(moment, signal.SIGKILL, [*NEW, "--overwrite"]) == 0:
            break
        assert_no_mix(models)
        assert old or not Path("out").exists() or visible() == models["new"]
        assert run([*NEW, *recovery]) == 0
        assert_finished(models)
    assert 40 < moment < 199


@pytest.mark.parametrize("old", [False, True])
def test_a_killed_worker_completes_the_job_when_run_again(old, models):
    worker = [[*NEW, "--part", f"{part}/2", *["--overwrite"] * old] for part in range(2)]
    for moment in range(1, 200):
        reset(old)
        assert run(worker[1]) == 0
        if signalled_at(moment, signal.SIGKILL, worker[0]) == 0:
            break
        assert_no_mix(models)
        assert run(worker[0]) == 0
        assert_finished(models)
    assert 30 < moment < 199


@pytest.mark.parametrize("old", [False, True])
def test_ctrl_c_cleans_up_and_exits_130(old, models):
    for moment in random.Random(0).sample(range(1, 50), 25):
        reset(old)
        assert signalled_at(moment, signal.SIGINT, [*NEW, "--overwrite"]) == 130
        assert snapshot("out") in (models["old"] if old else {}, models["new"])
        assert not list(Path().glob("**/*fsdpconv-partial"))


def test_to_torch_leaves_the_old_file_or_the_new(models):
    assert run(["to-torch", "ckpt", "new.pt"]) == 0
    outcomes = []
    for moment in range(1, 70):
        Path("out.pt").write_bytes(b"old")
        status = signalled_at(moment, signal.SIGKILL, ["to-torch", "ckpt", "out.pt", "--overwrite"])
        outcomes.append([b"old", Path("new.pt").read_bytes()].index(Path("out.pt").read_bytes()))
    assert status == 0 and outcomes == sorted(outcomes) and set(outcomes) == {0, 1}
    assert not list(Path().glob(".out*"))  # What a killed run left, the next one removes.


def failing(monkeypatch, name, code, after):
    real, calls = getattr(os, name), iter(range(after))

    def call(*args):
        if next(calls, None) is None:
            raise OSError(code, os.strerror(code))
        return real(*args)

    monkeypatch.setattr(os, name, call)


@pytest.mark.parametrize(
    ("call", "code", "after", "words"),
    [
        ("pwrite", errno.ENOSPC, 1, "disk space"),
        ("fsync", errno.EIO, 1, "Cannot write"),
        ("preadv", errno.EIO, 150, ".distcp"),
    ],
)
def test_a_failing_disk_keeps_the_old_model(call, code, after, words, models, cli, monkeypatch):
    reset(old=True)
    failing(monkeypatch, call, code, after)
    assert words in cli(*NEW, "--overwrite", status=1).err
    assert snapshot("out") == models["old"] and not Path("out/.fsdpconv-partial").exists()


def test_too_little_space_is_refused_before_writing(models, cli, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10**9, 10**9, 100))
    for options in ([], ["--dry-run"]):
        assert "100 B is free" in cli(*NEW, *options, status=1).err
    assert not list(Path().glob("*out*"))


@pytest.mark.parametrize("job", [fsdpconv.convert, fsdpconv.to_torch])
def test_a_source_that_changes_mid_run_is_noticed(job, copy_case):
    copy_case(CASE)
    path = Path("ckpt/__1_0.distcp")
    with pytest.raises(fsdpconv.SourceError, match=r"__1_0\.distcp changed"):
        job("ckpt", "out", progress=lambda *_: os.utime(path, (1, 1)))
    assert not list(Path().glob("*out*"))


def without_flock(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_second_run_on_one_out_is_refused(has_flock, models, monkeypatch):
    if not has_flock:
        without_flock(monkeypatch)
    refusals = []

    def intrude(*_):
        with pytest.raises(fsdpconv.OutputError, match="Another fsdpconv") as caught:
            fsdpconv.convert("old", "out", overwrite=True)
        refusals.append(caught)

    fsdpconv.convert("ckpt", "out", model="model", max_shard_size="3kb", progress=intrude)
    assert refusals
    assert_finished(models)


def test_racing_runs_leave_one_whole_model(models):
    both = ([*NEW, "--overwrite"], ["to-safetensors", "old", "out", "--overwrite"])
    for number in range(20):
        reset(old=number % 2)
        processes = [fork(lambda words=words: sys.exit(run(words))) for words in both]
        for process in processes:
            process.join()
        assert sorted(process.exitcode for process in processes) in ([0, 0], [0, 1])
        assert visible() in models.values()


def test_everything_works_without_the_posix_only_calls(models, monkeypatch):
    for name in ("preadv", "pwrite", "posix_fallocate", "posix_fadvise", "sched_getaffinity", "link"):
        monkeypatch.delattr(os, name)
    monkeypatch.setitem(sys.modules, "fcntl", None)
    reset(old=True)
    assert run([*NEW[:-1], "4", "--overwrite", "--verify"]) == 0
    assert_finished(models)


def test_mounts_that_refuse_fallocate_fsync_and_flock_work_and_a_dead_holder_is_outlived(models, monkeypatch):
    failing(monkeypatch, "posix_fallocate", errno.EOPNOTSUPP, 0)
    failing(monkeypatch, "fsync", errno.EINVAL, 0)
    without_flock(monkeypatch)
    assert signalled_at(30, signal.SIGKILL, NEW) == -signal.SIGKILL
    assert Path(".out.fsdpconv-partial/lock.holder").exists()
    assert run(NEW) == 0
    assert_finished(models)


def test_overwrite_replaces_the_weight_set_and_nothing_else(models, cli):
    reset(old=True)
    theirs = {"README.md": b"mine", "vae.safetensors": b"mine", "pytorch_model.bin": b"mine", "logs/a.txt": b"mine"}
    Path("out/logs").mkdir()
    for name, data in (theirs | {"model-00007-of-00009.safetensors": b"", "adapter_config.json": b"{}"}).items():
        Path("out", name).write_bytes(data)
    assert "--overwrite" in cli(*NEW, status=1).err
    cli(*NEW, "--overwrite")
    assert snapshot("out") == models["new"] | theirs


def test_overwrite_replaces_a_link_and_not_its_target(models, cli):
    Path("out").mkdir()
    Path("out/config.json").symlink_to("../old/config.json")
    cli(*NEW, "--overwrite")
    assert snapshot("old") == models["old"] and snapshot("out") == models["new"]


@pytest.mark.parametrize("case", ["dcp-llama-tied", "ranks-verl-fsdp2", "hfshard-uneven", "dcp-moe-fused-experts"])
def test_a_checkpoint_is_never_out(case, cli):
    before = snapshot(shutil.copytree(CASES / case / "ckpt", "node1"))
    assert "forget OUT" in cli("to-safetensors", CASES / case / "ckpt", "node1", "--overwrite", status=1).err
    assert snapshot("node1") == before


def test_files_that_are_being_read_are_never_replaced(models, cli):
    assert "being read" in cli("to-safetensors", "old", "old", "--overwrite", status=1).err
    assert "being read" in cli("to-safetensors", "ckpt", "new", "--model", "new", "--overwrite", status=1).err
    torch.save({"w": torch.ones(1)}, "w.pt")
    assert "being read" in cli("to-torch", "w.pt", "w.pt", "--overwrite", status=1).err
    assert {"old": snapshot("old"), "new": snapshot("new")} == models


def test_bin_shards_convert_into_their_own_folder(copy_case, cli):
    copy_case("bin-sharded-llama-bf16")
    before = snapshot("ckpt")
    assert "config.json" in cli("to-safetensors", "ckpt", "ckpt", "--overwrite", "--dtype", "fp32", status=1).err
    assert snapshot("ckpt") == before
    for _ in range(2):
        cli("to-safetensors", "ckpt", "ckpt", "--overwrite")
    added = snapshot("ckpt").items() - before.items()
    assert {name for name, _ in added} == {"model.safetensors", "model.safetensors.index.json"}
    assert before.items() < snapshot("ckpt").items()
    assert_matches_case("ckpt", "bin-sharded-llama-bf16")


def test_files_get_the_users_umask(models):
    previous = os.umask(0o027)
    try:
        assert run(NEW) == run(["to-torch", "ckpt", "out/model.pt"]) == 0
    finally:
        os.umask(previous)
    assert stat.S_IMODE(Path("out").stat().st_mode) == 0o750
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("out").iterdir()} == {0o640}


def test_verify_reads_the_result_back(models, cli, monkeypatch):
    write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: write(file, bytes(data[:-1]) + b"?", offset))
    assert "reads back differently" in cli(*NEW, "--verify", status=1).err
    assert not Path("out").exists()


def test_a_rewrite_that_keeps_the_size_and_the_date_is_noticed(copy_case):
    def rewrite(*_):
        before = os.stat("ckpt/__1_0.distcp")
        time.sleep(0.02)  # A file system's clock is coarse.
        Path("ckpt/__1_0.distcp").write_bytes(Path("ckpt/__1_0.distcp").read_bytes())
        os.utime("ckpt/__1_0.distcp", ns=(before.st_atime_ns, before.st_mtime_ns))

    copy_case(CASE)
    with pytest.raises(fsdpconv.SourceError, match="changed"):
        fsdpconv.convert("ckpt", "out", threads=1, progress=rewrite)


def test_the_new_config_never_makes_old_pickles_load(models):
    for moment in range(1, 200):
        reset(old=False)
        os.mkdir("out")
        shutil.copy("old/config.json", "out")
        torch.save({}, "out/pytorch_model.bin")
        if signalled_at(moment, signal.SIGKILL, [*NEW, "--overwrite"]) == 0:
            break
        found = visible()
        assert found.get("config.json") != models["new"]["config.json"] or "model.safetensors.index.json" in found
    assert 20 < moment < 199


def test_nothing_is_written_through_a_linked_subfolder(models, cli):
    for folder in ("model/additional_chat_templates", "elsewhere", "out"):
        os.mkdir(folder)
    Path("model/additional_chat_templates/tools.jinja").write_text("new")
    Path("elsewhere/tools.jinja").write_text("old")
    os.symlink("../elsewhere", "out/additional_chat_templates")
    assert "behind a link" in cli(*NEW, "--overwrite", status=1).err
    assert Path("elsewhere/tools.jinja").read_text() == "old"


def test_sigterm_leaves_nothing():
    save_dcp({"fc.weight": torch.rand(2, 2)})
    script = "import os, fsdpconv.cli.main as cli; write = os.pwrite\n"
    script += "os.pwrite = lambda *args: os.kill(os.getpid(), 15) or write(*args); cli.main()"
    done = subprocess.run([sys.executable, "-c", script, "to-torch", "ckpt", "out.pt"], capture_output=True)
    assert (done.returncode, done.stderr, os.listdir()) == (143, b"", ["ckpt"])
