"""The steps for a checkpoint that holds LoRA."""

from dataclasses import replace

from fsdpconv.errors import AmbiguousError
from fsdpconv.fit.authorities import InstalledTransformers
from fsdpconv.fit.fit import Circumstances
from fsdpconv.fit.knowledge import find_fit
from fsdpconv.fit.search import Search
from fsdpconv.pipeline.base import required_base
from fsdpconv.pipeline.job import Job
from fsdpconv.pipeline.weights import Kind, Lora, Weights
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.transforms.lora import merge
from fsdpconv.transforms.lora.adapter import adapter_tensors
from fsdpconv.transforms.lora.settings import find_settings
from fsdpconv.transforms.lora.split import has_adapters, split_peft


def apply_lora(weights: Weights, job: Job) -> Weights:
    """Merge the adapter, or take it out. The result keeps the names that the model had in training."""
    options = job.options
    if not has_adapters(weights.tensors):
        _object_to_lora_options(job)
        return weights
    if options.lora == "keep":
        return replace(weights, kind=Kind.PEFT_STATE)
    file = job.open_files.place(options.lora_config) if options.lora_config else None
    lora = Lora(split_peft(weights.tensors), find_settings(job.folders, file, options.lora_alpha))
    weights = replace(weights, lora=lora).decided_by(lora.settings.fields)
    if options.lora == "adapter" or (options.lora == "auto" and not lora.tensors.holds_base):
        adapter = adapter_tensors(lora.tensors, lora.settings, weights.config)
        stored_names = {tensor: name for name, tensor in weights.tensors.items()}
        origins = {name: (name, stored_names[tensor]) for name, tensor in adapter.items()}
        return replace(weights, tensors=adapter, origins=origins, kind=Kind.ADAPTER)
    return _merged(weights, lora, job)


def confirm_lora(weights: Weights, job: Job) -> Weights:
    """The scale is asked for only now, since names and shapes can be worked out without it."""
    if weights.lora:
        weights.lora.settings.tell_scales(weights.lora.tensors, job.notes)
        if weights.kind is Kind.MODEL:
            merge.report_merge(weights.lora.tensors, job.notes)
    return weights


def _object_to_lora_options(job: Job) -> None:
    options = job.options
    if options.lora == "adapter":
        raise AmbiguousError(f"{job.candidate} holds no LoRA tensors, so there is no adapter to write.")
    if options.lora == "merge" or options.lora_alpha or options.lora_config:
        job.notes.warn(f"{job.candidate} holds no LoRA tensors, so nothing is merged.")


def _merged(weights: Weights, lora: Lora, job: Job) -> Weights:
    peft, settings = lora
    merge.refuse_unmergeable(settings, holds_base=peft.holds_base)
    base: Tensors = {}
    if not peft.holds_base:
        model = required_base(job, "--lora merge")
        base = _as_trained(model.tensors, peft.model_names, weights, job)
        weights = weights.decided_by(model.identity())
    tensors = merge.merge(peft, settings, weights.config, base)
    origins = {name: (name, *peft.stored_names.get(name, ())) for name in tensors}
    return replace(weights, tensors=tensors, origins=origins)


def _as_trained(base: Tensors, adapted: list[str], weights: Weights, job: Job) -> Tensors:
    """The base model's weights as they are published or as they are in memory, whichever the adapter names."""
    if weights.config is None:
        return base
    search = Search(base, weights.config, Circumstances(saved_by_transformers=True), base)
    installed = InstalledTransformers(None, trust_remote_code=False)
    fit = find_fit(search, installed, str(job.options.model))
    if fit is None:
        return base
    in_memory = {number: forms.memory for number, forms in enumerate(fit.spelling.vocabulary.forms)}
    spellings = [base, fit.spelling.naming(in_memory, modernise=True).to_published(base).tensors]
    return max(spellings, key=lambda tensors: sum(name in tensors for name in adapted))
