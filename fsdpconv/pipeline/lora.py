"""The steps for a checkpoint that holds LoRA."""

from dataclasses import replace
from itertools import takewhile

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.job import Job
from fsdpconv.lora import base_weights, declared, merge
from fsdpconv.lora.methods import has_adapters
from fsdpconv.lora.model import AdaptedModel, find_adapted_model
from fsdpconv.lora.settings import find_settings
from fsdpconv.lora.split import PeftTensors, require_shared_rank, split_peft
from fsdpconv.pipeline import adapter
from fsdpconv.pipeline.base import required_base
from fsdpconv.pipeline.knowledge import knowledge_of
from fsdpconv.pipeline.verdict import Summary
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import plural, some
from fsdpconv.weights import Kind, Lora, Weights


def apply_lora(weights: Weights, job: Job) -> Weights:
    """Merge the adapter, or take it out. The result keeps the names that the model had in training."""
    options = job.options
    if not has_adapters(weights.tensors):
        _object_to_lora_options(job)
        return weights
    if options.lora == "keep":
        verdict = Summary(False, "--lora keep leaves the trainer's names, under which from_pretrained loads nothing.")
        return replace(weights, kind=Kind.PEFT_STATE, verdict=verdict)
    lora = _understood(weights, job)
    weights = replace(weights, lora=lora).with_fingerprint(lora.settings.fields)
    if options.lora == "adapter" or (options.lora == "auto" and not lora.tensors.holds_base):
        return adapter.take_out(weights, lora, job)
    return _merged(weights, lora, job)


def confirm_lora(weights: Weights, job: Job) -> Weights:
    """The scale is asked for only now, since names and shapes can be worked out without it."""
    if weights.lora is None:
        return weights
    peft, settings, _, placements = weights.lora
    if weights.kind is Kind.ADAPTER:
        scales = adapter.scales(weights.lora)
    else:
        scales = {settings.scale(each.known_as, each.rank) for each in placements}
    formula = "alpha / sqrt(r)" if settings.fields.get("use_rslora") else "alpha / r"
    shown = f" {some(f'{scale:g}' for scale in sorted(scales))}" if scales else ""
    assumed = "" if settings.is_complete else " If it was trained with rsLoRA or alpha patterns, use --lora-config."
    job.notes.tell(f"LoRA scale{shown} ({formula}), from {settings.origin}.{assumed}")
    if weights.kind is Kind.MODEL:
        job.notes.tell(f"Merged LoRA into {plural(len(placements), 'weight')}.")
        if not any(map(merge.has_trained, peft.targets)):
            job.notes.report(
                Code.ZERO_UPDATE,
                "The LoRA update is zero everywhere, as before training: the merged weights equal the base model's.",
            )
    return weights


def hold_against_its_config(weights: Weights, job: Job) -> Weights:
    if weights.lora is None:
        return weights
    peft, settings, model, _ = weights.lora
    if model is None or not settings.is_complete or settings.fields.get("layer_replication"):
        return weights
    if not model.modules.issuperset(peft.adapted_modules):  # It is another model's, which is reported elsewhere.
        return weights
    missing = declared.missing_tensors(peft, settings, model)
    if job.options.selects:  # What the user has left out is no loss.
        left_out = {name.replace(".base_layer", "") for name in weights.left_out}
        missing = [name for name in missing if not any(name.rpartition(".")[0] in each for each in left_out)]
    if missing:
        job.notes.report(
            Code.MISSING,
            f"{settings.origin} says that {some(missing, 3)} {'were' if missing[1:] else 'was'} trained, but the "
            "checkpoint does not have that.",
            "If the base or the config is another run's, correct it with --model or --lora-config. Otherwise the "
            "trained values are lost.",
            missing,
        )
    elif weights.kind is Kind.ADAPTER and (undeclared := declared.undeclared_tensors(peft, settings, model)):
        job.notes.report(
            Code.UNEXPECTED,
            f"{settings.origin} gives {some(undeclared, 3)} no place, so PEFT would run without that.",
            "Pass the adapter_config.json of this run as --lora-config.",
            undeclared,
        )
    return weights


