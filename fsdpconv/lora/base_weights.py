"""The weights that an adapter is merged into: the checkpoint's own, the base model's, or some of each."""

from fsdpconv.lora.model import AdaptedModel
from fsdpconv.lora.settings import Settings
from fsdpconv.lora.split import PeftTensors
from fsdpconv.quantization.detection import quantized
from fsdpconv.tensors.assembled import concatenate
from fsdpconv.tensors.computed import Zeros
from fsdpconv.tensors.lazy import Tensors


def packed_tensors(peft: PeftTensors) -> set[str]:
    """The quantized ones among the checkpoint's base weights, with their scales."""
    names = {peft.base_paths.get(name, name): name for name in peft.base}
    found = {names[path] for path in quantized({path: peft.base[name] for path, name in names.items()})}
    weights = (f"{module}.weight" for module in peft.adapted_modules)
    return found | {name for name in weights if name in peft.base and not peft.base[name].dtype.castable}


def unquantized(peft: PeftTensors, base: Tensors) -> Tensors:
    """The checkpoint's base weights, with each quantized one replaced by the base model's."""
    packed = packed_tensors(peft)
    for name, tensor in peft.base.items():  # FSDP may have saved no scales, and then only the shape shows it.
        is_one_column = name in base and tensor.shape[1:] == (1,) and base[name].shape[1:] != (1,)
        if is_one_column or (name in base and not tensor.dtype.castable):
            packed.add(name)
    modules = {_module_of(name) for name in packed}
    replacements = {
        name: t for name, t in base.items() if name in packed or (name not in peft.base and _module_of(name) in modules)
    }
    return {name: tensor for name, tensor in peft.base.items() if name not in packed} | replacements


def _module_of(name: str) -> str:
    """bitsandbytes names its scales as if they were inside the weight."""
    return name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]


def overlaid(base: Tensors, peft: PeftTensors, settings: Settings, model: AdaptedModel | None) -> Tensors:
    """The base model's weights, overlaid with the whole tensors that came with an adapter."""
    tensors = base | peft.base
    for group in model.tied_groups if model else ():
        if any(map(peft.origins_of, group)):
            # Training only one of a tied pair leaves the others as they were before it.
            shared = [
                peft.base[name] for name in group if name in peft.base and _is_shared(name, base, group, peft, settings)
            ]
            before = shared or [base[name] for name in group if name in base]
            for name in group:
                if before and name not in peft.base and (shared or name not in base):
                    tensors[name] = before[0]
    return tensors | _resized_logit_biases(tensors, peft, model)


def _resized_logit_biases(tensors: Tensors, peft: PeftTensors, model: AdaptedModel | None) -> Tensors:
    """BART's kin have a buffer that grows with the vocabulary, by zeros, and that PEFT does not save."""
    head = (tensors | peft.saved).get(model.head or "") if model else None
    resized: Tensors = {}
    for name, bias in tensors.items():
        if head and name.endswith("final_logits_bias") and len(bias.shape) == 2 and bias.shape[1] < head.shape[0]:
            added = Zeros(bias.dtype, (bias.shape[0], head.shape[0] - bias.shape[1]))
            resized[name] = concatenate(name, [(None, bias), (None, added)], axis=1)
    return resized


def _is_shared(name: str, base: Tensors, group: list[str], peft: PeftTensors, settings: Settings) -> bool:
    """Whether it is still the tied tensor, and no copy of `modules_to_save`. An adapter file names both alike."""
    if name in peft.base_paths or name.endswith(".bias") or peft.is_as_in_memory:
        return True
    steps = name.split(".")
    if any(settings.lists("modules_to_save", ".".join(steps[:depth])) for depth in range(1, len(steps))):
        return False
    return settings.is_complete or any(other in base and base[other].shape != peft.base[name].shape for other in group)
