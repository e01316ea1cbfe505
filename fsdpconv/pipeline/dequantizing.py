"""--dequantize, and the other jobs that need the values which a checkpoint's codes stand for."""

from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError
from fsdpconv.job import Job
from fsdpconv.quantization.detection import modules_with_codes
from fsdpconv.quantization.methods import METHODS, dequantize, dequantize_if_known, method_of
from fsdpconv.quantization.skip_list import contradictions
from fsdpconv.tensors.lazy import Tensors, Unreadable
from fsdpconv.text import some
from fsdpconv.weights import Kind, Weights


def dequantize_source(weights: Weights, job: Job) -> Weights:
    """Where the options need plain weights."""
    options = job.options
    if not (options.dequantize or options.quantize or (options.fill_missing and _fills_in_plain(weights, job))):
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


def _fills_in_plain(weights: Weights, job: Job) -> bool:
    """A mix of plain layers and quantized ones would not load."""
    is_base_plain = not (job.base_config and job.base_config.states_quantization)
    settings = weights.config and weights.config.quantization
    return job.is_base_dequantized or bool(is_base_plain and settings and method_of(settings) in METHODS)


def values_of(weights: Weights) -> Tensors:
    """For judging a result. The codes of a scheme that we do not read stay as they are."""
    is_quantized = weights.config and weights.config.quantization and weights.kind is Kind.MODEL
    if not (weights.config and is_quantized and weights.quantized_modules()):
        return weights.tensors
    return dequantize_if_known(weights.tensors, weights.config.quantization)


def validate_codes(weights: Weights, job: Job) -> None:
    """Codes that are passed through are of no use without the right scales, and a config that says where they are."""
    values = values_of(weights)
    for name, tensor in values.items():
        if isinstance(tensor, Unreadable) and isinstance(tensor.error, DamagedError):
            if not job.options.selects:
                raise tensor.error
            job.notes.report(
                Code.QUANTIZATION,
                f"The selection parts the codes of {name} from their scales, without which they are no weights.",
                "Select both. Add --dequantize for plain weights.",
            )
            return
    config = weights.config
    if values is weights.tensors or not (config and config.quantization):
        return
    listed, unlisted = contradictions(values, config.quantization, config.number("num_hidden_layers") or 0)
    for modules, fault in ((listed, "spares {}, which hold codes"), (unlisted, "does not spare {}, which are plain")):
        if modules:
            job.notes.report(
                Code.QUANTIZATION,
                f"quantization_config from {config.origin} {fault.format(some(modules, 2))}, so they would be misread.",
                "Correct its list of layers. Add --dequantize for plain weights.",
            )
