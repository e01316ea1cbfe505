"""Writing to stores other than S3, for which fsspec's store in memory stands."""

import shutil

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import fsdpconv
from tests.support.common import save_dcp, snapshot

SMALL = {"max_shard_size": 4000}


@pytest.fixture
def store():
    save_dcp({f"{name}.weight": torch.rand(30, 30) for name in "abc"})
    fsdpconv.convert("ckpt", "local", **SMALL)
    files = fsspec.filesystem("memory")
    files.store.clear()  # There is one for the process, and other tests write to it too.
    files.pseudo_dirs[:] = [""]
    return files


def held(store):
    return {path: store.cat_file(path) for path in store.find("/")}


def result_at(folder):
    return {f"/{folder}/{name}": data for name, data in snapshot("local").items()}


@pytest.mark.parametrize("name", ["sweep[1]", "sweep*", "sweep?"])
def test_a_name_that_looks_like_a_pattern_matches_nothing_else(name, store):
    theirs = {f"/sweep1/out/.fsdpconv-partial/{file}.tmp": b"another job's" for file in snapshot("local")}
    store.pipe(theirs)
    for options in ({}, SMALL):
        fsdpconv.convert("ckpt", f"memory://{name}/out", overwrite=True, **options)
    assert held(store) == theirs | result_at(f"{name}/out")
    assert fsdpconv.diff(f"memory://{name}/out", "local").equal


def test_a_copy_that_has_only_begun_keeps_its_source(store, monkeypatch):
    """adlfs returns from cp_file while Azure is still copying. Until then the new blob is empty."""
    pending, copy = [], MemoryFileSystem.cp_file

    def begin(self, source, target):
        self.pipe_file(target, b"")
        pending.append((source, target))

    monkeypatch.setattr(MemoryFileSystem, "cp_file", begin)
    monkeypatch.setattr("time.sleep", lambda _: copy(store, *pending.pop()))
    fsdpconv.convert("ckpt", "memory://out", **SMALL)
    assert held(store) == result_at("out")


def test_what_a_stopped_job_left_of_a_removed_step_goes_and_another_jobs_work_stays(store):
    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    for run, step in (("other", 5), ("run", 10)):
        shutil.copytree("ckpt", f"{run}/step-{step}")
        with pytest.raises(KeyboardInterrupt):
            fsdpconv.convert(run, "memory://out", step="all", progress=stop, **SMALL)
    theirs = {path: data for path, data in held(store).items() if "/step-5/" in path}
    assert theirs and theirs != held(store)
    shutil.move("run/step-10", "run/step-20")
    fsdpconv.convert("run", "memory://out", step="all", **SMALL)
    assert held(store) == theirs | result_at("out/step-20")
