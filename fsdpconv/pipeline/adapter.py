"""Taking a LoRA adapter out of a checkpoint, and holding it against the model that it is for."""

import re
from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.job import Job
from fsdpconv.lora import placement
from fsdpconv.lora.adapter import adapter_tensors, declared_base_weights, unlike_base
from fsdpconv.lora.base_weights import packed_tensors
from fsdpconv.lora.model import AdaptedModel
from fsdpconv.lora.split import PREFIX, Target
from fsdpconv.model import roles
from fsdpconv.pipeline.adapter_base import other_base
from fsdpconv.pipeline.verdict import Summary
from fsdpconv.problems import Problem
from fsdpconv.text import plural, some
from fsdpconv.weights import Kind, Lora, Weights

_MODULE = re.compile(r"(.+?)(\.base_layer)*\.lora_\w+(\.\w+)?")
# The options that come with tensors of their own, by how those are named.
_OPTIONS_BY_FACTOR = {
    "lora_diag": "kasa_config",
    "lora_velora": "velora_config",
    "lora_monteclora": "monteclora_config",
}
# Under these, the layers or their adapters have other shapes than the base model's weights.
_RESHAPING_OPTIONS = ("layer_replication", "use_bdlora", "use_qalora")
# PEFT repeats these when it loads the adapter, and so changes the base as training did.
_REPEATABLE_INITS = ("pissa", "olora", "loftq")


def take_out(weights: Weights, lora: Lora, job: Job) -> Weights:
    peft, settings, model, _ = lora
    start = f"{settings.wrapper}." if settings.wrapper else ""
    is_one_model = model is not None and model.modules.issuperset(peft.adapted_modules)
    if len(peft.wrappers) > 1 and not is_one_model:
        first = min(peft.wrappers)
        raise AmbiguousError(
            f"The checkpoint holds adapters under {some(sorted(peft.wrappers))}. Leave one, by excluding the others "
            f"as with --exclude '{first}.*'."
        )
    _require_settings(lora)
    whole = declared_base_weights(peft, settings, model, weights.config)
    changed = _changed_in_training(lora, set(whole), job)
    if changed and job.base:
        weights = weights.with_fingerprint(job.base.identity())
    tensors = adapter_tensors(peft, settings, model, [*whole, *changed])
    stored_names = {tensor: name for name, tensor in weights.tensors.items()}
    adapter = {PREFIX + name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}
    if outside := [name for name in (*peft.base, *tensors) if not name.startswith(start)]:
        job.notes.report(
            Code.OUTSIDE_MODEL,
            f"Left out {some(dict.fromkeys(outside))}, outside the adapted model '{settings.wrapper}'.",
        )
    origins = {name: (name, stored_names[tensor]) for name, tensor in adapter.items()}
    return replace(weights, tensors=adapter, origins=origins, kind=Kind.ADAPTER)


def _require_settings(lora: Lora) -> None:
    """Some adapters cannot be described from their tensors."""
    settings = lora.settings
    for target in lora.tensors.targets:
        if _is_on_parameter(target, lora) and not settings.is_complete:
            raise placement.needs_target_parameters(target.name)
        for factor in target.factors:
            option = next((option for name, option in _OPTIONS_BY_FACTOR.items() if factor.startswith(name)), None)
            if option and not settings.fields.get(option):
                raise AmbiguousError(f"{target.name} has {factor}. Pass the config with its {option} as --lora-config.")


def _is_on_parameter(target: Target, lora: Lora) -> bool:
    peft, settings, model, _ = lora
    weight = f"{target.name}.weight"
    if len(peft.adapted_modules[target.name]) > 1 or settings.lists("target_parameters", weight):
        return True
    if model and target.name in model.modules:
        return placement.weight_of(target.name, model.shapes) is None
    return target.name.endswith(".experts")


def _changed_in_training(lora: Lora, saved_anyway: set[str], job: Job) -> list[str]:
    """The weights that the config calls frozen, but that the base model does not have so. The adapter needs them."""
    peft, settings, model, _ = lora
    init = settings.altering_init
    if init and init.lower() not in _REPEATABLE_INITS:
        job.notes.report(
            Code.ADAPTER_BASE,
            f"init_lora_weights={init} changed the base weights in a way that PEFT cannot repeat, so this adapter is "
            "right only on those changed weights.",
            "If the checkpoint holds them, --lora merge gives a whole model.",
        )
    if init or settings.fields.get("kasa_config") or settings.fields.get("layer_replication") or not peft.holds_base:
        return []
    base = job.base_tensors()
    if not (base and model and job.reads_weights):
        if not settings.is_complete and any(name.endswith(".bias") for name in peft.base):
            job.notes.tell("Biases were taken for frozen. With --model or --lora-config, trained ones would be kept.")
        return []
    spared = saved_anyway | peft.saved.keys() | packed_tensors(peft)
    # PEFT merges into nn.MultiheadAttention for each step and takes that out again, which leaves rounding errors.
    fused = tuple(name.removesuffix("in_proj_weight") for name in peft.base_paths if name.endswith("in_proj_weight"))
    spared |= {name for name in peft.base_paths if name.startswith(fused) and name.endswith("weight")}
    spared |= {name for group in model.tied_groups for name in group[1:]}
    frozen = {name: tensor for name, tensor in peft.base.items() if name not in spared and name in model.shapes}
    renamed = model.renamed(base)
    for group in model.tied_groups:
        if held := [renamed[name] for name in group if name in renamed]:
            renamed.setdefault(group[0], held[0])
    changed = [name for name in unlike_base(frozen, renamed) if name in renamed or not roles.is_buffer(name)]
    return _worth_saving(changed, lora, job)


