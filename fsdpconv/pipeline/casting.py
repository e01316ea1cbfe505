"""--dtype and --keep-fp32."""

import re
from collections import Counter
from collections.abc import Collection, Hashable

from fsdpconv.errors import UsageError
from fsdpconv.model import roles
from fsdpconv.model.quantization import quantized
from fsdpconv.notes import Notes
from fsdpconv.tensors.computed import Cast
from fsdpconv.tensors.dtypes import BF16, F16, F32, DType
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.stored import storage_key
from fsdpconv.text import plural, some

_SPELLINGS = {
    **dict.fromkeys(("bf16", "bfloat16"), BF16),
    **dict.fromkeys(("fp16", "f16", "float16", "half"), F16),
    **dict.fromkeys(("fp32", "f32", "float32", "float"), F32),
}
# Routers add these small biases to scores near 1, so rounding them changes which experts run.
_ROUTER_BIAS = re.compile(r"(e_score_correction_bias|expert_bias(_E)?)$")


def parse_dtype(spelling: object) -> DType:
    name = str(spelling).strip().lower().removeprefix("torch.")
    if name not in _SPELLINGS:
        raise UsageError(f"--dtype must be bf16, fp16 or fp32, not {str(spelling)!r}.")
    return _SPELLINGS[name]


def cast(tensors: Tensors, dtype: DType, keep: Collection[str], notes: Notes) -> Tensors:
    """`keep` names the tensors that the user wants left as they are."""
    biases = {name for name, tensor in tensors.items() if tensor.dtype is F32 and _ROUTER_BIAS.search(name)}
    kept = quantized(tensors) | biases | set(keep)
    wanted = [name for name, tensor in tensors.items() if tensor.dtype.castable and tensor.dtype is not dtype]
    if spared := [name for name in wanted if name in kept]:
        notes.tell(f"Left {plural(len(spared), 'tensor')} uncast: {some(spared, 2)}.")
    result = dict(tensors)
    casts: dict[Hashable, LazyTensor] = {}  # Tied tensors share one cast, and so stay tied.
    for name in wanted:
        if name not in kept:
            result[name] = casts.setdefault(storage_key(tensors[name]), _cast(tensors[name], dtype))
    return result


def _cast(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    # A merged weight is a cast of its fp32 value, and rounding that twice would lose accuracy.
    source = tensor.source if isinstance(tensor, Cast) else tensor
    return source if source.dtype is dtype else Cast(source, dtype)


def main_dtype(tensors: Tensors) -> DType | None:
    """The float dtype that most of the parameters have."""
    counts: Counter[DType] = Counter()
    for name, tensor in tensors.items():
        if tensor.dtype.castable and not (tensor.shape[2:] and roles.is_buffer(name)):  # Old causal masks are large.
            counts[tensor.dtype] += tensor.numel
    return counts.most_common(1)[0][0] if counts else None
