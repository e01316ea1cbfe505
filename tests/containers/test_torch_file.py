import random
import zipfile
from pathlib import Path

import pytest
import torch

import fsdpconv
from tests.support.common import assert_same, read_folder, save_dcp

DTYPES = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64"
NEWER_DTYPES = "float8_e4m3fn float8_e5m2 uint16 uint32"


def random_views(rng, dtypes):
    state = {}
    for number in range(8):
        dtype = getattr(torch, rng.choice(dtypes.split()))
        pool = torch.frombuffer(bytearray(rng.randbytes(4096 * dtype.itemsize)), dtype=torch.uint8)
        pool = (pool % 2 if dtype == torch.bool else pool).view(dtype)
        for view in range(3):
            shape = [rng.choice([0, 1, 1, 2, 3, 5, 6]) for _ in range(rng.randint(0, 4))]
            strides = [rng.choice([0, 1, 2, 7, 30, 150]) for _ in shape]
            state[f"t{number}.v{view}"] = pool.as_strided(shape, strides, rng.randrange(500))
    return state


@pytest.mark.parametrize("seed", range(30))
def test_random_views_read_as_torch_load_reads_them(seed):
    rng, zipped = random.Random(seed), seed % 3 > 0
    state = random_views(rng, f"{DTYPES} {NEWER_DTYPES * zipped}")
    torch.save(state, "w.pt", _use_new_zipfile_serialization=zipped, pickle_protocol=rng.choice([2, 4]))
    expected = torch.load("w.pt", weights_only=False)
    assert_same(fsdpconv.load_state_dict("w.pt"), expected)
    fsdpconv.convert("w.pt", "out")
    assert_same(read_folder("out"), expected)
    fsdpconv.to_torch("w.pt", "again.pt")
    assert_same(torch.load("again.pt", weights_only=True, mmap=True), expected)


@pytest.mark.parametrize("form", ["pickle", "dcp", "zstd", "deflated"])
def test_tensors_that_span_many_blocks(form):
    from torch.distributed.checkpoint._extension import ZStandard

    values = torch.arange(2001 * 4511, dtype=torch.float32).view(2001, 4511)
    state = {
        "a.small": values[:3, :5].half(),
        "b.plain": values,
        "c.transposed": values.clone().T,
        "d.tail": values[7].clone(),
    }
    if form in ("dcp", "zstd"):
        save_dcp(state, "w.pt", _extensions=[ZStandard()] * (form == "zstd"))
    else:
        torch.save(state, "w.pt")
    if form == "deflated":
        Path("w.pt").rename("plain.zip")
        with (
            zipfile.ZipFile("plain.zip") as old,
            zipfile.ZipFile("w.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))
    fsdpconv.convert("w.pt", "out", verify=True)
    assert_same(read_folder("out"), state)
    assert_same(fsdpconv.load_state_dict("w.pt", dtype="bf16"), {name: t.bfloat16() for name, t in state.items()})


def test_a_zip_past_4_gb():
    large, after = torch.empty(2**32 + 64, dtype=torch.uint8), torch.rand(5, 3)
    large[-4:] = 7
    try:
        torch.save({"large": large, "end": large[-4:], "after": after}, "w.pt")
        assert_same(fsdpconv.load_state_dict("w.pt", exclude="large"), {"end": large[-4:], "after": after})
    finally:
        Path("w.pt").unlink(missing_ok=True)


class Secretive(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda: torch.ones(2, 2).as_subclass(Secretive), "Secretive"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, 2, device="meta"), "meta device"),
        (lambda: torch.ones(2, 2, dtype=torch.complex64).conj(), "conjugated"),
    ],
)
def test_other_kinds_of_tensor_are_refused_by_name_only_among_the_weights(make, word):
    plain = {"fc.bias": torch.ones(2)}
    torch.save({"model": plain | {"fc.weight": make()}}, "among.pt")
    torch.save({"model": plain, "optimizer": {"x": make()}}, "beside.pt")
    with pytest.raises(fsdpconv.UnsupportedError, match=rf"fc\.weight.*{word}"):
        fsdpconv.load_state_dict("among.pt")
    assert_same(fsdpconv.load_state_dict("among.pt", exclude="fc.weight"), plain)
    assert_same(fsdpconv.load_state_dict("beside.pt"), plain)
