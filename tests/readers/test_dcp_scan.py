"""The quick way through a large .metadata, against Python's own unpickler with torch's classes, and our general one."""

import pickle
import random
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo

import fsdpconv
from fsdpconv.containers import unpickler
from fsdpconv.readers.dcp.items import Items
from fsdpconv.readers.dcp.scan import scan
from fsdpconv.storage.open_files import OpenFiles
from tests.support.common import CASES, assert_matches_case


def random_metadata(rng, tensors):
    """Strings and sizes are now shared, now copied, as they are after a gather from other ranks."""
    entries, paths, placed = {}, {}, []
    for number in range(tensors):
        name = f"model.{'é”' * rng.choice([0, 0, 0, 9])}w{number}"
        paths[name] = ("model", name[6:], *[number] * rng.choice([0, 0, 1]))
        if rng.random() < 0.05:
            entries[name] = md.BytesStorageMetadata()
            placed.append((0, name, None))
            continue
        rest, ranks = rng.choice([(), (7,), (300, 70000), (1, 2, 3)]), rng.choice([1, 4, 4, 9])
        chunks = [
            md.ChunkStorageMetadata(torch.Size([200 * n, *[0] * len(rest)]), torch.Size([200, *rest]))
            for n in range(ranks)
        ]
        properties = md.TensorProperties(dtype=rng.choice([torch.float32, torch.bfloat16]))
        entries[name] = md.TensorStorageMetadata(properties, torch.Size([200 * ranks, *rest]), chunks)
        placed += [(rank, name, chunk.offsets) for rank, chunk in enumerate(chunks)]
    storage, files, sharing = {}, [f"__{rank}_0.distcp" for rank in range(9)], rng.choice([0, 0.5, 1])
    for rank, name, corner in sorted(placed, key=lambda item: item[0]):
        index = md.MetadataIndex(name if rng.random() < sharing else name.encode().decode(), corner, rank)
        if corner is not None and rng.random() < sharing:
            object.__setattr__(index, "offset", corner)
        numbers = (rng.randrange(1 << rng.choice([8, 16, 31, 33, 41])) for _ in range(2))
        storage[index] = _StorageInfo(files[rank], *numbers, ["stream.zstd/1"] if rng.random() < 0.01 else None)
    return md.Metadata(entries, paths, storage)


def scanned(data):
    Path(".metadata").write_bytes(data)
    with OpenFiles() as files:
        return scan(files.place(".metadata").open())


def plain(value):
    if isinstance(value, unpickler.Record):
        return value.kind, plain(value.args), plain(value.state)
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def contents(fields):
    items = fields["storage_data"]
    if not isinstance(items, Items):
        records, items = items, Items()
        for pair in records.items():
            items.add(*pair)
    others = plain({key: value for key, value in fields.items() if key != "storage_data"})
    return others, len(items), items.ends, [items.of(name) for name in fields["state_dict_metadata"]]


@pytest.mark.parametrize("seed", range(12))
def test_it_finds_what_was_pickled(seed):
    rng = random.Random(seed)
    metadata = random_metadata(rng, rng.choice([1, 2, 40, 1001]))
    data = pickle.dumps(metadata, rng.choice([4, 5]))
    fields = scanned(data)
    assert contents(fields) == contents(unpickler.load(data, "").fields)
    for index, info in metadata.storage_data.items():
        expected = (info.relative_path, info.offset, info.length, tuple(info.transform_descriptors or ()))
        assert fields["storage_data"].of(index.fqn)[index.offset] == expected


def test_with_any_byte_changed_it_agrees_or_gives_way():
    rng = random.Random(0)
    data, agreed = pickle.dumps(random_metadata(rng, 12)), 0
    for _ in range(1500):
        changed = bytearray(data)
        changed[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.choice(data)])
        if fields := scanned(changed):
            assert contents(fields) == contents(unpickler.load(bytes(changed), "").fields)
            agreed += 1
    assert 100 < agreed < 1400


@pytest.mark.parametrize("case", ["dcp-fsdp-tp-2x2", "dcp-zstd", "dcp-odd-tensors", "dcp-113-sharded-gpt2"])
def test_real_checkpoints_convert_through_it(case, monkeypatch):
    monkeypatch.setattr("fsdpconv.readers.dcp.format._WORTH_SCANNING", 0)
    assert scanned((CASES / case / "ckpt/.metadata").read_bytes())
    fsdpconv.convert(CASES / case / "ckpt", "out")
    assert_matches_case("out", case)
