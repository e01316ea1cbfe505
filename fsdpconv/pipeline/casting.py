"""--dtype and --keep-fp32."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.model import roles
from fsdpconv.model.folders import fp32_by_trainer
from fsdpconv.names.patterns import matching
from fsdpconv.pipeline.fill_missing import published_base
from fsdpconv.pipeline.results import Resolved
from fsdpconv.quantization.dequantized import Dequantized
from fsdpconv.quantization.detection import quantized
from fsdpconv.regexes import regex
from fsdpconv.tensors.computed import Cast, as_dtype, uncast
from fsdpconv.tensors.dtypes import BF16, F16, F32, DType
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.stored import storage_key
from fsdpconv.text import plural, some
from fsdpconv.weights import Kind, Weights

# Routers add these small biases to scores near 1, so rounding them changes which experts run.
_ROUTER_BIAS = regex(r"(e_score_correction_bias|expert_bias(_E)?)$")


def cast(weights: Weights, resolved: Resolved, dtype: DType, job: Job) -> Weights:
    tensors = weights.tensors
    kept = quantized(tensors) | {name for name in tensors if tensors[name].dtype is F32 and _ROUTER_BIAS.search(name)}
    if dtype is not F32 and weights.kind is Kind.MODEL:
        kept |= _usually_in_fp32(weights, resolved, dtype, job)
    kept |= kept_by_user(weights, job)

    wanted = [name for name, tensor in tensors.items() if tensor.dtype.castable and tensor.dtype is not dtype]
    if spared := [name for name in wanted if name in kept]:
        job.notes.tell(f"Left {plural(len(spared), 'tensor')} uncast: {some(spared, 2)}.")
    result = dict(tensors)
    casts: dict[Hashable, LazyTensor] = {}  # Tied tensors share one cast, and so stay tied.
    for name in wanted:
        if name not in kept:
            result[name] = casts.setdefault(storage_key(tensors[name]), as_dtype(uncast(tensors[name]), dtype))
    return replace(weights, tensors=result)


def kept_by_user(weights: Weights, job: Job) -> set[str]:
    kept: set[str] = set()
    for glob in job.options.keep_fp32:
        if not (names := _matching(glob, weights)):
            job.notes.report(Code.UNUSED_OPTION, f"--keep-fp32 '{glob}' matches no tensor.")
        kept |= names
    return kept


def _usually_in_fp32(weights: Weights, resolved: Resolved, dtype: DType, job: Job) -> set[str]:
    """What the class, the base model or the trainer holds in fp32 while the rest has 16 bits."""
    parameters = resolved.match.architecture.parameters if resolved.match else {}
    by_class = [name for name, parameter in parameters.items() if dtype.torch in parameter.fp32_instead_of]
    kept = {name for names in resolved.names_for(by_class, weights.tensors).values() for name in names}
    base = {name: t for name, t in published_base(resolved.match, job).items() if not isinstance(t, Dequantized)}
    if main_dtype(base) in (BF16, F16):
        published = resolved.naming.to_published(weights.tensors)
        wide = (name for name in published.tensors if name in base and base[name].dtype is F32)
        kept |= {source for name in wide for source in published.sources_of(name)}
    by_trainer = fp32_by_trainer(job.folders)
    return kept | {name for name in weights.tensors if not by_trainer.isdisjoint(weights.origins_of(name))}


def _matching(glob: str, weights: Weights) -> set[str]:
    by_origin = (name for name in weights.tensors if matching(glob, weights.origins_of(name)))
    return matching(glob, weights.tensors) or set(by_origin)


def too_large_for_fp16(weights: Weights, job: Job) -> list[str]:
    """Of those that --keep-fp32 has spared. from_pretrained casts them to the config's dtype all the same."""
    found = []
    for name in sorted({name for glob in job.options.keep_fp32 for name in _matching(glob, weights)}):
        tensor = weights.tensors[name]
        if job.reads_weights and tensor.dtype.castable and tensor.dtype is not F16:
            trial = Cast(tensor, F16)
            for span in trial.spans():
                trial.read(*span)
            found += [name] * trial.overflowed
    return found


def main_dtype(tensors: Tensors) -> DType | None:
    """The float dtype that most of the parameters have."""
    counts: Counter[DType] = Counter()
    for name, tensor in tensors.items():
        if tensor.dtype.castable and not (tensor.shape[2:] and roles.is_buffer(name)):  # Old causal masks are large.
            counts[tensor.dtype] += tensor.numel
    return counts.most_common(1)[0][0] if counts else None
