import json

import pytest
import torch
from safetensors.torch import save_file

import fsdpconv
from tests.support.common import CASES, FIXTURES, save_dcp


def test_the_figures_equal_torchs():
    a = torch.randn(700, 1000, generator=torch.Generator().manual_seed(0))
    b = a.clone()
    b[500:510] += 0.25
    save_dcp({"w": a})
    save_file({"w": b}, "b.safetensors")
    (found,) = fsdpconv.diff("ckpt", "b.safetensors").tensors
    gap = a.double() - b.double()
    assert (found.changed_elements, found.largest) == (10_000, gap.abs().max().item())
    assert found.relative == pytest.approx((gap.norm() / a.double().norm()).item())


def test_names_shapes_dtypes_and_layers_are_shown(cli):
    shared = {f"layers.{n}.weight": torch.ones(4) for n in range(3)}
    torch.save(shared | {"old": torch.ones(1), "grown": torch.ones(2), "cast": torch.ones(2)}, "a.pt")
    changes = {
        "new": torch.ones(1),
        "grown": torch.ones(3),
        "cast": torch.ones(2).half(),
        "layers.1.weight": torch.zeros(4),
    }
    torch.save(shared | changes, "b.pt")
    said = cli("diff", "a.pt", "b.pt", status=1).out
    for part in ("Only in A: old", "Only in B: new", "grown [2] -> [3]", "float32 -> float16: cast"):
        assert part in said
    assert [line.split()[0] for line in said.splitlines() if "#" in line] == ["layers.1"]


def test_tolerances(cli):
    weights = torch.rand(50, generator=torch.Generator().manual_seed(0)) + 1
    torch.save({"w": weights}, "a.pt")
    torch.save({"w": weights.bfloat16()}, "b.pt")
    for options, status in (
        ([], 1),
        (["--atol", 1e-2], 0),
        (["--atol", 1e-4], 1),
        (["--rtol", 2**-8], 0),
        (["--dtype", "bf16"], 0),
    ):
        cli("diff", "a.pt", "b.pt", *options, status=status)


def test_nan_equals_only_nan_and_large_integers_are_exact(cli):
    torch.save({"same": torch.tensor([torch.nan, 0.0]), "lost": torch.ones(1), "count": torch.tensor(2**60)}, "a.pt")
    torch.save(
        {"same": torch.tensor([torch.nan, -0.0]), "lost": torch.tensor([torch.nan]), "count": torch.tensor(2**60 + 1)},
        "b.pt",
    )
    said = json.loads(cli("diff", "a.pt", "b.pt", "--json", status=1).out, parse_constant=pytest.fail)
    assert {t["name"]: t["different"] for t in said["tensors"]} == {"same": False, "lost": True, "count": True}


def test_a_dropped_tied_head_is_no_difference_but_a_lost_untied_one_is():
    source = FIXTURES / "example/checkpoint-100"
    fsdpconv.convert(source, "out", model=FIXTURES / "example/base-model")
    assert fsdpconv.diff(source, "out").equal and fsdpconv.diff("out", source).equal
    untied = CASES / "dcp-llama-uneven/ckpt"
    fsdpconv.convert(untied, "headless", exclude="lm_head.*")
    assert fsdpconv.diff(untied, "headless").only_in_a == ["lm_head.weight"]


def test_each_side_can_have_its_own_key():
    source = CASES / "dcp-ema-key/ckpt"
    assert not fsdpconv.diff(source, source, key_b="ema").equal
    assert fsdpconv.diff(source, source, key="ema", key_b="ema").equal
