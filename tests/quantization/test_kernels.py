"""Each kernel gives what torch computes from the format's definition, and the same bits on all three paths."""

import random
from types import SimpleNamespace

import pytest
import torch

from fsdpconv.quantization import kernels
from fsdpconv.quantization.kernels import Typed
from fsdpconv.tensors import kernels as shared
from fsdpconv.tensors.dtypes import BY_TORCH
from tests.support import quantized as oracle
from tests.support.common import raw

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
NAMES = ("from_blocks", "to_fp8", "from_mxfp4", "to_mxfp4")


@pytest.fixture
def on_every_path(monkeypatch):
    """Runs `work`, which gives tensors and flags, and requires the same bytes each time."""
    if (native := shared.native) is None:
        pytest.skip("the C extension was not built")
    portable = {name: lambda *arguments, name=name: getattr(native, name)(*arguments, True) for name in NAMES}

    def run(work):
        results = []
        for path in (native, SimpleNamespace(**vars(native) | portable), None):
            monkeypatch.setattr(shared, "native", path)
            results.append(work())
        first, *others = ([raw(each) if torch.is_tensor(each) else each for each in result] for result in results)
        assert [first == other for other in others] == [True, True]
        return results[0]

    return run


def typed(tensor):
    data = tensor.view(-1).view(torch.uint8).numpy().data
    return Typed(data, BY_TORCH[str(tensor.dtype).removeprefix("torch.")])


def assert_equal(found, wanted):
    assert torch.equal(found.float().isnan(), is_nan := wanted.float().isnan())
    assert raw(found.masked_select(~is_nan)) == raw(wanted.masked_select(~is_nan))


