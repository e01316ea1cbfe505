"""--quantize."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, UnsupportedError
from fsdpconv.job import Job
from fsdpconv.model.config import Config, Library
from fsdpconv.names.templates import folded
from fsdpconv.pipeline import linear_layers
from fsdpconv.pipeline.casting import cast, kept_by_user
from fsdpconv.pipeline.damage.zeros import watch_rows
from fsdpconv.pipeline.fill_missing import published_base
from fsdpconv.pipeline.results import Resolved
from fsdpconv.quantization import block_fp8, mxfp4
from fsdpconv.quantization.dequantized import BlockScaled, Dequantized, Settings
from fsdpconv.quantization.methods import dequantize, method_of
from fsdpconv.quantization.quantized import Codes, KeptScales
from fsdpconv.tensors.computed import as_dtype, uncast
from fsdpconv.tensors.dtypes import F32, F64, DType
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.scanning import Scanned
from fsdpconv.text import plural, some
from fsdpconv.weights import Kind, Weights

_SAMPLED_WEIGHTS, _SAMPLED_VALUES = 4, 1 << 16


class _Scheme(NamedTuple):
    names: list[str]
    """The weights to quantize."""
    settings: Settings
    codes_of: Callable[[LazyTensor], Codes]
    named: Callable[[str, LazyTensor, LazyTensor], Tensors]


class _Followed(NamedTuple):
    """A model that is quantized by the method that was asked for: --model, or else the source."""

    tensors: Tensors
    config: Config | None = None

    @property
    def settings(self) -> Settings:
        return (self.config and self.config.quantization) or {}


def quantize(weights: Weights, resolved: Resolved, dtype: DType, job: Job) -> Weights:
    """`dtype` is for the tensors that are spared."""
    config, method = weights.config, job.options.quantize
    if weights.kind is not Kind.MODEL:
        advice = " Add --lora merge." if resolved.lora or weights.kind is Kind.PEFT_STATE else ""
        raise UnsupportedError(f"--quantize is for a whole model, and this result is none.{advice}")
    if config is None or config.library is not Library.TRANSFORMERS:
        raise AmbiguousError(
            "--quantize needs the config.json of a transformers model. Name the base model with --model."
        )
    if not weights.is_dequantized and any("quantization_config" in each for each in job.options.set_config):
        job.notes.report(Code.UNUSED_OPTION, "--quantize writes its own quantization_config, whatever was set.")
    followed, kept = _followed(weights, resolved, job), kept_by_user(weights, job)
    choose = _fp8 if method == block_fp8.METHOD else _mxfp4
    scheme = choose(weights, config, resolved, followed, kept, job)

    # Codes that stand for the very values are taken as they are: to make them anew would round those again.
    unchanged = as_published(weights, followed.tensors, job)
    if resolved.lora:
        merged = [name for name in scheme.names if name not in unchanged]
        _report_lost_update({name: uncast(weights.tensors[name]) for name in merged}, followed, scheme, job)
    tensors, sources = dict(cast(weights, resolved, dtype, job).tensors), dict[str, tuple[str, ...]]()
    for name in tensors.keys() & followed.tensors.keys() - kept:  # The base may round what its class holds in fp32.
        if tensors[name].dtype is F32 and followed.tensors[name].dtype is dtype:
            tensors[name] = as_dtype(tensors[name], dtype)
    for name in scheme.names:
        if weight := unchanged.get(name):
            parts = scheme.named(name, weight.codes, weight.scales)
        else:
            exact = uncast(weights.tensors[name])
            exact = as_dtype(exact, F32) if exact.dtype is F64 else exact
            codes = scheme.codes_of(Scanned(exact, watch_rows(name, exact)))
            parts = scheme.named(name, codes, codes.scales)
        del tensors[name]
        tensors |= parts
        sources |= dict.fromkeys(parts, (name,))
    like = f", as in {followed.config.origin}" if followed.config else ""
    job.notes.tell(f"Quantized {plural(len(scheme.names), 'weight')} to {method}{like}. The rest is in {dtype}.")
    quantized = replace(
        weights.remade(tensors, sources), config=config.with_quantization(scheme.settings, followed.config)
    )
    return quantized.with_fingerprint(job.base.identity()) if job.base and followed.config else quantized


def _report_lost_update(merged: Tensors, base: _Followed, scheme: _Scheme, job: Job) -> None:
    """The base's values are codes already, so an update of less than half a step rounds back to them."""
    names = [name for name in merged if isinstance(base.tensors.get(name), Dequantized) and merged[name].dtype is F32]
    if not (job.reads_weights and names):
        return
    from fsdpconv.tensors import numeric

    kept = whole = 0.0
    for name in names[:: -(-len(names) // _SAMPLED_WEIGHTS)]:
        codes = scheme.codes_of(merged[name])
        rounded = dequantize(scheme.named(name, codes, codes.scales), scheme.settings).tensors[name]
        count = min(rounded.numel, base.tensors[name].numel, _SAMPLED_VALUES)
        old, new, written = (numeric.values(each, 0, count) for each in (base.tensors[name], merged[name], rounded))
        kept, whole = kept + float((written - old) @ (new - old)), whole + float((new - old) @ (new - old))
    if kept < whole / 2:
        job.notes.report(
            Code.ZERO_UPDATE,
            f"Only about {max(0, kept / whole):.0%} of the adapter's update is left after quantizing.",
            "Leave out --quantize to keep all of it, or serve the adapter on the quantized base.",
        )


def as_published(weights: Weights, published: Tensors, job: Job) -> dict[str, Dequantized]:
    """Those of a model's quantized weights whose values the result still has."""

    def is_unchanged(name: str) -> bool:
        is_unmerged = not job.options.rename and weights.unmerged.issuperset(weights.origins_of(name))
        return is_unmerged or uncast(weights.tensors[name]) is published[name]

    return {
        name: weight
        for name, weight in published.items()
        if isinstance(weight, Dequantized) and name in weights.tensors and is_unchanged(name)
    }


def _followed(weights: Weights, resolved: Resolved, job: Job) -> _Followed:
    base = published_base(resolved.match, job) if resolved.match else job.base_tensors()
    for model in (_Followed(base, job.base_config), _Followed(weights.tensors, weights.config)):
        has_blocks = job.options.quantize != block_fp8.METHOD or model.settings.get(block_fp8.BLOCK)
        is_quantized = any(isinstance(tensor, Dequantized) for tensor in model.tensors.values())
        if method_of(model.settings) == job.options.quantize and has_blocks and is_quantized:
            return model
    return _Followed({})


def _fp8(
    weights: Weights, config: Config, resolved: Resolved, followed: _Followed, kept: set[str], job: Job
) -> _Scheme:
    tensors, form = weights.tensors, block_fp8.Form()
    if packed := {name: each for name, each in followed.tensors.items() if isinstance(each, BlockScaled)}:
        form = block_fp8.Form.like(packed[max(packed)], followed.settings)
        packed = {name: each for name, each in packed.items() if each.block == form.block}
        kinds = set(map(folded, packed))  # For the layers that the run has added.
        names = [n for n in tensors if n in packed or (n not in followed.tensors and folded(n) in kinds)]
    else:
        names = linear_layers.served_in_fp8(weights, config, resolved, job)
    names = [name for name in names if name not in kept and tensors[name].numel and tensors[name].dtype.castable]
    if not names:
        raise UnsupportedError(
            f"--quantize fp8 finds nothing to quantize in {config.class_name or config.model_type}: engines take "
            "FP8 only for the nn.Linear layers and the experts of a language model."
        )
    spared = linear_layers.spared_modules(tensors, set(names), resolved, kept)
    if not packed:
        _report_short_blocks(names, tensors, form, job)
    settings = block_fp8.settings_for(spared, form, followed.settings)
    codes_of = partial(block_fp8.Fp8Codes, form=form, kept=KeptScales())
    return _Scheme(names, settings, codes_of, partial(block_fp8.named, form=form))


def _report_short_blocks(names: list[str], tensors: Tensors, form: block_fp8.Form, job: Job) -> None:
    rows, columns = form.block
    if short := [name for name in names if tensors[name].shape[-2] % rows or tensors[name].shape[-1] % columns]:
        job.notes.report(
            Code.FEW_LOADERS,
            f"The widths of {some(short, 2)} are no multiples of {rows}, so their last blocks are short. transformers "
            "misreads those on a CPU or fails, and engines may refuse them. `fsdpconv check --run` reads them rightly.",
            tensors=short,
        )


def _mxfp4(
    weights: Weights, config: Config, resolved: Resolved, followed: _Followed, kept: set[str], job: Job
) -> _Scheme:
    names = [name for name, tensor in weights.tensors.items() if mxfp4.STACK.search(name) and len(tensor.shape) == 3]
    if config.model_type != mxfp4.MODEL_TYPE or not names:
        raise UnsupportedError(
            f"--quantize mxfp4 is for the experts of gpt-oss alone, which this {config.model_type} does not have. "
            "Use --quantize fp8."
        )
    for name in names:
        if name in kept:
            raise UnsupportedError(f"--keep-fp32 spares {name}, but vLLM takes all of gpt-oss's experts for MXFP4.")
        if (inputs := weights.tensors[name].shape[1]) % mxfp4.GROUP or not weights.tensors[name].numel:
            raise UnsupportedError(f"{name} has {inputs} inputs, and MXFP4 needs a multiple of {mxfp4.GROUP}.")
    settings = followed.settings or mxfp4.SETTINGS
    return _Scheme(names, settings, partial(mxfp4.Mxfp4Codes, kept=KeptScales()), mxfp4.named)