def _object_to_lora_options(job: Job) -> None:
    options = job.options
    if options.lora == "adapter":
        raise AmbiguousError(f"{job.candidate} holds no LoRA tensors, so there is no adapter to write.")
    if options.lora == "merge" or options.lora_alpha or options.lora_config:
        job.notes.report(Code.UNUSED_OPTION, f"{job.candidate} holds no LoRA tensors, so nothing is merged.")


def _understood(weights: Weights, job: Job) -> Lora:
    file = job.open_files.place(job.options.lora_config) if job.options.lora_config else None
    settings = find_settings(job.folders, file, job.options.lora_alpha)
    peft = split_peft(weights.tensors)
    if not settings.fields.get("use_bdlora"):  # Its factors are block-diagonal, and stored without their zeros.
        for target in peft.targets:
            require_shared_rank(target)
    knowledge = knowledge_of(weights, job)
    task = settings.fields.get("task_type")
    model = find_adapted_model(peft, knowledge.config, task, knowledge.sources()) if knowledge else None
    return Lora(peft, replace(settings, wrapper=_wrapper(peft, model)), model)


def _wrapper(peft: PeftTensors, model: AdaptedModel | None) -> str:
    """What stands before a PeftModel's names, unless that is the model's own path to a part that PEFT was put on."""
    prefixes = [*peft.wrappers, *([model.prefix.removed] if model else [])]
    steps = zip(*(prefix.split(".") for prefix in prefixes), strict=False)
    return ".".join(step[0] for step in takewhile(lambda step: len(set(step)) == 1, steps))


def _merged(weights: Weights, lora: Lora, job: Job) -> Weights:
    peft, settings, model, _ = lora
    is_quantized = peft.holds_base and bool(base_weights.packed_tensors(peft))
    has_trained_base = peft.holds_base and not is_quantized
    merge.refuse_unmergeable(peft, settings, has_trained_base=has_trained_base)
    tensors = peft.base
    if not has_trained_base:
        base = required_base(job, "Merging into a quantized checkpoint" if is_quantized else "--lora merge")
        weights = weights.with_fingerprint(base.identity())
        renamed = model.renamed(base.tensors) if model else base.tensors
        if is_quantized:
            tensors = base_weights.unquantized(peft, renamed)
        else:
            tensors = base_weights.overlaid(_of_the_class(renamed, weights, lora), peft, settings, model)
    placements = merge.place(tensors | peft.saved, peft, settings, model)
    tensors = merge.merge(tensors | peft.saved, placements, peft, settings, model)
    if is_quantized:
        job.notes.tell(
            f"The checkpoint's base weights are quantized, so LoRA was merged into the unquantized ones of "
            f"{job.options.model}. The outputs differ from those in training by the error of quantization."
        )
    origins = {name: (name, *peft.origins_of(name)) for name in tensors}
    weights = _as_class_of_the_task(weights, lora, job)
    return replace(weights, tensors=tensors, origins=origins, lora=lora._replace(placements=placements))


def _is_of_another_class(weights: Weights, lora: Lora) -> bool:
    config, model = weights.config, lora.model
    return bool(config and config.class_name and model and model.architecture.name != config.class_name)


def _of_the_class(base: Tensors, weights: Weights, lora: Lora) -> Tensors:
    """A classifier that was started from a language model has no use for that one's head."""
    if lora.model is None or not _is_of_another_class(weights, lora):
        return base
    return {name: tensor for name, tensor in base.items() if name in lora.model.shapes}


def _as_class_of_the_task(weights: Weights, lora: Lora, job: Job) -> Weights:
    """The tensors of a token classifier may be a sequence classifier's too, but PEFT's task tells them apart."""
    config, model, task = weights.config, lora.model, lora.settings.fields.get("task_type")
    if not (config and model and task and task == model.task and _is_of_another_class(weights, lora)):
        return weights
    if "architectures" in job.options.fields_set:
        return weights
    job.notes.tell(f"The adapter's task is {task}, so the class is {model.architecture.name}.")
    return replace(weights, config=config.with_field(("architectures",), [model.architecture.name]))
