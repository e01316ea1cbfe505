"""The scans for NaN, infinity and zeros, on every path, against torch."""

import random
from itertools import groupby

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import fsdpconv
from fsdpconv.tensors import kernels
from fsdpconv.tensors.dtypes import BY_TORCH
from tests.support.common import on_gloo, raw, save_dcp

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "complex64"]


@pytest.fixture(params=["native", "numpy"])
def path(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(kernels, "native", None)
    else:
        assert kernels.native, "The C extension was not built."


@pytest.mark.parametrize("name", FLOATS)
def test_one_value_that_is_not_finite_is_found_anywhere(name, path):
    dtype, rng = getattr(torch, name), random.Random(0)
    largest = torch.finfo(dtype).max
    for length in (1, 3, 8, 31, 32, 33, 100, 300_001):
        for odd in (largest, -largest, torch.nan, torch.inf, -torch.inf):
            values = torch.full((length,), -largest, dtype=torch.float64)
            values[rng.choice([0, length - 1, rng.randrange(length)])] = odd
            values = values.to(dtype)
            expected = not torch.isfinite(values if values.is_complex() else values.double()).all()
            data = memoryview(raw(values))
            assert kernels.has_non_finite(data, BY_TORCH[name]) == expected
            if kernels.native and BY_TORCH[name] in kernels.EXPONENTS:
                assert kernels.native.has_non_finite(data, kernels.EXPONENTS[BY_TORCH[name]], True) == expected


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_runs_of_zeros_are_those_that_are_long_or_at_an_end(dtype, path):
    rng = random.Random(0)
    for _ in range(400):
        values = [
            v for _ in range(rng.randint(1, 6)) for v in [rng.choice([0.0, -0.0, 1e-30, -2.0])] * rng.randint(1, 9)
        ]
        least, expected = rng.randint(1, 12), []
        for is_zero, run in groupby(range(len(values)), lambda index, values=values: values[index] == 0):
            indices = list(run)
            if is_zero and (len(indices) >= least or indices[0] == 0 or indices[-1] == len(values) - 1):
                expected.append((indices[0], indices[-1] + 1))
        tensor = torch.tensor(values, dtype=dtype)
        assert kernels.zero_runs(memoryview(raw(tensor)), tensor.element_size(), least) == expected


def test_a_shard_of_zeros_is_found_however_the_weight_is_cut(monkeypatch):
    cuts = {"rows": (Shard(0), Shard(0)), "columns": (Shard(1), Shard(1)), "tiles": (Shard(0), Shard(1))}

    def save(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        torch.manual_seed(0)
        for label, placements in cuts.items():
            # Large enough to be read in several blocks.
            weight = distribute_tensor(torch.randn(1501, 1030), mesh, placements)
            if rank == 2:
                weight.to_local()[1:] = 0
            save_dcp({"a.weight": weight}, f"nearly-{label}")
            if rank == 2:
                weight.to_local().zero_()
            save_dcp({"a.weight": weight}, label)
        dist.barrier()

    on_gloo(4, save)
    for native in (kernels.native, None):
        monkeypatch.setattr(kernels, "native", native)
        for label in cuts:
            fsdpconv.convert(f"nearly-{label}", "out", dtype="bf16", overwrite=True)
            with pytest.raises(fsdpconv.DamagedError, match="all zero on rank 2 ") as refusal:
                fsdpconv.convert(label, "refused", dtype="bf16")
            assert refusal.value.code == "zero-shard"
