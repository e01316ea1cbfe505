"""Reading from S3, with the requests counted."""

import os
from pathlib import Path

import pytest
import s3fs
import torch
from safetensors.torch import save_file

import fsdpconv
from tests.support.common import CASES, assert_matches_case, assert_same, read_folder, save_dcp, snapshot


@pytest.mark.parametrize(
    "case",
    [
        "dcp-fsdp-tp-2x2",
        "dcp-zstd",
        "dcp-safetensors-format-bytes",
        "ranks-verl-fsdp2",
        "bin-legacy-nonzip",
        "hfshard-save-pretrained",
    ],
)
def test_every_kind_of_file_converts_from_s3(case, s3, cli):
    url = s3.upload(CASES / case / "ckpt")
    cli("to-safetensors", f"{url}/", "out", "--verify")
    assert_matches_case("out", case)
    assert not [name for name, *_ in s3.reads if name.startswith(("optim", "extra_state"))]
    fsdpconv.convert(CASES / case / "ckpt", "local")
    assert snapshot("out") == snapshot("local")


def test_requests_are_few_and_large_and_never_for_the_optimizer(s3):
    weights = {"large.weight": torch.rand(5000, 2000)} | {f"layers.{n}.weight": torch.rand(30, 30) for n in range(500)}
    moments = {name: {"exp_avg": torch.rand(200, 100)} for name in list(weights)[:50]}
    save_dcp({"model": weights, "optimizer": {"state": moments}})
    items = torch.distributed.checkpoint.FileSystemReader("ckpt").read_metadata().storage_data
    needed = [
        (info.offset, info.offset + info.length) for index, info in items.items() if index.fqn.startswith("model.")
    ]
    forbidden = [
        (info.offset, info.offset + info.length) for index, info in items.items() if index.fqn.startswith("optimizer.")
    ]
    fsdpconv.convert(s3.upload("ckpt"), "out")
    assert_same(read_folder("out"), weights)
    reads = [(start, stop) for name, start, stop in s3.reads if name.endswith(".distcp")]
    assert not any(start < last and first < stop for start, stop in reads for first, last in forbidden)
    assert len(reads) < 25
    assert sum(stop - start for start, stop in reads) < 1.01 * sum(stop - start for start, stop in needed)


def test_passing_failures_are_retried_and_lasting_ones_explained(s3, cli):
    url, failures = (
        s3.upload(CASES / "dcp-llama-uneven/ckpt"),
        ["500 InternalError", None, "503 SlowDown", "503 SlowDown"],
    )
    s3.before_read = lambda: failures.pop() if failures else None
    cli("to-safetensors", url, "out")
    assert_matches_case("out", "dcp-llama-uneven")
    s3.before_read = lambda: "403 AccessDenied"
    assert "credentials" in cli("to-safetensors", url, "refused", status=1).err
    assert "does not exist" in cli("inspect", f"{url}-typo", status=1).err
    assert os.listdir() == ["out"]


def test_an_object_that_is_replaced_mid_run_is_noticed(s3):
    save_dcp({"w": torch.zeros(9, 9)}, "old")
    save_dcp({"w": torch.ones(9, 9)}, "new")
    with pytest.raises(fsdpconv.SourceError, match="changed"):
        fsdpconv.convert(s3.upload("old"), "out", progress=lambda *_: s3.upload("new"))
    assert not Path("out").exists()


def test_an_answer_that_is_too_short_is_asked_for_again(s3, monkeypatch):
    url, whole, cuts = s3.upload(CASES / "dcp-llama-uneven/ckpt"), s3fs.S3FileSystem._cat_file, [1, 0, 1, 0, 1]

    async def cut_short(self, path, **window):
        data = await whole(self, path, **window)
        return data[: len(data) - cuts.pop()] if cuts else data

    monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", cut_short)
    fsdpconv.convert(url, "out")
    assert not cuts
    assert_matches_case("out", "dcp-llama-uneven")


def test_a_read_that_the_network_broke_is_resumed(s3):
    save_dcp(weights := {f"{name}.weight": torch.rand(30, 30) for name in "ab"})
    url = s3.upload("ckpt")
    s3.before_read = lambda: "500 InternalError" if list(Path().rglob("model-*.safetensors")) else None
    with pytest.raises(fsdpconv.SourceError, match="--resume"):
        fsdpconv.convert(url, "out", max_shard_size=4000, resume=True)
    s3.before_read = lambda: None
    assert "Kept 1 finished shard" in fsdpconv.convert(url, "out", max_shard_size=4000, resume=True).notes[0]
    assert_same(read_folder("out"), weights)


def test_an_archived_object_is_not_asked_for_again(s3):
    save_dcp({"a.weight": torch.rand(3, 3)})
    url = s3.upload("ckpt")
    s3.before_read = lambda: "403 InvalidObjectState"  # Amazon's answer for an object in Glacier.
    with pytest.raises(fsdpconv.SourceError, match="archived: restore it"):
        fsdpconv.inspect(url)
    assert len(s3.reads) == 1


def test_a_presigned_url_opens_and_its_signature_is_not_shown(s3, cli):
    save_file(weights := {"a.weight": torch.rand(3, 3)}, "model.safetensors")
    s3.upload(".")
    url = s3.presigned("run/model.safetensors")
    said = cli("to-safetensors", url, "out").text + cli("inspect", url.replace("run/", "other/"), status=1).text
    assert_same(read_folder("out"), weights)
    assert "Signature" in url and "Signature=" not in said
