"""`quant_method: mxfp4`, as gpt-oss's experts are published: 4-bit floats, times a power of two for each 32.

A plain stack is (expert, in, out). The packed one is transposed: `_blocks` is (expert, out, in / 32, 16), and `_scales`
is (expert, out, in / 32). The kernels turn it as they go.
"""

import threading
from collections.abc import Iterable, Iterator
from functools import partial

from fsdpconv.quantization import kernels
from fsdpconv.quantization.bands import Band, rows_at_a_time
from fsdpconv.quantization.dequantized import Dequantized, Packed, Settings, unusable
from fsdpconv.quantization.quantized import Codes, KeptScales, Scales
from fsdpconv.regexes import regex
from fsdpconv.tensors.dtypes import E8M0, U8, DType
from fsdpconv.tensors.lazy import BLOCK, LazyTensor, Stretch, Tensors
from fsdpconv.tensors.scratch import scratch
from fsdpconv.tensors.views import Slice, narrow

METHOD = "mxfp4"
MODEL_TYPE = "gpt_oss"
GROUP, _GROUP_BYTES = 32, 16
STACK = regex(r"\.experts\.(gate_up|down)_proj$")
SETTINGS = {
    "quant_method": METHOD,
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
# A row on one side is a column on the other, so an expert's codes are held whole. gpt-oss's take 8.3 MB. Larger ones
# are taken in parts of this size, and then read more than once.
_MOST_CODES = 9 << 20
_threads = threading.local()


def find(tensors: Tensors, settings: Settings) -> Iterator[Packed]:
    stems = (name.rpartition("_")[0] for name in tensors if name.endswith(("_proj_blocks", "_proj_scales")))
    for name in dict.fromkeys(stems):
        parts = {each: tensors[each] for each in (f"{name}_blocks", f"{name}_scales") if each in tensors}
        yield Packed(name, parts, partial(_open, name, parts))


def _open(name: str, parts: Tensors) -> Dequantized:
    if len(parts) == 1:
        raise unusable(f"{min(parts)} lacks its {name}_{'scales' if f'{name}_blocks' in parts else 'blocks'}")
    codes, scales = parts.values()
    is_bytes = codes.dtype is U8 and scales.dtype in (U8, E8M0) and codes.numel
    if not is_bytes or len(scales.shape) != 3 or codes.shape != (*scales.shape, _GROUP_BYTES):
        found = " and ".join(f"{part.dtype} {list(part.shape)}" for part in (codes, scales))
        raise unusable(f"{name}_blocks and its scales are {found}, which are not 16 bytes for each scale")
    return Mxfp4Values(codes, scales)


def _expert(stack: LazyTensor, number: int) -> LazyTensor:
    return Slice(stack, number * (stack.numel // stack.shape[0]), stack.shape[1:])


def _experts_of(stack: LazyTensor, bands: Iterable[Band]) -> list[Stretch]:
    size = stack.numel // stack.shape[0]
    return [(stack, number * size, size) for number in {band.matrix for band in bands}]


class Mxfp4Values(Dequantized):
    __slots__ = ("_held",)

    def __init__(self, codes: LazyTensor, scales: LazyTensor) -> None:
        experts, outputs, groups = scales.shape
        super().__init__((experts, groups * GROUP, outputs), codes, scales, GROUP, groups * GROUP)
        self._held = max(1, _MOST_CODES // (outputs * _GROUP_BYTES))
        """How many groups of each row are in memory at a time."""

    def touched(self, start: int, count: int) -> Iterable[Stretch]:
        return [each for part in self.inputs() for each in _experts_of(part, self._bands.covering(start, count))]

    def _codes_from(self, expert: int, first: int) -> list[memoryview]:
        """With their scales. Each thread keeps its latest, which serve its next blocks too."""
        if getattr(_threads, "key", None) != (self, expert, first):
            count = min(self._held, self.scales.shape[2] - first)
            parts = [narrow(_expert(part, expert), 1, first, count) for part in self.inputs()]
            _threads.key, length = None, parts[0].nbytes
            if len(getattr(_threads, "buffer", ())) < length + parts[1].nbytes:
                _threads.buffer = memoryview(bytearray(length + parts[1].nbytes))
            _threads.parts = [_threads.buffer[:length], _threads.buffer[length : length + parts[1].nbytes]]
            for part, buffer in zip(parts, _threads.parts, strict=True):
                part.fill_all(buffer)
            _threads.key = self, expert, first
        held: list[memoryview] = _threads.parts
        return held

    def decode(self, band: Band, out: memoryview, dtype: DType) -> bool:
        group, overflowed = band.first // GROUP, False
        while out:
            skipped = group % self._held
            target = out[: (self._held - skipped) * GROUP * self.shape[2] * dtype.size]
            codes, scales = self._codes_from(band.matrix, group - skipped)
            overflowed |= kernels.from_mxfp4(kernels.Typed(target, dtype), codes, scales, self.shape[2], skipped)
            group, out = group - skipped + self._held, out[len(target) :]
        return overflowed


class Mxfp4Codes(Codes):
    __slots__ = ()

    def __init__(self, source: LazyTensor, kept: KeptScales) -> None:
        experts, inputs, outputs = source.shape
        groups, step = inputs // GROUP, max(1, _MOST_CODES // (inputs // 2))
        super().__init__(source, U8, (experts, outputs, groups, _GROUP_BYTES), outputs, inputs // 2, step)
        self.scales = Scales(self, U8, self.shape[:-1], 1, kept)

    def touched(self, start: int, count: int) -> Iterable[Stretch]:
        return _experts_of(self.source, self.bands.covering(start, count))

    def encode(self, band: Band, codes: memoryview, scales: memoryview) -> None:
        columns = narrow(_expert(self.source, band.matrix), 1, band.first, band.rows)
        # Four groups make a cache line of codes.
        step = rows_at_a_time(columns, 4 * GROUP if columns.nbytes // columns.shape[0] * GROUP < BLOCK else GROUP)
        for first in range(0, columns.shape[0], step):
            with scratch(length := min(step, columns.shape[0] - first) * band.rows * columns.dtype.size) as raw:
                columns.fill(first * band.rows, raw[:length])
                kernels.to_mxfp4(kernels.Typed(raw[:length], columns.dtype), codes, scales, band.rows, first // GROUP)


def named(name: str, codes: LazyTensor, scales: LazyTensor) -> Tensors:
    return {f"{name}_blocks": codes, f"{name}_scales": scales}
