"""An adapter as PEFT saves it."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.transforms.lora.settings import Settings
from fsdpconv.transforms.lora.split import PREFIX, PeftTensors

_TASKS = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM"}


def adapter_tensors(peft: PeftTensors, settings: Settings, config: Config | None) -> Tensors:
    tensors = {f"{name}.{part}": t for name, target in peft.targets.items() for part, t in target.factors.items()}
    bias, everything = settings.fields.get("bias"), not peft.holds_base
    embedding = roles.main_embedding(peft.base)
    resized = config and embedding and config.number("vocab_size") not in (None, peft.base[embedding].shape[0])
    for name, tensor in peft.base.items():
        module, _, leaf = name.rpartition(".")
        targeted = module in peft.targets
        of_vocabulary = roles.is_embedding(f"{module}.weight") or roles.is_head(f"{module}.weight")
        trained_bias = leaf == "bias" and (bias == "all" or (bias == "lora_only" and targeted))
        if everything or trained_bias or (of_vocabulary and (targeted or resized)):
            tensors[f"{module}.base_layer.{leaf}" if targeted else name] = tensor
    return {PREFIX + name: tensor for name, tensor in (tensors | peft.saved).items()}


def adapter_config(
    peft: PeftTensors, settings: Settings, config: Config | None, base_name: str | None
) -> dict[str, Any]:
    """The given settings, completed from the tensors."""
    targets = peft.targets.values()
    rank = Counter(target.rank for target in targets).most_common(1)[0][0]
    fields: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": next(
            (task for end, task in _TASKS.items() if config and "".join(config.architectures).endswith(end)), None
        ),
        "base_model_name_or_path": base_name,
        "inference_mode": True,
        "r": rank,
        "rank_pattern": {target.name: target.rank for target in targets if target.rank != rank},
        "target_modules": _target_modules(peft, config),
        "modules_to_save": sorted(_saved_modules(peft)) or None,
        "use_dora": any("lora_magnitude_vector" in target.factors for target in targets),
    }
    if any("lora_B.bias" in target.factors for target in targets):
        fields["lora_bias"] = True
    return fields | {key: value for key, value in settings.fields.items() if value is not None or key not in fields}


def _saved_modules(peft: PeftTensors) -> Collection[str]:
    if peft.holds_base:
        return peft.saved_modules
    plain = {name.removesuffix(".weight") for name in peft.base if name.endswith(".weight")}
    return peft.saved_modules | (plain - peft.targets.keys())


def _target_modules(peft: PeftTensors, config: Config | None) -> list[str]:
    """Short names, unless they would also match modules that have no adapter."""
    leaves = {name.rpartition(".")[2] for name in peft.targets}
    if peft.holds_base:
        modules = {name.removesuffix(".weight") for name in peft.base if name.endswith(".weight")}
        exact = all(name in peft.targets for name in modules if name.rpartition(".")[2] in leaves)
    else:
        layers = config.number("num_hidden_layers", "n_layer") if config and config.text is config.fields else None
        counts = Counter(name.rpartition(".")[2] for name in peft.targets if roles.layer_of(name) is not None)
        exact = all(count == layers for count in counts.values())
    return sorted(leaves if exact else peft.targets)
