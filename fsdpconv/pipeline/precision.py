"""Decides whether the result is plain or quantized, and in which dtype."""

from dataclasses import replace

from fsdpconv.job import Job
from fsdpconv.pipeline.casting import cast
from fsdpconv.pipeline.fill_missing import published_base
from fsdpconv.pipeline.quantizing import as_published, quantize
from fsdpconv.pipeline.results import Resolved
from fsdpconv.quantization.dequantized import Dequantized
from fsdpconv.quantization.detection import is_cache_scale
from fsdpconv.tensors.dtypes import BF16, DType
from fsdpconv.weights import Weights


def settle_precision(weights: Weights, resolved: Resolved, job: Job) -> tuple[Weights, DType | None]:
    """Also gives the dtype that the plain weights were cast to."""
    dtype = job.options.dtype
    if job.options.quantize:
        return quantize(weights, resolved, dtype or BF16, job), dtype or BF16
    if weights.is_dequantized and (kept := _in_the_form_of_the_base(weights, resolved, job)):
        return kept, dtype
    if weights.is_dequantized:
        dtype = dtype or BF16
        again = "" if job.options.dequantize else ", as the base model's are. --quantize quantizes the result again"
        job.notes.tell(f"Wrote plain weights in {dtype} for those that were quantized{again}.")
        weights = replace(weights, config=weights.config and weights.config.without_quantization())
    return cast(weights, resolved, dtype, job) if dtype else weights, dtype


def _in_the_form_of_the_base(weights: Weights, resolved: Resolved, job: Job) -> Weights | None:
    """For a merge that has touched no quantized weight, as one into gpt-oss's attention."""
    options, match, settings = job.options, resolved.match, job.base_config and job.base_config.quantization
    if (
        options.dequantize
        or options.fill_missing
        or not (weights.unmerged and weights.config and settings and job.base)
    ):
        return None
    base = published_base(match, job) if match else job.plain_base
    packed = {name for name in weights.tensors if isinstance(base.get(name), Dequantized)}
    kept = as_published(weights, base, job)
    # The base's config would not spare a new layer, such as a classifier.
    new = {name for name in weights.tensors.keys() - base.keys() if len(weights.tensors[name].shape) > 1}
    if not packed or packed != kept.keys() or new - {match and match.architecture.head}:
        return None
    rest = cast(weights, resolved, options.dtype, job) if options.dtype else weights
    tensors = {name: tensor for name, tensor in rest.tensors.items() if name not in kept}
    parts = {name: weight.stored_as(name) for name, weight in kept.items()}
    tensors |= {name: tensor for name, tensor in job.base.tensors.items() if is_cache_scale(name) and name not in base}
    tensors |= {name: part for each in parts.values() for name, part in each.items()}
    job.notes.tell(f"The merge changes no quantized weight, so those stay as {job.base.name} has them.")
    restored = weights.remade(tensors, {part: (name,) for name, each in parts.items() for part in each})
    return replace(restored, config=weights.config.with_quantization(settings, job.base_config))
