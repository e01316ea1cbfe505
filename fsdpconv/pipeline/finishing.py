"""The last steps, which make the tensors and the config what will be written."""

from dataclasses import replace

from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.weights import Weights
from fsdpconv.transforms import casting, ties
from fsdpconv.transforms.edits import matching


def drop_tied_copies(weights: Weights, job: Job) -> Weights:
    if weights.config is None:
        return weights
    tensors, config = ties.drop_tied_head(weights.tensors, weights.config, job.notes)
    return replace(weights, tensors=tensors, config=config)


def cast(weights: Weights, job: Job) -> Weights:
    if job.options.dtype is None:
        return weights
    kept: set[str] = set()
    for glob in job.options.keep_fp32:
        names = matching(glob, weights.tensors) or _matching_by_origin(glob, weights)
        if not names:
            job.notes.warn(f"--keep-fp32 '{glob}' matches no tensor.")
        kept |= names
    return replace(weights, tensors=casting.cast(weights.tensors, job.options.dtype, kept, job.notes))


def update_config(weights: Weights, job: Job) -> Weights:
    if weights.config is None:
        return weights
    config, requested = weights.config.without_fsdp_prefix(), job.options.dtype
    # A quantized model's floats are mostly scales, which say nothing of the dtype that it computes in.
    stored = None if "quantization_config" in config.fields else casting.main_dtype(weights.tensors)
    if dtype := requested or stored:
        config = config.with_dtype(dtype.torch, requested=requested is not None)
    return replace(weights, config=config)


def _matching_by_origin(glob: str, weights: Weights) -> set[str]:
    return {name for name in weights.tensors if matching(glob, weights.origins_of(name))}
