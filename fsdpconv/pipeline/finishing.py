"""The last steps, which make the tensors and the config what will be written."""

from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.model.config import Library
from fsdpconv.model.folders import fp32_by_trainer
from fsdpconv.names.patterns import matching
from fsdpconv.pipeline import casting
from fsdpconv.pipeline.base import published_base
from fsdpconv.pipeline.fitting import is_quantized
from fsdpconv.tensors.computed import Cast
from fsdpconv.tensors.dtypes import BF16, F16, F32, DType
from fsdpconv.text import some
from fsdpconv.weights import Kind, Weights


def cast(weights: Weights, job: Job) -> Weights:
    if job.options.dtype is None:
        return weights
    kept = _kept_in_fp32(weights, job, job.options.dtype)
    for glob in job.options.keep_fp32:
        names = _matching(glob, weights)
        if not names:
            job.notes.report(Code.UNUSED_OPTION, f"--keep-fp32 '{glob}' matches no tensor.")
        kept |= names
    return replace(weights, tensors=casting.cast(weights.tensors, job.options.dtype, kept, job.notes))


def update_config(weights: Weights, job: Job) -> Weights:
    if weights.config is None or weights.config.library is Library.OTHER:
        return weights
    config, requested = weights.config.without_fsdp_prefix(), job.options.dtype
    config = config.with_field(("transformers_weights",), None)  # It names a file of the base model's.
    if config.states_quantization and not is_quantized(weights):
        job.notes.tell("The weights are not quantized, so quantization_config was removed from config.json.")
        config = config.without_quantization()
    is_set = not job.options.fields_set.isdisjoint(("dtype", "torch_dtype"))
    # A quantized model's floats are mostly scales, which say nothing of the dtype that it computes in.
    stored = None if config.states_quantization or is_set else casting.main_dtype(weights.tensors)
    if requested is F16 and (large := _too_large_for_fp16(weights, job)):
        job.notes.tell(f"config.json says float32, since loading in float16 would make {some(large, 2)} infinite.")
        requested = F32
    if (dtype := requested or stored) and config.library is Library.TRANSFORMERS:
        config = config.with_dtype(dtype.torch, requested=requested is not None)
    return replace(weights, config=config)


def _matching(glob: str, weights: Weights) -> set[str]:
    by_origin = (name for name in weights.tensors if matching(glob, weights.origins_of(name)))
    return matching(glob, weights.tensors) or set(by_origin)


def _too_large_for_fp16(weights: Weights, job: Job) -> list[str]:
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


def _kept_in_fp32(weights: Weights, job: Job, dtype: DType) -> set[str]:
    """What the class, the base model or the trainer holds in fp32 while the rest has 16 bits."""
    if dtype is F32 or weights.kind is not Kind.MODEL:
        return set()
    parameters = weights.fit.architecture.parameters if weights.fit else {}
    by_class = [name for name, parameter in parameters.items() if dtype.torch in parameter.fp32_instead_of]
    kept = {name for names in weights.names_for(by_class).values() for name in names}
    base = published_base(weights, job)
    if casting.main_dtype(base) in (BF16, F16):
        published = weights.naming.to_published(weights.tensors)
        wide = (name for name in published.tensors if name in base and base[name].dtype is F32)
        kept |= {source for name in wide for source in published.sources_of(name)}
    by_trainer = fp32_by_trainer(job.folders)
    return kept | {name for name in weights.tensors if not by_trainer.isdisjoint(weights.origins_of(name))}
