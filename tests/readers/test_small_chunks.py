"""The native reading of many small ranges gives the values, and the refusals, that Python's does."""

import random
from array import array
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fsdpconv
from fsdpconv.readers.dcp import small_chunks
from fsdpconv.tensors import kernels
from tests.support.common import assert_same, on_gloo, read_folder, save_dcp

pytestmark = pytest.mark.filterwarnings("ignore")
LAST = "experts.39.weight"


@pytest.fixture
def weights():
    """The last rank has fewer rows."""
    torch.manual_seed(0)
    tensors = {f"experts.{number}.weight": torch.rand(10, 300) for number in range(40)}

    def save(rank):
        mesh = init_device_mesh("cpu", (3,))
        save_dcp({name: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for name, t in tensors.items()})

    on_gloo(3, save)
    return tensors


@pytest.fixture(params=["native", "python"])
def path(request, monkeypatch):
    assert kernels.read_chunks and kernels.read_runs
    if request.param == "python":
        monkeypatch.setattr(kernels, "read_chunks", None)
        monkeypatch.setattr(kernels, "read_runs", None)
    return request.param


def test_few_chunks_become_objects(weights, path, monkeypatch):
    made, make = [], small_chunks.ZipChunk
    monkeypatch.setattr(small_chunks, "ZipChunk", lambda *arguments: made.append(1) or make(*arguments))
    fsdpconv.convert("ckpt", "out")
    assert_same(read_folder("out"), weights)
    assert len(made) < 20 if path == "native" else len(made) == 120


def test_ranges_that_cut_through_chunks(weights, path):
    rng = random.Random(0)
    with fsdpconv.open_checkpoint("ckpt") as checkpoint:
        for name, weight in weights.items():
            start, stop = sorted(rng.sample(range(3001), 2))
            lazy = checkpoint[name]._tensor
            assert lazy.read(start, stop - start) == weight.view(-1)[start:stop].numpy().tobytes()
    with pytest.raises(fsdpconv.SourceError, match="closed"):
        lazy.read()


@pytest.mark.parametrize("part", ["header", "data", "descriptor", "crc", "end"])
def test_damage_to_any_part_of_a_chunk_is_refused(weights, path, part):
    places = dcp.FileSystemReader("ckpt").read_metadata().storage_data
    place = next(place for index, place in places.items() if index.fqn == LAST and index.offset[0] == 4)
    data = bytearray((file := Path("ckpt", place.relative_path)).read_bytes())
    start = data.index(weights[LAST][4:8].numpy().tobytes(), place.offset)
    ends = {"header": place.offset, "data": start + 9, "descriptor": start + 4800, "crc": start + 4805}
    data[ends.get(part, place.offset + place.length - 22)] ^= 1
    file.write_bytes(data)
    with pytest.raises(fsdpconv.DamagedError, match=LAST):
        fsdpconv.convert("ckpt", "out")
    assert not fsdpconv.check("ckpt").ok


def test_a_transposed_matrix_is_read_by_its_columns_and_checked(path):
    torch.save({"weight": (weight := torch.rand(6000, 4000).T)}, "model.pt")
    fsdpconv.convert("model.pt", "out")
    assert_same(read_folder("out"), {"weight": weight})
    with open("model.pt", "r+b") as file:
        file.seek(50_000_000)
        file.write(b"\0\0")
    with pytest.raises(fsdpconv.DamagedError, match="CRC"):
        fsdpconv.convert("model.pt", "out", overwrite=True)


def test_the_routines_keep_within_their_buffers_whatever_they_are_told():
    rng = random.Random(0)
    Path("file").write_bytes(rng.randbytes(5000))

    def number():
        return rng.choice([-1, 0, 1, 2, 3, 30, 100, 4999, 1 << 14, 1 << 31, (1 << 63) - 1])

    def column():
        return array("q", [number() for _ in range(rng.randrange(4))])

    with open("file", "rb") as file:
        for _ in range(20_000):
            out = memoryview(guarded := bytearray(b"\xaa" * 400))[100 : 100 + rng.choice([0, 1, 70, 200])]
            columns = column(), column(), column(), array("q", [file.fileno()] * rng.randrange(4))
            assert kernels.read_chunks(column(), columns, bytes(rng.choice([0, 9, 20_000])), number(), 1, out) <= 0
            kernels.read_runs(file.fileno(), number(), number(), number(), out)
            assert guarded[:100] + guarded[300:] == b"\xaa" * 200
