import random
from types import SimpleNamespace

import pytest
import torch

import fsdpconv
from fsdpconv.tensors import dtypes, kernels, numeric
from tests.support.common import assert_same, raw, read_folder


def awkward_values(dtype):
    """Every 16-bit pattern; for wider types, random bits and each rounding boundary with its neighbours."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype.itemsize == 2:
        return patterns.short().view(dtype)
    generator = torch.Generator().manual_seed(0)
    near = [(patterns << 16) + low for low in (0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001)]
    singles = torch.cat([*near, torch.randint(-(2**31), 2**31, (50_000,), generator=generator).int()]).view(
        torch.float32
    )
    return (
        singles if dtype == torch.float32 else torch.cat([singles.double() * (1 + e) for e in (0, 2**-40, -(2**-40))])
    )


@pytest.fixture(params=["native", "portable", "numpy"])
def kernel(request, monkeypatch):
    native = kernels.native
    if native is None and request.param != "numpy":
        pytest.skip("the C extension was not built")
    portable = native and SimpleNamespace(**vars(native) | {"cast": lambda *arguments: native.cast(*arguments, True)})
    monkeypatch.setattr(kernels, "native", {"native": native, "portable": portable, "numpy": None}[request.param])


@pytest.mark.parametrize("target", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_casts_equal_torchs(stored, target, kernel):
    values = awkward_values(stored)
    tame = values[values.double().abs() <= 65504]  # Blocks without extremes take a faster path.
    torch.save({"w": values, "tame": tame}, "w.pt")
    fsdpconv.convert("w.pt", "out", dtype=target)
    assert raw(read_folder("out")["tame"]) == raw(tame.to(target))
    found, is_nan = read_folder("out")["w"], values.isnan()
    assert torch.equal(found.isnan(), is_nan)
    assert raw(found[~is_nan]) == raw(values.to(target)[~is_nan])


@pytest.mark.parametrize("name", [name for name in dtypes.BY_TORCH if name.startswith("float8")])
def test_8_bit_floats_decode_as_in_torch(name):
    expected = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)).float()
    found = torch.from_numpy(numeric.decode(bytes(range(256)), dtypes.BY_TORCH[name]))
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)


def test_what_must_not_be_cast_is_not():
    kept = {
        "ids": torch.arange(5),
        "fp8.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
        "fp8.weight_scale_inv": torch.rand(1),
        "nf4.weight": torch.rand(8, 1),
        "nf4.weight.absmax": torch.rand(2),
        "mlp.gate.e_score_correction_bias": torch.rand(4),
        "norm.weight": torch.rand(4),
    }
    cast = {"dense.weight": torch.rand(3, 3), "nf4.bias": torch.rand(4)}
    torch.save(kept | cast, "w.pt")
    fsdpconv.convert("w.pt", "out", dtype="bf16", keep_fp32="norm.*")
    assert_same(read_folder("out"), kept | {name: tensor.bfloat16() for name, tensor in cast.items()})


def test_only_a_finite_value_that_overflows_is_reported(kernel):
    values = {"large": [1.0, -65520.0], "largest": [65519.0], "infinite": [float("inf"), float("nan")]}
    torch.save({name: torch.tensor(numbers * 2000) for name, numbers in values.items()}, "w.pt")
    with pytest.raises(fsdpconv.UnsupportedError, match=r"infinite in large\. "):
        fsdpconv.convert("w.pt", "out", dtype="fp16")


def test_strided_copies_equal_torchs(kernel):
    rng, views = random.Random(0), {}
    for number in range(60):
        shape = [rng.choice([1, 3, 65, 130]) for _ in range(rng.choice([2, 2, 3]))]
        whole = (torch.rand(shape) * 100).to(rng.choice([torch.uint8, torch.bfloat16, torch.float32, torch.float64]))
        cut = whole[tuple(slice(rng.randrange(size), None, rng.choice([1, 1, 2])) for size in shape)]
        views[f"w{number}.weight"] = cut.permute(rng.sample(range(len(shape)), len(shape)))
    torch.save(views, "w.pt")
    assert_same(fsdpconv.load_state_dict("w.pt"), views)


@pytest.mark.skipif(kernels.native is None, reason="the C extension was not built")
def test_the_extension_stays_inside_its_buffers():
    with pytest.raises(ValueError, match="equally many"):
        kernels.native.cast(bytes(8), 0, bytearray(2), 1)
    for steps, row, shape in [((8, 2), 8, (3, 4)), ((8, 2), 9, (2, 4)), ((-8, 2), 8, (2, 4)), ((2**62, 2), 8, (5, 1))]:
        with pytest.raises(ValueError, match="does not fit"):
            kernels.native.copy(bytes(16), steps, bytearray(16), row, shape, 2)
