import os
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fsdpconv
from tests.support.common import CASES, IDS, assert_same, language_model, on_gloo, save_dcp


def test_reading_one_tensor_reads_only_its_bytes(monkeypatch):
    save_dcp(weights := {f"{name}.weight": torch.rand(500, 500) for name in "abcd"})
    counts, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(real(*args)) or counts[-1])
    with fsdpconv.open_checkpoint("ckpt") as checkpoint:
        handle = checkpoint["c.weight"]
        assert (list(checkpoint), handle.shape, handle.dtype, handle.nbytes) == (
            list(weights),
            (500, 500),
            "float32",
            10**6,
        )
        assert sum(counts) < 20_000
        counts.clear()
        assert torch.equal(handle.to_torch(), weights["c.weight"]) and 10**6 <= sum(counts) < 10**6 + 100
    with pytest.raises(fsdpconv.Error, match="closed"):
        handle.to_torch()


def test_inspect_reads_no_weights(monkeypatch):
    save_dcp({"model": {f"{name}.weight": torch.rand(500, 500) for name in "abcd"}})
    counts, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(real(*args)) or counts[-1])
    assert fsdpconv.inspect("ckpt").parameters == 10**6 and sum(counts) < 20_000


def test_the_optimizer_comes_back_unsharded_and_nested_as_it_was_saved(cli):
    def work(rank):
        model = fully_shard(language_model(), mesh=init_device_mesh("cpu", (3,)))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        model(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] = np.float64(0.05)  # As some schedulers leave it.
        save_dcp({"model": model.state_dict()}, "trainer/pytorch_model_fsdp_0")
        save_dcp({"optimizer": get_optimizer_state_dict(model, optimizer)}, "trainer/optimizer_0")
        os.makedirs("verl", exist_ok=True)
        torch.save(model.state_dict(), f"verl/model_world_size_3_rank_{rank}.pt")
        torch.save(optimizer.state_dict(), f"verl/optim_world_size_3_rank_{rank}.pt")
        gathered = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
        if rank == 0:
            torch.save(gathered, "gathered.pt")

    on_gloo(3, work)
    by_name = torch.load("gathered.pt", weights_only=False)
    (group,) = by_name["param_groups"]
    by_number = {
        "state": {number: by_name["state"][name] for number, name in enumerate(group["params"])},
        "param_groups": [group | {"params": list(range(len(group["params"])))}],
    }
    for source, expected in (("trainer", by_name), ("verl", by_number)):
        cli("to-torch", source, f"{source}.pt", "--key", "optimizer")
        found = torch.load(f"{source}.pt", weights_only=True)
        assert found["param_groups"] == expected["param_groups"] and found["state"].keys() == expected["state"].keys()
        for key, moments in expected["state"].items():
            assert_same(found["state"][key], moments)


@pytest.mark.parametrize("dtype", [None, "fp16"])
def test_to_torch_keeps_tied_weights_tied(dtype):
    fsdpconv.to_torch(CASES / "bin-single-t5/ckpt", "w.pt", dtype=dtype)
    state = torch.load("w.pt", weights_only=True)
    assert state["shared.weight"].data_ptr() == state["lm_head.weight"].data_ptr()


def test_the_public_names_exist_and_are_documented():
    reference = Path(fsdpconv.__file__).parents[1].joinpath("docs/python.md").read_text()
    for name in fsdpconv.__all__:
        assert getattr(fsdpconv, name) and re.search(rf"\b{name}\b", reference), name


def test_a_misspelt_option_is_not_ignored():
    with pytest.raises(TypeError, match="dtpye"):
        fsdpconv.load_state_dict("ckpt", dtpye="bf16")


def test_to_torch_writes_a_zip_whose_crcs_hold():
    save_dcp({"large": torch.rand(700, 1000), "empty": torch.ones(0), "small": torch.ones(3).bfloat16()})
    result = fsdpconv.to_torch("ckpt", "deep/w.pt")
    with zipfile.ZipFile("deep/w.pt") as archive:
        assert archive.testzip() is None
    assert result.files[0].bytes == os.path.getsize("deep/w.pt") and os.listdir("deep") == ["w.pt"]
    assert fsdpconv.check("deep/w.pt").ok and fsdpconv.diff("ckpt", "deep/w.pt").equal
