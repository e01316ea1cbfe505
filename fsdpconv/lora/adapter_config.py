"""adapter_config.json: the settings that were given, completed from the tensors."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from fsdpconv.locations import Location
from fsdpconv.lora.model import AdaptedModel
from fsdpconv.lora.settings import Settings
from fsdpconv.lora.split import PeftTensors

# PEFT itself adds these to modules_to_save for such a task, and then requires their tensors.
HEADS = {"SEQ_CLS": ("classifier", "score"), "TOKEN_CLS": ("classifier", "score"), "QUESTION_ANS": ("qa_outputs",)}


def adapter_config(
    peft: PeftTensors, settings: Settings, model: AdaptedModel | None, base_name: str | None
) -> dict[str, Any]:
    own = settings.own
    rank = Counter(target.rank for target in peft.targets).most_common(1)[0][0]
    saved = {own(module) for module in _saved_modules(peft)}
    task = _task(saved, model)
    heads = {module.partition(".")[0] for module in saved}.intersection(HEADS.get(task or "", ()))
    everything = [*(model.shapes if model else ()), *(peft.base if peft.holds_base else ())]
    fields: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base_name,
        "inference_mode": True,
        "r": rank,
        "rank_pattern": {own(target.name): target.rank for target in peft.targets if target.rank != rank},
        "target_modules": _target_modules(set(map(own, peft.adapted_modules)), set(map(own, everything))),
        "modules_to_save": sorted(heads | {name for name in saved if name.partition(".")[0] not in heads}) or None,
        "use_dora": any(target.magnitude for target in peft.targets),
    }
    if any("lora_B.bias" in target.factors for target in peft.targets):
        fields["lora_bias"] = True
    given = dict(settings.fields)
    if settings.is_complete:
        # Only the names are worked out. A rank that it does not state is wrong, and is refused elsewhere.
        fields |= {"rank_pattern": {}} if "r" in given else {}
        fields |= {"modules_to_save": None} if "modules_to_save" in given else {}
        fields |= {"target_modules": None} if given.get("target_parameters") else {}
    elif heads:  # verl says CAUSAL_LM of a critic too.
        given.pop("task_type", None)
    fields |= {key: value for key, value in given.items() if value is not None or key not in fields}
    return without_secret_base(fields)


def without_secret_base(fields: dict[str, Any]) -> dict[str, Any]:
    """The base model may have been named by a URL with a password."""
    base = fields.get("base_model_name_or_path")
    return fields | {"base_model_name_or_path": str(Location(base))} if isinstance(base, str) else fields


def _saved_modules(peft: PeftTensors) -> Collection[str]:
    """An adapter file does not mark them, but it has no other reason to hold a module's weight."""
    if peft.holds_base or peft.is_as_in_memory:
        return peft.saved_modules
    plain = [name for name in (*peft.base, *peft.saved) if name in peft.saved or name not in peft.base_paths]
    modules = {name.removesuffix(".weight") for name in plain if name.endswith(".weight")}
    return peft.saved_modules | (modules - peft.adapted_modules.keys() - peft.tokens.keys())


def _task(saved: set[str], model: AdaptedModel | None) -> str | None:
    task = model.task if model else None
    has_head = any(name.partition(".")[0] in HEADS.get(task or "", ()) for name in saved)
    return task if has_head or task not in HEADS else None


def _target_modules(targets: set[str], tensors: set[str]) -> list[str]:
    """The shortest endings that match no other module. Where the others are not known, the whole names."""
    if not tensors:
        return sorted(targets)
    # PEFT takes a target that is named like a stack of experts for that stack, so those count as modules.
    modules = tensors | {
        ".".join(name.split(".")[:depth]) for name in tensors for depth in range(1, name.count(".") + 1)
    }
    taken = {ending for module in modules - targets for ending in _endings(module)}
    return sorted({next((each for each in _endings(name) if each not in taken), name) for name in targets})


def _endings(name: str) -> list[str]:
    """Shortest first. One that starts with a number, as the last step of `to_out.0` does, means nothing to a reader."""
    steps = name.split(".")
    return [".".join(steps[start:]) for start in reversed(range(len(steps))) if not steps[start].isdigit()]
