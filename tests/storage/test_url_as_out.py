"""Writing to S3, and to any other fsspec URL."""

import io
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch

import fsdpconv
from tests.support.common import FIXTURES, assert_same, save_dcp, snapshot

EXAMPLE = {"src": FIXTURES / "example/checkpoint-100", "model": FIXTURES / "example/base-model"}
KILLED = """import os, sys, fsdpconv
from aiobotocore.client import AioBaseClient
calls, real = [], AioBaseClient._make_api_call
async def counted(self, method, arguments):
    calls.extend([method] * method.startswith(("Put", "Upload", "Complete", "Delete")))
    if len(calls) > int(sys.argv[1]):
        os.kill(os.getpid(), 9)
    return await real(self, method, arguments)
AioBaseClient._make_api_call = counted
fsdpconv.convert("ckpt", sys.argv[2], max_shard_size=4000, overwrite=True)
"""


def local(*arguments, **options):
    fsdpconv.convert(*arguments, out="local", overwrite=True, **options)
    return snapshot("local")


def save(value):
    save_dcp({f"{name}.weight": torch.full((30, 30), value) for name in "abc"})


@pytest.mark.parametrize("size", ["5GB", "6kB"])
def test_the_objects_are_the_files_of_a_local_result(size, s3):
    assert fsdpconv.convert(out=f"{s3.url}/out/", max_shard_size=size, verify=True, **EXAMPLE).complete
    assert os.listdir() == [] and s3.download("out") == local(max_shard_size=size, **EXAMPLE)
    with pytest.raises(fsdpconv.OutputError, match="--overwrite"):
        fsdpconv.convert(out=f"{s3.url}/out", **EXAMPLE)
    assert (
        "already holds" in fsdpconv.convert(out=f"{s3.url}/out", max_shard_size=size, resume=True, **EXAMPLE).notes[-1]
    )
    fsdpconv.convert(out=f"{s3.url}/out", max_shard_size="9kB", overwrite=True, **EXAMPLE)
    assert s3.download("out") == local(max_shard_size="9kB", **EXAMPLE) and not s3.unfinished()


def test_a_file_of_several_parts_from_one_bucket_into_it(s3):
    save_dcp(weights := {"a.weight": torch.rand(3000, 3001)})
    source = s3.upload("ckpt")
    fsdpconv.convert(source, f"{s3.url}/out")
    assert s3.download("out") == local("ckpt")
    fsdpconv.to_torch(source, f"{s3.url}/one/model.pt")
    assert_same(torch.load(io.BytesIO(s3.download("one")["model.pt"])), weights)
    with pytest.raises(fsdpconv.OutputError, match="Did you forget OUT"):
        fsdpconv.convert("ckpt", source, overwrite=True)


@pytest.mark.parametrize(("has_old", "moment"), [(False, 3), (False, 6), (False, 11), (True, 3), (True, 6)])
def test_a_kill_leaves_no_mix_and_the_next_run_no_orphans(has_old, moment, s3):
    out, old = f"{s3.url}/out", None
    if has_old:
        save(1.0)
        fsdpconv.convert("ckpt", out, max_shard_size=4000)
        old = s3.download("out")
    save(2.0)
    killed = subprocess.run([sys.executable, "-c", KILLED, str(moment), out], env=os.environ | s3.variables)
    assert killed.returncode == -9
    left = {name: data for name, data in s3.download("out").items() if not name.startswith(".")}
    assert left == old or "model.safetensors.index.json" not in left
    result = fsdpconv.convert("ckpt", out, max_shard_size=4000, resume=True, overwrite=has_old)
    assert s3.download("out") == local("ckpt", max_shard_size=4000) and not s3.unfinished()
    assert any("Kept" in note for note in result.notes) == (not has_old and moment > 3)


@pytest.mark.parametrize("size", ["5GB", "4kB"])
def test_a_damaged_source_costs_neither_the_old_model_nor_storage(size, s3):
    save(1.0)
    fsdpconv.convert("ckpt", f"{s3.url}/out", max_shard_size=size)
    old, path = s3.download("out"), Path("ckpt/__0_0.distcp")
    head, _, tail = path.read_bytes().rpartition(b"\0\0\x80?")
    path.write_bytes(head + b"flip" + tail)
    with pytest.raises(fsdpconv.DamagedError):
        fsdpconv.convert("ckpt", f"{s3.url}/out", max_shard_size=size, overwrite=True)
    assert old.items() <= s3.download("out").items() and not s3.unfinished()


@pytest.mark.parametrize("size", ["5GB", "4kB"])
def test_workers(size, s3):
    save(1.0)
    results = [fsdpconv.convert("ckpt", f"{s3.url}/out", max_shard_size=size, part=f"{n}/2") for n in (1, 0)]
    assert [result.complete for result in results] == [False, True]
    assert s3.download("out") == local("ckpt", max_shard_size=size)
    save(2.0)
    for n in (0, 1):
        fsdpconv.convert("ckpt", f"{s3.url}/out", max_shard_size=size, part=f"{n}/2", overwrite=True)
    assert s3.download("out") == local("ckpt", max_shard_size=size)


def test_every_step_of_a_run_on_s3_into_s3(s3):
    for step in (1, 2):
        save_dcp({"a.weight": torch.rand(3, 3)}, f"steps/step-{step}")
    run = s3.upload("steps")
    for status in ("converted", "skipped"):
        assert [step.status for step in fsdpconv.convert(run, f"{s3.url}/out", step="all").steps] == [status] * 2
    with pytest.raises(fsdpconv.OutputError, match="own steps"):
        fsdpconv.convert(run, run.replace("s3:", "s3a:"), step="all", overwrite=True)
    assert s3.download("out/step-2") == local("steps/step-2")


def test_another_file_system_and_a_bucket_that_is_not_there(s3, tmp_path):
    url, files = f"memory://{tmp_path.name}/out", fsspec.filesystem("memory")
    for size in ("5GB", "6kB"):
        fsdpconv.convert(out=url, max_shard_size=size, overwrite=True, **EXAMPLE)
        held = {path.rpartition("/out/")[2]: files.cat(path) for path in files.find(url)}
        assert held == local(max_shard_size=size, **EXAMPLE)
    with pytest.raises(fsdpconv.OutputError, match="Cannot write"):
        fsdpconv.convert(out=f"{s3.url}-typo/out", **EXAMPLE)
