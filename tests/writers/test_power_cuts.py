"""No power is cut here. The order of the flushes, renames and removals shows what a cut would leave."""

import os
import shutil
import stat
from pathlib import Path

import pytest
import torch

import fsdpconv
from fsdpconv.writers.sinks.local import write_back
from tests.support.common import save_dcp

OUT = "results/out"
SMALL = ["--max-shard-size", "4kb"]
JOBS = {
    "to-safetensors": [["to-safetensors", "ckpt", OUT, *SMALL]],
    "average": [["average", "ckpt", "old", OUT, *SMALL]],
    "workers": [["to-safetensors", "ckpt", OUT, *SMALL, "--part", f"{part}/2"] for part in (0, 1)],
    "to-torch": [["to-torch", "ckpt", OUT]],
}


def files_of(path):
    return [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]


def identities(paths):
    """An inode's number alone is given out again after a removal."""
    return {identity(path.stat()) for path in paths}


def identity(status):
    return (status.st_ino,) if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_mtime_ns)


@pytest.fixture
def events(monkeypatch):
    """What was flushed, and what OUT held at that moment."""
    for folder, value in (("old", 1.0), ("ckpt", 2.0)):
        save_dcp({f"{name}.weight": torch.full((30, 30), value) for name in "abc"}, folder)
    Path("results").mkdir()
    flushes, real = [], os.fsync

    def fsync(descriptor):
        real(descriptor)
        held = [path for path in files_of(Path(OUT)) if not any(part.startswith(".") for part in path.parts)]
        flushes.append((identity(os.fstat(descriptor)), identities(held)))

    monkeypatch.setattr(os, "fsync", fsync)
    return flushes


@pytest.mark.parametrize("overwrites", [False, True])
@pytest.mark.parametrize("job", JOBS)
def test_new_files_are_flushed_while_the_old_are_whole_and_their_folder_after(job, overwrites, events, cli):
    if overwrites:
        (fsdpconv.to_torch if job == "to-torch" else fsdpconv.convert)("old", OUT, fsync=False)
    old = identities(files_of(Path(OUT)))
    for line in JOBS[job]:
        cli(*line, "--overwrite")
    new = identities(files_of(Path(OUT)))
    assert new and new <= {flushed for flushed, held in events if held == old}
    folder = Path(OUT) if overwrites and job != "to-torch" else Path("results")
    assert (identity(folder.stat()), new) in events


@pytest.mark.parametrize("job", JOBS)
def test_flushing_can_be_declined(job, events, cli):
    for line in JOBS[job]:
        cli(*line, "--no-fsync")
    assert files_of(Path(OUT)) and not events
    assert "contradict" in cli(*JOBS[job][0], "--fsync", "--no-fsync", status=2).err


def test_the_last_worker_flushes_what_another_did_not(events):
    fsdpconv.convert("ckpt", OUT, max_shard_size=4000, part="0/2", fsync=False)
    fsdpconv.convert("ckpt", OUT, max_shard_size=4000, part="1/2")
    assert identities(files_of(Path(OUT))) <= {flushed for flushed, held in events if not held}


def test_a_step_that_was_converted_without_a_flush_gets_one(events):
    shutil.copytree("ckpt", "run/step-1")
    fsdpconv.convert("run", OUT, step="all", fsync=False)
    assert fsdpconv.convert("run", OUT, step="all").steps[0].status == "skipped"
    assert identities(files_of(Path(OUT))) <= {flushed for flushed, _ in events}


@pytest.mark.parametrize("fsync", [True, False])
def test_little_of_a_file_is_ever_waiting_for_the_disk(fsync, monkeypatch):
    calls, real = [], write_back._sync_file_range()
    monkeypatch.setattr(write_back, "_sync_file_range", lambda: lambda *call: calls.append(call) or real(*call))
    monkeypatch.setattr(write_back, "_MOST_DIRTY", 16 << 20)
    torch.save({"weight": torch.ones(20 << 20)}, "model.pt")
    fsdpconv.convert("model.pt", "out", fsync=fsync)
    sent, awaited = (sum(stop - start for _, start, stop, flags in calls if flags == kind) >> 20 for kind in (2, 7))
    assert (sent >= 64 and sent - 16 <= awaited) if fsync else not calls