def _worth_saving(changed: list[str], lora: Lora, job: Job) -> list[str]:
    """An adapted weight that differs shows another base model, and saving those would make the adapter a whole one."""
    peft = lora.tensors
    adapted = [n for n in changed if n.rpartition(".")[0] in peft.adapted_modules and not n.endswith(".bias")]
    if adapted:
        job.notes.report(
            Code.ADAPTER_BASE,
            f"The adapter was trained on other weights than those of {job.options.model}, such as {adapted[0]}, so it "
            "gives other outputs there.",
            "Check --model. After PiSSA, pass --lora-config; or use --lora merge.",
            adapted,
        )
        return []
    if changed:
        job.notes.tell(f"Kept {some(changed, 3)} in the adapter, since {job.options.model} does not have them so.")
    return changed


def scales(lora: Lora) -> set[float]:
    """Of the layers. That of a stack of experts depends on the parameter, which only a merge works out."""
    peft, settings, _, _ = lora
    for target in peft.targets:
        settings.alpha(target.name)
    is_plain = not settings.fields.get("use_bdlora")
    return {settings.scale(t.name, t.rank) for t in peft.targets if is_plain and not _is_on_parameter(t, lora)}


def hold_adapter_against_model(weights: Weights, job: Job) -> Weights:
    """PEFT loads an adapter whose names are not the model's as zeros, with no error."""
    assert weights.lora is not None
    _, settings, model, _ = weights.lora
    if model is None:
        return replace(weights, verdict=Summary(None, "the base model is not known"))
    if option := next((option for option in _RESHAPING_OPTIONS if settings.fields.get(option)), None):
        return replace(weights, verdict=Summary(None, f"{option} changes the layers"))
    name, checked = model.architecture.name, f"checked by {model.architecture.source}"
    if inner := model.prefix.removed.removeprefix(settings.wrapper).strip("."):
        name = f"a module that holds {name} as '{inner}'"
    if model.has_old_names:
        name += " of transformers 4"
        job.notes.tell("The adapter has transformers 4's names, which PEFT may not match with 5's. A merge suits both.")
    problem = _mismatch(weights, weights.lora, model) or other_base(weights, weights.lora, model, job)
    if problem is None and _lacks_factors(weights):
        job.notes.report(Code.SELECTION, f"The selection leaves out {some(weights.left_out)} of the adapter.")
        return replace(weights, verdict=Summary(False, f"PEFT opens only a part of the adapter on {name} ({checked})."))
    if problem is None:
        return replace(
            weights, verdict=Summary(True, f"PEFT opens this on {name}, with every adapted layer {checked}.")
        )
    is_meant = job.options.names == "stored" and problem.code is Code.NAMES
    job.notes.add([problem._replace(code=Code.STORED_NAMES, remedy="") if is_meant else problem])
    return replace(weights, verdict=Summary(False, f"PEFT does not open this on {name} ({checked})."))


def _lacks_factors(weights: Weights) -> bool:
    """Those that were left out once the adapter had been taken out. Before, an exclusion chooses among adapters."""
    assert weights.lora is not None
    kept = {match[1] for name in weights.tensors if (match := _MODULE.fullmatch(name))}
    return len(kept) < len(weights.lora.tensors.adapted_modules) and any(map(_MODULE.fullmatch, weights.left_out))


def _mismatch(weights: Weights, lora: Lora, model: AdaptedModel) -> Problem | None:
    start = f"{lora.settings.wrapper}." if lora.settings.wrapper else ""
    matches = (_MODULE.fullmatch(name.removeprefix(PREFIX)) for name in weights.tensors)
    modules = dict.fromkeys(start + match[1].replace(".base_layer", "") for match in matches if match)
    if strangers := [module.removeprefix(start) for module in modules if module not in model.modules]:
        return Problem(
            Code.NAMES,
            f"The adapter has {plural(len(strangers), 'layer')} that {model.architecture.name} lacks "
            f"({some(strangers, 3)}), so PEFT would not load it whole.",
            "Check --model, or keep the names with --names stored.",
            tuple(strangers),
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
