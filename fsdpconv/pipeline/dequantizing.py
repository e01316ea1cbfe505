"""--dequantize, and the other jobs that need the values which a checkpoint's codes stand for."""

from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError
from fsdpconv.job import Job
from fsdpconv.quantization.detection import modules_with_codes
from fsdpconv.quantization.methods import dequantize, dequantize_if_known
from fsdpconv.tensors.lazy import Tensors, Unreadable
from fsdpconv.weights import Kind, Weights


def dequantize_source(weights: Weights, job: Job) -> Weights:
    """Where the options need plain weights. What a quantized base fills in is plain, and a mix would not load."""
    options = job.options
    if not (options.dequantize or options.quantize or (options.fill_missing and job.is_base_dequantized)):
        return weights
    stated = (config.quantization for config in (weights.config, job.base_config) if config)
    settings = next(filter(None, stated), None)
    if not (modules := modules_with_codes(weights.tensors, is_stated=settings is not None)):
        return weights
    if settings is None:
        raise AmbiguousError(
            f"The weights of {min(modules)} are quantized, and no quantization_config says how. Give --model the "
            "quantized release, or add that field with --set-config."
        )
    plain = weights.remade(*dequantize(weights.tensors, settings))
    return replace(plain, is_dequantized=True).with_fingerprint(settings)


def values_of(weights: Weights) -> Tensors:
    """For judging a result. The codes of a scheme that we do not read stay as they are."""
    is_quantized = weights.config and weights.config.quantization and weights.kind is Kind.MODEL
    if not (weights.config and is_quantized and weights.quantized_modules()):
        return weights.tensors
    return dequantize_if_known(weights.tensors, weights.config.quantization)


def report_scales(weights: Weights, job: Job) -> None:
    """Codes that are passed through are of no use without the right scales."""
    for name, tensor in values_of(weights).items():
        if isinstance(tensor, Unreadable) and isinstance(tensor.error, DamagedError):
            if not job.options.selects:
                raise tensor.error
            job.notes.report(Code.SELECTION, f"{name} does not have both its codes and their scales.")
            return
