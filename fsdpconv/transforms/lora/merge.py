"""Merges adapters into base weights, or says why that cannot be done exactly."""

import math
from functools import partial

from fsdpconv.errors import AmbiguousError, DamagedError, UnsupportedError
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.model.quantization import quantized
from fsdpconv.notes import Notes
from fsdpconv.tensors.computed import Cast
from fsdpconv.tensors.dtypes import F32, DType
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.text import plural
from fsdpconv.transforms import base_weights, ties
from fsdpconv.transforms.lora.merged import MergedBias, MergedWeight
from fsdpconv.transforms.lora.settings import Settings
from fsdpconv.transforms.lora.split import PeftTensors, Target

# Options under which the adapter is not a fixed B @ A for each module.
_UNMERGEABLE = (
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "layer_replication",
)
_BASE_ALTERING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
# Their Conv1D layers store a weight as (in, out).
_CONV1D_MODELS = ("gpt2", "openai-gpt", "gpt-sw3", "imagegpt", "decision_transformer")


def _cannot(reason: str) -> UnsupportedError:
    return UnsupportedError(f"This adapter cannot be merged exactly: {reason}. Use --lora adapter or --lora keep.")


def refuse_unmergeable(settings: Settings, *, holds_base: bool) -> None:
    if settings.fields.get("peft_type", "LORA") != "LORA":
        raise _cannot(f"it is of the type {settings.fields['peft_type']}")
    if option := next((option for option in _UNMERGEABLE if settings.fields.get(option)), None):
        raise _cannot(f"it uses {option}")
    init = settings.fields.get("init_lora_weights")
    if not holds_base and str(init).lower().startswith(_BASE_ALTERING_INITS):
        raise _cannot(f"init_lora_weights={init} changed the base weights, and the checkpoint does not hold them")


def merge(peft: PeftTensors, settings: Settings, config: Config | None, base: Tensors) -> Tensors:
    """`base` is the base model's weights under the adapter's names, if the checkpoint does not hold them."""
    tensors = (peft.base if peft.holds_base else _overlaid(base, peft, config)) | peft.saved
    packed = quantized(tensors)
    for target in peft.targets.values():
        name = f"{target.name}.weight"
        weight = tensors.get(name)
        if name in packed or f"{target.name}.qweight" in tensors or (weight and not weight.dtype.castable):
            raise _cannot(f"the base weight {name} is quantized")
        if weight is None:
            raise _cannot(f"there is no base weight {name}")
        # Not worked out yet: a job that only looks at names and shapes needs no alpha.
        scale = partial(settings.scale, target)
        transposed = _is_transposed(target, weight, settings, config)
        tensors[name] = _as(MergedWeight(weight, target, scale, transposed=transposed), weight.dtype)
        if added := target.factors.get("lora_B.bias"):
            bias = tensors.get(f"{target.name}.bias")
            if bias is None or bias.shape != added.shape or "lora_magnitude_vector" in target.factors:
                raise _cannot(f"{target.name} has a lora_bias that its base layer has no place for")
            tensors[f"{target.name}.bias"] = _as(MergedBias(bias, added, scale), bias.dtype)
    return tensors


def report_merge(peft: PeftTensors, notes: Notes) -> None:
    notes.tell(f"Merged LoRA into {plural(len(peft.targets), 'weight')}.")
    if not any(_has_trained(target) for target in peft.targets.values()):
        notes.warn("The LoRA update is zero everywhere, as before training: the merged weights equal the base model's.")


def _as(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    return tensor if dtype is F32 else Cast(tensor, dtype)


def _has_trained(target: Target) -> bool:
    return all(factor.read().strip(b"\0") for factor in (target.up, target.down))


def _overlaid(base: Tensors, peft: PeftTensors, config: Config | None) -> Tensors:
    """The base model's weights, overlaid with the whole tensors that came with the adapter."""
    touched = peft.model_names
    base = base_weights.spelled_like(base, touched)
    # Training only one of a tied pair leaves the other as the base model had it.
    if config and config.ties_head and any(roles.is_embedding(name) or roles.is_head(name) for name in touched):
        embedding = roles.main_embedding(peft.base)
        if embedding and embedding.removesuffix(".weight") in peft.targets:
            base = base | {embedding: peft.base[embedding]}
        base = ties.with_head(base, next(filter(roles.is_head, touched), "lm_head.weight"))
    return base | peft.base


def _is_transposed(target: Target, base: LazyTensor, settings: Settings, config: Config | None) -> bool:
    """Whether the base weight is stored as (in, out), as embeddings and GPT-2's layers are."""
    outputs, inputs = target.up.shape[0], target.down.numel // target.rank
    flat = (base.shape[0], math.prod(base.shape[1:])) if len(base.shape) > 1 else ()
    magnitude = target.factors.get("lora_magnitude_vector")
    fits = target.up.numel == outputs * target.rank and (magnitude is None or magnitude.numel == outputs)
    upright = fits and flat == (outputs, inputs) and not target.is_embedding
    turned = fits and base.shape == (inputs, outputs)
    if not (upright or turned):
        raise DamagedError(
            f"The adapter of {target.name} is {outputs} x {inputs}, which does not fit its base weight of shape "
            f"{list(base.shape)}. Check --model; or use --lora adapter or --lora keep."
        )
    if upright != turned:
        return turned
    if config and config.model_type and "auto_map" not in config.fields:
        return config.model_type in _CONV1D_MODELS and not roles.is_head(f"{target.name}.weight")
    if "fan_in_fan_out" in settings.fields:
        return bool(settings.fields["fan_in_fan_out"])
    if target.name.endswith((".c_proj", ".q_attn", ".c_fc")):
        raise AmbiguousError(f"{target.name} is square, and may be stored transposed. Pass --model or --lora-config.")
    return False
