"""The folder of to-dcp: its chunks and names, and that it is written as safely as any other result."""

import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import fsdpconv
from fsdpconv.writers.layouts import dcp_files
from tests.support.common import CASES, assert_same, language_model, read_folder, save_dcp, snapshot
from tests.support.families import FAMILIES, publish
from tests.support.training import read_dcp

pytestmark = pytest.mark.filterwarnings("ignore")
RUN = CASES / "zero-2-trainer/ckpt/checkpoint-1"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_published_model_gets_the_names_of_its_state_dict_and_goes_back(family):
    published = publish(model := FAMILIES[family]())
    fsdpconv.to_dcp("republished", "out")
    assert_same(read_dcp("out"), {f"model.{name}": tensor for name, tensor in model.state_dict().items()})
    fsdpconv.convert("out", "back")
    assert_same(read_folder("back"), published)


@pytest.mark.parametrize("threads", [1, 4])
def test_chunks_tile_each_tensor_and_are_whole_torch_files(threads, monkeypatch):
    monkeypatch.setattr(dcp_files, "_CHUNK_BYTES", 4000)
    monkeypatch.setattr("fsdpconv.writers.streaming._REMOTE_TASK_BYTES", 1)
    torch.manual_seed(0)
    shapes = [(), (0, 3), (2501,), (37, 100), (3, 11, 250), (2, 1, 1001)]
    tensors = {f"{number}.weight": torch.rand(shape) for number, shape in enumerate(shapes)}
    tensors |= {"codes": torch.rand(5001).to(torch.float8_e5m2), "mask": torch.rand(3) > 0.5}
    save_file(tensors, "model.safetensors")
    fsdpconv.to_dcp("model.safetensors", "out", max_shard_size="30kB", threads=threads, verify=True)
    assert_same(read_dcp("out"), {f"model.{name}": tensor for name, tensor in tensors.items()})
    for place in dcp.FileSystemReader("out").read_metadata().storage_data.values():
        item = io.BytesIO(Path("out", place.relative_path).read_bytes()[place.offset :][: place.length])
        assert torch.load(item, weights_only=True).nbytes <= 4000 and zipfile.ZipFile(item).testzip() is None
    assert len(sizes := [path.stat().st_size for path in Path("out").glob("*.distcp")]) > 1 and max(sizes) <= 30_000


def test_a_compressed_source():
    from torch.distributed.checkpoint._extension import ZStandard

    save_dcp({"weight": (weight := torch.rand(3000, 3000))}, _extensions=[ZStandard()])
    fsdpconv.to_dcp("ckpt", "out")
    assert_same(read_dcp("out"), {"model.weight": weight})


def test_a_tied_tensor_is_stored_once():
    language_model(tie_word_embeddings=True).save_pretrained("base")
    fsdpconv.to_dcp("base", "out")
    places = {index.fqn: place for index, place in dcp.FileSystemReader("out").read_metadata().storage_data.items()}
    assert places["model.lm_head.weight"] == places["model.model.embed_tokens.weight"]


@pytest.mark.parametrize("out", ["out", "memory://bucket/out"])
def test_overwrite_leaves_nothing_of_an_earlier_result(out):
    files, root = fsspec.url_to_fs(out)
    for number, options in enumerate(
        [
            {"for_": "accelerate"},
            {"for_": "accelerate", "optimizer": False},
            {"for_": "megatron", "optimizer": False},
            {},
        ]
    ):
        fsdpconv.to_dcp(RUN, out, overwrite=True, max_shard_size=10_000 * (number + 1), **options)
        fsdpconv.to_dcp(RUN, f"fresh{number}", max_shard_size=10_000 * (number + 1), **options)
        assert {name[len(root) + 1 :]: files.cat(name) for name in files.find(root)} == snapshot(f"fresh{number}")
        assert {name.rpartition("/")[2] for name in files.ls(root, detail=False)} == set(os.listdir(f"fresh{number}"))
    with pytest.raises(fsdpconv.OutputError, match="--overwrite"):
        fsdpconv.to_dcp(RUN, out)
    with pytest.raises(fsdpconv.OutputError, match="checkpoint"):
        fsdpconv.convert(RUN, out, overwrite=True)
    files.rm(root, recursive=True)


@pytest.mark.parametrize("name", ["optimizer.pt", "trainer_state.json", "iter_0000010/common.pt", "__0_0.distcp"])
def test_a_trainers_folder_is_never_out(name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("{}")
    with pytest.raises(fsdpconv.OutputError, match="Did you forget OUT"):
        fsdpconv.to_dcp(RUN, "out", overwrite=True)
    assert snapshot("out") == {name: b"{}"}


@pytest.mark.parametrize("target", ["torch", "accelerate"])
def test_a_result_is_not_its_own_source(target):
    language_model().save_pretrained("base")
    for _ in range(2):
        fsdpconv.to_dcp("base", "base/out", for_=target, overwrite=True)
    for source in ("base", "base/out"):
        with pytest.raises(fsdpconv.OutputError):
            fsdpconv.to_dcp(source, source, for_=target, overwrite=True)


def test_workers_write_the_same_bytes():
    options = {"for_": "accelerate", "max_shard_size": "20kB"}
    fsdpconv.to_dcp(RUN, "alone", **options)
    assert [fsdpconv.to_dcp(RUN, "out", part=f"{part}/3", **options).complete for part in range(3)] == [0, 0, 1]
    assert snapshot("out") == snapshot("alone")
    assert "already holds" in fsdpconv.to_dcp(RUN, "out", resume=True, **options).notes[-1]


def test_torch_is_not_imported():
    code = "import sys, fsdpconv; fsdpconv.to_dcp(sys.argv[1], 'out'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, CASES / "ranks-verl-fsdp2/ckpt"], check=True)
