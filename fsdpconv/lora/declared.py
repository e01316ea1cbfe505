"""An adapter's tensors against its adapter_config.json. PEFT builds what that declares, and fills in what it finds."""

import re
from collections.abc import Iterator

from fsdpconv.errors import DamagedError
from fsdpconv.lora.adapter_config import HEADS
from fsdpconv.lora.model import AdaptedModel
from fsdpconv.lora.settings import Settings
from fsdpconv.lora.split import PeftTensors
from fsdpconv.model import roles
from fsdpconv.names.templates import folded


def missing_tensors(peft: PeftTensors, settings: Settings, model: AdaptedModel) -> list[str]:
    """Those that were trained, going by the config, and that the checkpoint lacks."""
    fields, held = settings.fields, peft.base.keys() | peft.saved.keys()
    missing = [f"{module}.lora_A" for module in _unadapted_targets(peft, settings, model)]
    for target in peft.targets:
        if fields.get("use_dora") and not target.magnitude and f"{target.name}.weight" in model.shapes:
            missing.append(f"{target.name}.lora_magnitude_vector")
    if fields.get("trainable_token_indices") and not peft.tokens:
        missing.append("trainable_tokens_delta")
    for group in model.tied_groups:
        # A tied bias stays one tensor. Tied weights do only where PEFT was told to keep them so.
        if held.intersection(group) and (fields.get("ensure_weight_tying") or group[0].endswith("bias")):
            held.update(group)
    whole = [*(fields.get("modules_to_save") or ()), *HEADS.get(str(fields.get("task_type")), ())]
    for name in model.parameters:
        module, _, leaf = name.rpartition(".")
        is_trained_bias = settings.trains_bias(is_adapted=module in peft.adapted_modules)
        is_saved = any(f".{entry}." in f".{settings.own(name)}" for entry in whole)
        if name not in held and (is_saved or (leaf == "bias" and is_trained_bias)):
            missing.append(name)
    return missing


def undeclared_tensors(peft: PeftTensors, settings: Settings, model: AdaptedModel) -> list[str]:
    """Those that PEFT would not load, since the config gives them no place."""
    found = []
    for target in peft.targets:
        is_in_a_layer = _stack_of(target.name) is not None and f"{target.name}.weight" in model.shapes
        is_on_parameter = settings.lists("target_parameters", f"{target.name}.weight")
        if is_in_a_layer and not is_on_parameter and _is_targeted(target.name, settings) is False:
            found.append(f"{target.name}.lora_A")
        elif target.magnitude and settings.fields.get("use_dora") is False:
            found.append(f"{target.name}.lora_magnitude_vector")
    return found


def _stack_of(module: str) -> str | None:
    match = re.match(r"(.*?)\.[0-9]+\.", module)
    return match[1] if match else None


def _unadapted_targets(peft: PeftTensors, settings: Settings, model: AdaptedModel) -> Iterator[str]:
    """Some trainers write this config themselves, and adapt only one tower, or no experts. That is no loss."""
    stacks, kinds = set(map(_stack_of, peft.adapted_modules)) - {None}, set(map(folded, peft.adapted_modules))
    for name in model.parameters:
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and len(model.shapes[name]) > 1 and module not in peft.adapted_modules:
            is_comparable = folded(module) in kinds or (_stack_of(module) in stacks and "expert" not in module)
            if is_comparable and roles.layer_of(name) is not None and _is_targeted(module, settings):
                yield module


def _is_targeted(module: str, settings: Settings) -> bool | None:
    """By PEFT's rules, under which a list gives endings, and a text a regular expression. None if nothing is stated."""
    fields, name = settings.fields, settings.own(module)
    targets = fields.get("target_modules")
    if not targets or targets in ("all-linear", ["all-linear"]):
        return None

    def matches(field: str) -> bool:
        given = fields.get(field)
        return re.fullmatch(given, name) is not None if isinstance(given, str) else settings.lists(field, name)

    try:
        is_saved = any(f".{entry}." in f".{name}." for entry in fields.get("modules_to_save") or ())
        if is_saved or matches("exclude_modules") or not matches("target_modules"):
            return False
        layers, stacks = fields.get("layers_to_transform"), fields.get("layers_pattern") or r"[^.]*"
        if layers in (None, []) or isinstance(targets, str) or name in targets:
            return True
        stacks = stacks if isinstance(stacks, str) else "|".join(stacks)
        index = re.search(rf"(?:^|\.)(?:{stacks})\.(?P<number>[0-9]+)\.", name)
        return index is not None and int(index["number"]) in (layers if isinstance(layers, list) else [layers])
    except (re.error, TypeError) as error:
        raise DamagedError(f"{settings.origin} does not name its target modules as PEFT does: {error}.") from None
