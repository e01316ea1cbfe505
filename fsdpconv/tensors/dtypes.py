"""Element types, under the names that safetensors, torch and numpy give them."""

from dataclasses import dataclass
from functools import cached_property

from fsdpconv.errors import UsageError


@dataclass(frozen=True, eq=False)
class DType:
    torch: str
    safetensors: str | None
    size: int
    numpy: str | None = None
    storage: str | None = None
    """The class that torch.save names for a storage of this type."""
    packs: int = 1
    """How many numbers one element holds. safetensors counts those in the last axis, and torch the elements."""

    @cached_property
    def castable(self) -> bool:
        """Whether this is a real float of 16 bits or more."""
        return self in (F64, F32, F16, BF16)

    @cached_property
    def is_float(self) -> bool:
        """Whether it has a code for NaN."""
        return self.packs == 1 and ("float" in self.torch or "complex" in self.torch)

    def __str__(self) -> str:
        return self.torch


F64 = DType("float64", "F64", 8, "<f8", "DoubleStorage")
F32 = DType("float32", "F32", 4, "<f4", "FloatStorage")
F16 = DType("float16", "F16", 2, "<f2", "HalfStorage")
BF16 = DType("bfloat16", "BF16", 2, None, "BFloat16Storage")
U8 = DType("uint8", "U8", 1, "u1", "ByteStorage")
I32 = DType("int32", "I32", 4, "<i4", "IntStorage")
E4M3 = DType("float8_e4m3fn", "F8_E4M3", 1)
E8M0 = DType("float8_e8m0fnu", "F8_E8M0", 1)

ALL = (
    F64,
    F32,
    F16,
    BF16,
    U8,
    DType("int64", "I64", 8, "<i8", "LongStorage"),
    I32,
    DType("int16", "I16", 2, "<i2", "ShortStorage"),
    DType("int8", "I8", 1, "i1", "CharStorage"),
    DType("uint64", "U64", 8, "<u8"),
    DType("uint32", "U32", 4, "<u4"),
    DType("uint16", "U16", 2, "<u2"),
    DType("bool", "BOOL", 1, "?", "BoolStorage"),
    DType("complex64", "C64", 8, "<c8", "ComplexFloatStorage"),
    DType("complex128", None, 16, "<c16", "ComplexDoubleStorage"),
    E4M3,
    DType("float8_e5m2", "F8_E5M2", 1),
    DType("float8_e4m3fnuz", "F8_E4M3FNUZ", 1),
    DType("float8_e5m2fnuz", "F8_E5M2FNUZ", 1),
    E8M0,
    DType("float4_e2m1fn_x2", "F4", 1, "u1", packs=2),
)
BY_TORCH = {dtype.torch: dtype for dtype in ALL}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in ALL if dtype.safetensors}
BY_STORAGE = {dtype.storage: dtype for dtype in ALL if dtype.storage} | {"UntypedStorage": U8}
# Quantized tensors are not read, but a non-zip file must be stepped through by the sizes of their storages.
BY_STORAGE |= {"QInt8Storage": U8, "QUInt8Storage": U8, "QInt32Storage": I32}


_SPELLINGS = {
    **dict.fromkeys(("bf16", "bfloat16"), BF16),
    **dict.fromkeys(("fp16", "f16", "float16", "half"), F16),
    **dict.fromkeys(("fp32", "f32", "float32", "float"), F32),
}


def parse_dtype(spelling: object) -> DType:
    name = str(spelling).strip().lower().removeprefix("torch.")
    if name not in _SPELLINGS:
        raise UsageError(f"--dtype must be bf16, fp16 or fp32, not {str(spelling)!r}.")
    return _SPELLINGS[name]