def awkward(shape, dtype, seed, *, is_finite=True):
    """Rows of all magnitudes, with zeros, and with few digits, so that many values lie on a tie."""
    torch.manual_seed(seed)
    values = torch.randn(shape) * torch.randint(-12, 2, shape).exp2()
    values = torch.where(torch.rand(shape) < 0.5, (values * 64).round() / 64, values)
    extreme = 12 if dtype is torch.float16 else 120
    values = (values * 2.0 ** random.Random(seed).choice([0, 0, 0, -extreme - 10, extreme])).to(dtype)
    values[-1, : shape[1] // 2] = 0
    if not is_finite:
        values.view(-1)[torch.randint(values.numel(), (3,))] = torch.tensor([torch.nan, torch.inf, -torch.inf]).to(
            dtype
        )
    return values


def geometry(seed):
    choice = random.Random(seed).choice
    return (choice([1, 5, 130]), choice([7, 64, 200, 384])), (choice([1, 3, 128]), choice([5, 32, 40, 128]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale_dtype", [*FLOATS, torch.uint8])
def test_to_fp8(on_every_path, dtype, scale_dtype):
    for seed in range(40):
        (shape, block), has_powers = geometry(seed), seed % 3 == 0 or scale_dtype is torch.uint8
        values = awkward(shape, dtype, seed, is_finite=seed % 5 > 0)
        largest = oracle.block_maxima(values.float(), block)

        def work(values=values, largest=largest, block=block, has_powers=has_powers):
            codes, scales = torch.empty(values.shape, dtype=oracle.E4M3), torch.empty_like(largest, dtype=scale_dtype)
            alone = torch.empty_like(scales)
            kernels.to_fp8(typed(values), typed(codes).data, typed(scales), values.shape[1], block, has_powers)
            kernels.to_fp8(typed(values), memoryview(bytearray()), typed(alone), values.shape[1], block, has_powers)
            assert raw(alone) == raw(scales)
            return codes, scales

        codes, scales = on_every_path(work)
        wanted = oracle.scales_for(largest, scale_dtype, has_powers)
        is_usual = (largest > 1e-30 if scale_dtype is not torch.float16 else largest > 0.1) & oracle.floats(
            wanted
        ).isfinite()
        assert torch.equal(oracle.floats(scales)[is_usual], oracle.floats(wanted)[is_usual])
        assert (oracle.floats(scales) > 0)[largest.isfinite()].all() and oracle.floats(scales)[
            ~largest.isfinite()
        ].isnan().all()
        each = oracle.spread(scales, block, shape)
        assert_equal(codes.float(), oracle.to_e4m3(values.float() / each.nan_to_num(torch.nan, torch.nan)).float())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale_dtype", [*FLOATS, torch.uint8])
@pytest.mark.parametrize("is_int4", [False, True])
def test_from_blocks(on_every_path, dtype, scale_dtype, is_int4):
    for seed in range(30):
        (rows, columns), block = geometry(seed)
        skipped, size = seed % block[0], random.Random(seed).choice([0, 0, 0, -125, -105, 12, 125])
        torch.manual_seed(seed)
        if is_int4:
            numbers = torch.randint(16, (rows, -(-columns // 8) * 8), dtype=torch.uint8)
            codes, plain = (numbers[:, ::2] | numbers[:, 1::2] << 4).view(torch.int32), numbers[:, :columns] - 8.0
        else:
            numbers = torch.randint(256, (rows, columns), dtype=torch.uint8)
            codes = (numbers if seed % 4 == 0 else numbers - (numbers % 128 == 127).byte()).view(oracle.E4M3)
            plain = codes.float()
        grid = (-(-(skipped + rows) // block[0]), -(-columns // block[1]))
        scales = (torch.randn(grid) * 2.0**size).to(scale_dtype)
        scales = torch.randint(256, grid, dtype=torch.uint8) if scale_dtype is torch.uint8 else scales

        def work(codes=codes, scales=scales, shape=(rows, columns), block=block, skipped=skipped):
            target = torch.empty(shape, dtype=dtype)
            return target, kernels.from_blocks(typed(codes), typed(scales), typed(target), shape[1], block, skipped)

        found, overflowed = on_every_path(work)
        exact = plain * oracle.spread(scales, block, (skipped + rows, columns))[skipped:]
        assert_equal(found, exact.to(dtype))
        assert overflowed == (exact.isfinite() & found.isinf()).any()


@pytest.mark.parametrize("dtype", FLOATS)
def test_to_mxfp4(on_every_path, dtype):
    for seed in range(30):
        columns, first = random.Random(seed).choice([3, 8, 21, 300]), seed % 3
        values = awkward((64, columns), dtype, seed, is_finite=seed % 5 > 0)

        def work(values=values, columns=columns, first=first):
            codes, scales = torch.zeros(columns, 4, 16, dtype=torch.uint8), torch.zeros(columns, 4, dtype=torch.uint8)
            alone = torch.zeros_like(scales)
            kernels.to_mxfp4(typed(values), typed(codes).data, typed(scales).data, columns, first)
            kernels.to_mxfp4(typed(values), memoryview(bytearray()), typed(alone).data, columns, first)
            assert torch.equal(alone, scales)
            return codes[:, first : first + 2], scales[:, first : first + 2]

        assert_equal(oracle.unpack_mxfp4(*on_every_path(work)), oracle.nearest_mxfp4(values))


@pytest.mark.parametrize("dtype", FLOATS)
def test_from_mxfp4(on_every_path, dtype):
    for seed, (least, most) in enumerate([(0, 256), (0, 4), (100, 130), (135, 143), (250, 256)] * 3):
        torch.manual_seed(seed)
        columns, first = random.Random(seed).choice([3, 8, 21, 300]), seed % 3
        codes = torch.randint(256, (columns, 4, 16), dtype=torch.uint8)
        scales = torch.randint(least, most, (columns, 4), dtype=torch.uint8)

        def work(codes=codes, scales=scales, columns=columns, first=first):
            target = torch.empty(64, columns, dtype=dtype)
            return target, kernels.from_mxfp4(typed(target), typed(codes).data, typed(scales).data, columns, first)

        found, overflowed = on_every_path(work)
        exact = oracle.unpack_mxfp4(codes, scales)[32 * first : 32 * first + 64]
        assert_equal(found, exact.to(dtype))
        assert overflowed == (exact.isfinite() & found.isinf()).any()


def test_the_extension_refuses_sizes_that_do_not_fit_their_buffers():
    if (native := shared.native) is None:
        pytest.skip("the C extension was not built")
    floats, codes, scales = bytearray(2 * 64 * 8), bytearray(64 * 8), bytearray(16)
    calls = {
        native.from_blocks: [codes, 0, scales, 0, floats, 2, 8, (32, 4), 0],
        native.to_fp8: [floats, 2, codes, scales, 0, 8, (32, 4), False],
        native.from_mxfp4: [floats, 2, codes[:256], scales, 8, 0],
        native.to_mxfp4: [floats, 2, codes[:256], scales, 8, 0],
    }
    for function, sound in calls.items():
        function(*sound)
        for place, value in enumerate(sound):
            faults = {int: [-1, 1 << 30], tuple: [(0, 4), (32, 1), (1 << 62, 1 << 62)], bool: []}.get(type(value))
            for fault in [value[:-1], value + value[:1]] if faults is None else faults:
                with pytest.raises(ValueError, match="do not fit"):
                    function(*sound[:place], fault, *sound[place + 1 :])
