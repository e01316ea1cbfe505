"""Files that parse, but whose bytes would be read as other values than were saved."""

import json
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fsdpconv

WEIGHTS = {"a.weight": torch.rand(2, 3), "b.weight": torch.rand(2, 3)}


def rewrite_zip(ending, change):
    with zipfile.ZipFile("model.pt") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("model.pt", "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, change(data) if name.endswith(ending) else data)


def test_a_big_endian_zip_is_refused():
    torch.save(WEIGHTS, "model.pt")
    rewrite_zip("/byteorder", lambda data: b"big")
    with pytest.raises(fsdpconv.UnsupportedError, match="big-endian"):
        fsdpconv.load_state_dict("model.pt")


def test_a_big_endian_file_of_the_old_kind_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.byteorder", "big")
        torch.save(WEIGHTS, "model.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(fsdpconv.UnsupportedError, match="big-endian"):
        fsdpconv.load_state_dict("model.pt")


def test_a_storage_that_is_one_element_short_is_refused():
    torch.save(WEIGHTS, "model.pt")
    rewrite_zip("/data/0", lambda data: data[:-4])
    with pytest.raises(fsdpconv.DamagedError, match=r"a\.weight.*needs 24 bytes"):
        fsdpconv.load_state_dict("model.pt")


@pytest.mark.parametrize(
    ("offsets", "length"), [((28, 52), 52), ((20, 44), 44), ((24, 44), 44), ((24, 48), 52)], ids=str
)
def test_safetensors_must_fill_their_file_exactly(offsets, length):
    """A gap, an overlap, too few bytes for the shape, and bytes left over."""
    header = {
        name: {"dtype": "F32", "shape": [2, 3], "data_offsets": at}
        for name, at in zip(WEIGHTS, [(0, 24), offsets], strict=True)
    }
    text = json.dumps(header).encode()
    Path("model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(length))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load_file("model.safetensors")
    with pytest.raises(fsdpconv.DamagedError, match="corrupt"):
        fsdpconv.load_state_dict("model.safetensors")
