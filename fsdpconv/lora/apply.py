"""Decides what becomes of a checkpoint that holds LoRA, and puts a merged model together."""

from dataclasses import replace
from itertools import takewhile

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.job import Job
from fsdpconv.lora import base_weights, merge
from fsdpconv.lora.adapter import extract_adapter
from fsdpconv.lora.merge import Lora
from fsdpconv.lora.methods import has_adapters
from fsdpconv.lora.model import find_adapted_model
from fsdpconv.lora.settings import find_settings
from fsdpconv.lora.split import require_shared_rank, split_peft
from fsdpconv.lora.trainers import find_spelling, in_terms_of_peft, stored_lora_settings
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.weights import Kind, Weights


def holds_lora(tensors: Tensors) -> bool:
    return has_adapters(tensors) or find_spelling(tensors) is not None


def apply_lora(weights: Weights, job: Job) -> tuple[Weights, Lora | None]:
    """Merge the adapter, or extract it. The result keeps the names that the model had in training."""
    options = job.options
    if not holds_lora(weights.tensors):
        if options.lora == "adapter":
            raise AmbiguousError(f"{job.candidate} holds no LoRA tensors, so there is no adapter to write.")
        if options.lora == "merge" or options.lora_alpha or options.lora_config:
            job.notes.report(Code.UNUSED_OPTION, f"{job.candidate} holds no LoRA tensors, so nothing is merged.")
        return weights, None
    if options.lora == "keep":
        return replace(weights, kind=Kind.PEFT_STATE), None

    file = job.open_files.place(options.lora_config) if options.lora_config else None
    stored = None
    if spelling := find_spelling(weights.tensors):
        weights, stored = in_terms_of_peft(weights, spelling, job), stored_lora_settings(spelling, job)
    settings = find_settings(job.folders, file, options.lora_alpha, stored)
    peft = split_peft(weights.tensors)
    if not settings.fields.get("use_bdlora"):  # Its factors are block-diagonal, and stored without their zeros.
        for target in peft.targets:
            require_shared_rank(target)
    model = None
    if matcher := job.matcher(weights.config):
        is_class_chosen = "architectures" in options.fields_set
        model = find_adapted_model(peft, settings, matcher, job.base_matcher, is_class_chosen=is_class_chosen)

    # The wrapper is what stands before a PeftModel's names, but not the model's own path to a part that PEFT was put
    # on.
    prefixes = [*peft.wrappers, *([model.prefix.removed] if model else [])]
    steps = zip(*(prefix.split(".") for prefix in prefixes), strict=False)
    wrapper = ".".join(step[0] for step in takewhile(lambda step: len(set(step)) == 1, steps))
    lora = Lora(peft, replace(settings, wrapper=wrapper), model)

    weights = weights.with_fingerprint(settings.fields)
    if options.lora == "adapter" or (options.lora == "auto" and not peft.holds_base):
        return extract_adapter(weights, lora, job), lora
    return _merge(weights, lora, job)


def _merge(weights: Weights, lora: Lora, job: Job) -> tuple[Weights, Lora]:
    peft, settings, model, _ = lora
    config = weights.config
    is_other_class = config and config.class_name and model and model.architecture.name != config.class_name
    is_other_class = is_other_class and model and not model.text_side
    is_quantized = peft.holds_base and bool(base_weights.packed_tensors(peft))
    has_trained_base = peft.holds_base and not is_quantized
    merge.refuse_unmergeable(peft, settings, has_trained_base=has_trained_base)

    # The weights to merge into are the checkpoint's own, or else the base model's.
    tensors, of_base = peft.base, {}
    if not has_trained_base:
        base = job.require_base("Merging into a quantized checkpoint" if is_quantized else "--lora merge")
        weights = weights.with_fingerprint(base.identity())
        weights = replace(weights, is_dequantized=weights.is_dequantized or job.is_base_dequantized)
        tensors = of_base = model.renamed(job.plain_base) if model else job.plain_base
        if is_quantized:
            tensors = base_weights.unquantized(peft, tensors)
            job.notes.tell(
                f"The checkpoint's base weights are quantized, so LoRA was merged into those of {job.options.model}. "
                "Unless they are in the same form, the outputs differ from training's by the error of quantization."
            )
        else:
            if model and is_other_class:  # A classifier that was started from a language model has no use for its head.
                tensors = {name: tensor for name, tensor in tensors.items() if name in model.shapes}
            tensors = base_weights.overlaid(tensors, peft, settings, model)
    placements = merge.place(tensors | peft.saved, peft, settings, model, job.base_config)
    tensors = merge.merge(tensors | peft.saved, placements, peft, settings, model)

    # The tensors of a token classifier may be a sequence classifier's too, but PEFT's task tells them apart.
    if config and model and is_other_class and model.task and model.task == settings.fields.get("task_type"):
        job.notes.tell(f"The adapter's task is {model.task}, so the class is {model.architecture.name}.")
        config = config.with_field(("architectures",), [model.architecture.name])
    origins = {
        name: (name, *(own for each in peft.origins_of(name) for own in weights.origins_of(each))) for name in tensors
    }
    unmerged = frozenset(name for name, tensor in tensors.items() if of_base.get(name) is tensor)
    merged = replace(weights, tensors=tensors, origins=origins, config=config, unmerged=unmerged)
    return merged, lora._replace(placements=placements)
