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
    return saved_by_three_ranks(experts(40))


def experts(count):
    torch.manual_seed(0)
    return {f"experts.{number}.weight": torch.rand(10, 300) for number in range(count)}


def saved_by_three_ranks(tensors):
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


def test_neighbours_of_many_kinds_are_read_in_few_calls(monkeypatch):
    tensors = experts(300)
    for number in range(0, 300, 3):
        tensors[f"experts.{number}.weight"] = torch.rand(300, 7)
    tensors["experts.100.weight"] = torch.rand(9, 40_000)
    tensors["experts.200.weight"] = torch.randint(9, (10, 300), dtype=torch.int32)
    saved_by_three_ranks(tensors)
    calls, read = [], kernels.read_chunks
    monkeypatch.setattr(kernels, "read_chunks", lambda *arguments: calls.append(1) or read(*arguments))
    fsdpconv.convert("ckpt", "out", threads=1)
    assert_same(read_folder("out"), tensors)
    assert 5 < len(calls) < 150


@pytest.mark.parametrize(
    ("rows", "value", "message"),
    [(slice(4, 8), 0, "all zero on rank 1"), (slice(10), 0, "nothing but zeros"), (9, torch.nan, "NaN")],
)
def test_values_are_judged_in_the_middle_of_a_batch(path, rows, value, message):
    (tensors := experts(150))["experts.100.weight"][rows] = value
    saved_by_three_ranks(tensors)
    with pytest.raises(fsdpconv.Error, match=f"experts.100.weight.*{message}|{message}.*experts.100.weight"):
        fsdpconv.convert("ckpt", "out", strict=True, allow=["no-config", "no-tokenizer"])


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
            groups = [(column(), bytes(rng.choice([0, 9, 20_000])), number(), number(), 1) for _ in column()]
            assert kernels.read_chunks(groups, columns, out) <= 0
            kernels.read_runs(file.fileno(), number(), number(), number(), out)
            assert guarded[:100] + guarded[300:] == b"\xaa" * 200
