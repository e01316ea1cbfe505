"""A changed byte is noticed by every job that copies, however the bytes are read."""

import os
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint._extension import ZStandard

import fsdpconv
from tests.support.common import assert_same, language_model, raw, read_folder, save_dcp
from tests.support.peft_runs import SETTINGS, train

JOBS = {
    "convert": lambda **options: fsdpconv.convert("ckpt", "out", **options),
    "cast": lambda **options: fsdpconv.convert("ckpt", "out", dtype="fp16", **options),
    "to-torch": lambda **options: fsdpconv.to_torch("ckpt", "out", **options),
    "load": lambda **options: fsdpconv.load_state_dict("ckpt", **options),
    "handle": lambda **options: fsdpconv.open_checkpoint("ckpt", **options)["b.weight"].to_torch(),
}


def flip(tensor, rng):
    """One low bit, somewhere in the tensor's storage."""
    stored = bytes(tensor.untyped_storage()) if tensor.numel() < 1000 else raw(tensor.as_strided([tensor.numel()], [1]))
    path = next(path for path in Path("ckpt").iterdir() if stored in path.read_bytes())
    data = bytearray(path.read_bytes())
    data[data.index(stored) + rng.randrange(tensor.numel()) * 4] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("kind", ["small chunks", "large chunks", "pickle", "transposed"])
def test_a_flipped_bit_is_refused_unless_asked_not_to_look(kind, job):
    shape = (5, 7) if kind == "small chunks" else (1100, 1000)
    weights = {f"{name}.weight": torch.rand(shape) for name in "ab"}
    if "chunks" in kind:
        save_dcp(weights)
    else:
        os.mkdir("ckpt")
        torch.save({name: t.t() if kind == "transposed" else t for name, t in weights.items()}, "ckpt/model.pt")
    flip(weights["b.weight"], random.Random(kind + job))
    with pytest.raises(fsdpconv.DamagedError, match=r"b\.weight is damaged.*CRC"):
        JOBS[job]()
    assert os.listdir() == ["ckpt"]
    assert JOBS[job](no_crc=True) is not None


def test_a_compressed_chunk_is_decoded_once(monkeypatch):
    save_dcp(weights := {"a.weight": torch.rand(1500, 1000)}, _extensions=[ZStandard()])
    counts, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(real(*args)) or counts[-1])
    assert fsdpconv.convert("ckpt", "out").notes == []
    assert sum(counts) < 1.1 * Path("ckpt/__0_0.distcp").stat().st_size
    assert_same(read_folder("out"), weights)


def test_bytes_that_were_not_checked_are_counted():
    save_file({"a.weight": torch.rand(500, 500)}, "model.safetensors")
    assert "1 MB of the source has no stored CRC" in fsdpconv.convert("model.safetensors", "out").notes[0]
    os.mkdir("ckpt")
    torch.save({"a.weight": (whole := torch.rand(2000, 500))[:500]}, "ckpt/model.pt")
    assert fsdpconv.convert("ckpt", "second").notes == []
    flip(whole, random.Random(0))
    with pytest.raises(fsdpconv.DamagedError, match="CRC"):
        fsdpconv.convert("ckpt", "third")


def test_verify_holds_for_a_part_that_was_finished_without_it():
    save_dcp(weights := {f"{name}.weight": torch.rand(30, 30) for name in "ab"})
    fsdpconv.convert("ckpt", "out", part="0/2", max_shard_size=4000)
    shard = next(Path().rglob("model-*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    assert fsdpconv.convert("ckpt", "out", part="1/2", max_shard_size=4000, verify=True).complete
    assert_same(read_folder("out"), weights)


@pytest.mark.parametrize("touch", [lambda path: os.chmod(path, 0o600), lambda path: os.link(path, "link")])
def test_a_new_mode_or_link_is_no_change_of_the_source(touch):
    save_dcp(weights := {"a.weight": torch.rand(3, 3)})
    once = iter([touch])
    fsdpconv.convert("ckpt", "out", progress=lambda *_: next(once, str)("ckpt/__0_0.distcp"))
    assert_same(read_folder("out"), weights)


def test_the_loaders_check_a_crc_that_covers_several_tensors():
    os.mkdir("ckpt")
    flat = torch.rand(4000, 500)
    torch.save({f"w{n}.weight": part for n, part in enumerate(flat.chunk(4))}, "ckpt/model.pt")
    flip(flat, random.Random(0))
    with pytest.raises(fsdpconv.DamagedError):
        fsdpconv.load_state_dict("ckpt", include="w0.*")
    with pytest.raises(fsdpconv.DamagedError), fsdpconv.open_checkpoint("ckpt") as checkpoint:
        checkpoint["w0.weight"].to_torch()


def test_unchecked_shards_are_not_adopted_by_a_run_that_checks():
    save_dcp({f"{name}.weight": torch.rand(30, 30) for name in "ab"})
    fsdpconv.convert("ckpt", "out", part="0/2", max_shard_size=4000, no_crc=True)
    with pytest.raises(fsdpconv.OutputError, match="other options"):
        fsdpconv.convert("ckpt", "out", part="1/2", max_shard_size=4000)


def test_factors_that_were_read_to_compare_a_tied_head_are_checked_too():
    train(language_model(tie_word_embeddings=True), target_modules=["lm_head"])
    factors = {name: tensor for name, tensor in read_folder("saved").items() if ".lora_" in name}
    save_dcp(factors)
    flip(next(iter(factors.values())), random.Random(0))
    with pytest.raises(fsdpconv.DamagedError, match="CRC"):
        fsdpconv.convert("ckpt", "out", model="base", lora="merge", lora_config=SETTINGS)
