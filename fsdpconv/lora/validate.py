"""Reports what is wrong with an adapter. PEFT loads one whose names are not the model's as zeros, with no error."""

from fsdpconv.codes import Code
from fsdpconv.job import Job
from fsdpconv.lora import declared, merge, placement
from fsdpconv.lora.adapter import is_on_parameter
from fsdpconv.lora.merge import Lora
from fsdpconv.lora.model import AdaptedModel
from fsdpconv.lora.split import PREFIX
from fsdpconv.lora.validate_base import other_base
from fsdpconv.model import roles
from fsdpconv.notes import Notes
from fsdpconv.problems import Problem
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import plural, some
from fsdpconv.weights import Kind, Summary, Weights

_MODULE = regex(r"(.+?)(\.base_layer)*\.lora_\w+(\.\w+)?")
# Under these, the layers or their adapters have other shapes than the base model's weights.
_RESHAPING_OPTIONS = ("layer_replication", "use_bdlora", "use_qalora")


def validate_adapter(weights: Weights, lora: Lora, left_out: Tensors, job: Job) -> Summary:
    """For an adapter that is written as one, against the model that it will be loaded onto."""
    peft, settings, model, _ = lora
    if model is None:
        return Summary(None, "the base model is not known")
    if option := next((option for option in _RESHAPING_OPTIONS if settings.fields.get(option)), None):
        return Summary(None, f"{option} changes the layers")
    name, checked = model.architecture.name, f"checked by {model.architecture.source}"
    if inner := model.prefix.removed.removeprefix(settings.wrapper).strip("."):
        name = f"a module that holds {name} as '{inner}'"
    if model.has_old_names:
        name += " of transformers 4"
        message = "The adapter has transformers 4's names, which PEFT may not match with 5's."
        job.notes.report(Code.FEW_LOADERS, message, "--lora merge suits both.")

    if problem := _mismatch(weights, lora, model) or other_base(weights.config, lora, model, left_out, job):
        is_meant = job.options.names == "stored" and problem.code is Code.NAMES
        job.notes.add([problem._replace(code=Code.STORED_NAMES, remedy="") if is_meant else problem])
        return Summary(False, f"PEFT does not open this on {name} ({checked}).")
    # An exclusion that acted before the adapter was extracted only chose among several adapters.
    kept = {match[1] for name in weights.tensors if (match := _MODULE.fullmatch(name))}
    if len(kept) < len(peft.adapted_modules) and any(map(_MODULE.fullmatch, left_out)):
        job.notes.report(Code.SELECTION, f"The selection leaves out {some(left_out)} of the adapter.")
        return Summary(False, f"PEFT opens only a part of the adapter on {name} ({checked}).")
    return Summary(True, f"PEFT opens this on {name}, with every adapted layer {checked}.")


def _mismatch(weights: Weights, lora: Lora, model: AdaptedModel) -> Problem | None:
    start = f"{lora.settings.wrapper}." if lora.settings.wrapper else ""
    matches = (_MODULE.fullmatch(name.removeprefix(PREFIX)) for name in weights.tensors)
    modules = dict.fromkeys(start + match[1].replace(".base_layer", "") for match in matches if match)
    if unknown := [module.removeprefix(start) for module in modules if module not in model.modules]:
        return Problem(
            Code.NAMES,
            f"The adapter has {plural(len(unknown), 'layer')} that {model.architecture.name} lacks "
            f"({some(unknown, 3)}), so PEFT would not load it whole.",
            "Check --model, or keep the names with --names stored.",
            tuple(unknown),
        )
    for target in lora.tensors.targets:
        # A head's size may have been changed for training, but not a layer's.
        shape = model.shapes.get(f"{target.name}.weight") if roles.layer_of(target.name) is not None else None
        is_matrix = shape is not None and len(shape) == 2 and target.name in modules
        if shape and is_matrix and not placement.orientations(target, shape):
            return Problem(Code.SHAPE, str(placement.shape_error(target, shape)), tensors=(target.name,))
    for name, tensor in (lora.tensors.saved | ({} if lora.tensors.holds_base else lora.tensors.base)).items():
        shape = model.shapes.get(name, tensor.shape)
        if shape != tensor.shape and (roles.layer_of(name) is not None or "norm" in name.lower()):
            message = f"{name} has the shape {list(tensor.shape)}, but {model.architecture.name} has {list(shape)}."
            return Problem(
                Code.SHAPE, message, "The adapter is for another base, or one rank's part was saved.", (name,)
            )
    return None


def validate_declared(lora: Lora, kind: Kind, left_out: Tensors, job: Job) -> None:
    """Against its own adapter_config.json, whether it is merged or not."""
    peft, settings, model, _ = lora
    if model is None or not settings.is_complete or settings.fields.get("layer_replication"):
        return
    if not model.modules.issuperset(peft.adapted_modules):  # It is another model's, which is reported elsewhere.
        return
    missing = declared.missing_tensors(peft, settings, model)
    if job.options.selects:  # What the user has left out is no loss.
        names = {f".{name.replace('.base_layer', '')}." for name in left_out}
        missing = [name for name in missing if not any(f".{name.rpartition('.')[0] or name}." in n for n in names)]
    if missing:
        job.notes.report(
            Code.MISSING,
            f"{settings.origin} says that {some(missing, 3)} {'were' if missing[1:] else 'was'} trained, but the "
            "checkpoint does not have that.",
            "If the base or the config is another run's, correct it with --model or --lora-config. Otherwise the "
            "trained values are lost.",
            missing,
        )
    elif kind is Kind.ADAPTER and (undeclared := declared.undeclared_tensors(peft, settings, model)):
        job.notes.report(
            Code.UNEXPECTED,
            f"{settings.origin} gives {some(undeclared, 3)} no place, so PEFT would run without that.",
            "Pass the adapter_config.json of this run as --lora-config.",
            undeclared,
        )


def scales(lora: Lora, kind: Kind) -> set[float]:
    """Raises if alpha is not known. It is asked for late, since names and shapes can be worked out without it."""
    peft, settings, _, placements = lora
    if kind is Kind.MODEL:
        return {settings.scale(each.known_as, each.rank) for each in placements}
    for target in peft.targets:
        settings.alpha(target.name)
    # The scale of a stack of experts depends on the parameter, which only a merge works out.
    layers = (
        [] if settings.fields.get("use_bdlora") else [each for each in peft.targets if not is_on_parameter(each, lora)]
    )
    return {settings.scale(each.name, each.rank) for each in layers}


def report_scale(lora: Lora, kind: Kind, notes: Notes) -> None:
    peft, settings, _, placements = lora
    used = scales(lora, kind)
    formula = "alpha / sqrt(r)" if settings.fields.get("use_rslora") else "alpha / r"
    shown = f" {some(f'{scale:g}' for scale in sorted(used))}" if used else ""
    assumed = "" if settings.is_complete else " If it was trained with rsLoRA or alpha patterns, use --lora-config."
    notes.tell(f"LoRA scale{shown} ({formula}), from {settings.origin}.{assumed}")
    if kind is Kind.MODEL:
        notes.tell(f"Merged LoRA into {plural(len(placements), 'weight')}.")
        if not any(map(merge.has_trained, peft.targets)):
            notes.report(
                Code.ZERO_UPDATE,
                "The LoRA update is zero everywhere, as before training: the merged weights equal the base model's.",
            )
