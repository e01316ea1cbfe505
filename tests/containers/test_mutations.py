"""Damaged metadata gives a refusal or a result, and nothing else. scripts/fuzz.py searches further."""

import contextlib
import random
import shutil
from pathlib import Path

import pytest
import torch

import fsdpconv
from tests.support.common import assert_same
from tests.support.mutation import TARGETS, Target


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(len(data))
        kind = rng.random()
        if kind < 0.5:
            data[at] = rng.choice([0, 1, 2, 0x7F, 0xFF, rng.randrange(256), *b"N)]}K-0"])
        elif kind < 0.9:
            data[at] ^= 1 << rng.randrange(8)
        else:
            return bytes(data[:at] if kind < 0.95 else data[:at] + data[at + rng.randrange(40) :])
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_metadata(name):
    target, rng = Target(name, Path.cwd()), random.Random(name)
    outcomes = [target.exercise(mutate(target.original, rng)) for _ in range(120)]
    assert target.exercise(target.original) and not all(outcomes)


def test_verify_lets_no_flipped_bit_of_a_torch_file_through():
    weights, rng = {"a.weight": torch.rand(9, 9), "b.weight": torch.rand(7, 5).T}, random.Random(0)
    torch.save(weights, "w.pt")
    original = Path("w.pt").read_bytes()
    for _ in range(400):
        data = bytearray(original)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        Path("w.pt").write_bytes(data)
        with contextlib.suppress(fsdpconv.Error):
            fsdpconv.convert("w.pt", "out", verify=True)
            assert_same(fsdpconv.load_state_dict("out"), weights)
            shutil.rmtree("out")
