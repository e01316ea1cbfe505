"""An adapter as PEFT saves it."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.transforms.lora.parts import PREFIX, Parts
from fsdpconv.transforms.lora.settings import Settings

_TASKS = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM"}


def adapter_tensors(parts: Parts, settings: Settings, config: Config | None) -> Tensors:
    tensors = {f"{name}.{part}": t for name, target in parts.targets.items() for part, t in target.parts.items()}
    bias, everything = settings.fields.get("bias"), not parts.holds_base
    embedding = roles.main_embedding(parts.base)
    resized = config and embedding and config.number("vocab_size") not in (None, parts.base[embedding].shape[0])
    for name, tensor in parts.base.items():
        module, _, leaf = name.rpartition(".")
        targeted = module in parts.targets
        of_vocabulary = roles.is_embedding(f"{module}.weight") or roles.is_head(f"{module}.weight")
        trained_bias = leaf == "bias" and (bias == "all" or (bias == "lora_only" and targeted))
        if everything or trained_bias or (of_vocabulary and (targeted or resized)):
            tensors[f"{module}.base_layer.{leaf}" if targeted else name] = tensor
    return {PREFIX + name: tensor for name, tensor in (tensors | parts.saved).items()}


def adapter_config(parts: Parts, settings: Settings, config: Config | None, base_name: str | None) -> dict[str, Any]:
    """The given settings, completed from the tensors."""
    targets = parts.targets.values()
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
        "target_modules": _target_modules(parts, config),
        "modules_to_save": sorted(_saved_modules(parts)) or None,
        "use_dora": any("lora_magnitude_vector" in target.parts for target in targets),
    }
    if any("lora_B.bias" in target.parts for target in targets):
        fields["lora_bias"] = True
    return fields | {key: value for key, value in settings.fields.items() if value is not None or key not in fields}


def _saved_modules(parts: Parts) -> Collection[str]:
    if parts.holds_base:
        return parts.saved_modules
    plain = {name.removesuffix(".weight") for name in parts.base if name.endswith(".weight")}
    return parts.saved_modules | (plain - parts.targets.keys())


def _target_modules(parts: Parts, config: Config | None) -> list[str]:
    """Short names, unless they would also match modules that have no adapter."""
    leaves = {name.rpartition(".")[2] for name in parts.targets}
    if parts.holds_base:
        modules = {name.removesuffix(".weight") for name in parts.base if name.endswith(".weight")}
        exact = all(name in parts.targets for name in modules if name.rpartition(".")[2] in leaves)
    else:
        layers = config.number("num_hidden_layers", "n_layer") if config and config.text is config.fields else None
        counts = Counter(name.rpartition(".")[2] for name in parts.targets if roles.layer_of(name) is not None)
        exact = all(count == layers for count in counts.values())
    return sorted(leaves if exact else parts.targets)
