"""Merges adapters into base weights, or says why that cannot be done exactly."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fsdpconv.errors import UnsupportedError
from fsdpconv.lora import placement
from fsdpconv.lora.merged import MergedBias, MergedWeight
from fsdpconv.lora.model import AdaptedModel
from fsdpconv.lora.placement import Placement
from fsdpconv.lora.settings import Settings
from fsdpconv.lora.split import PeftTensors, Target
from fsdpconv.lora.tokens import with_trained_rows
from fsdpconv.model.config import Config
from fsdpconv.quantization.detection import quantized_modules
from fsdpconv.quantization.methods import method_of
from fsdpconv.tensors.computed import as_dtype
from fsdpconv.tensors.lazy import Tensors

# The fields that a merge follows, and those that do not change a trained adapter's output. Any other may.
_UNDERSTOOD_FIELDS = frozenset(
    """
    alpha_pattern bias ensure_weight_tying fan_in_fan_out init_lora_weights lora_alpha lora_bias modules_to_save r
    rank_pattern target_parameters trainable_token_indices use_dora use_rslora

    astra_config auto_mapping base_model_name_or_path corda_config eva_config exclude_modules inference_mode
    layers_pattern layers_to_transform loftq_config lora_dropout lora_ga_config megatron_core merge_weights
    monteclora_config peft_type peft_version qalora_group_size revision runtime_config target_modules task_type
    velora_config
    """.split()  # noqa: SIM905 - a list would take a line for each
)
_UNDERSTOOD_FACTORS = (
    "lora_A.weight",
    "lora_B.",
    "lora_embedding_",
    "lora_magnitude_vector",
    "lora_velora_",
    "lora_monteclora_",
)


class Lora(NamedTuple):
    """All that is known of a checkpoint's adapter."""

    tensors: PeftTensors
    settings: Settings
    model: AdaptedModel | None
    """None if it is not known."""
    placements: Sequence[Placement] = ()
    """Which weight each adapter was added to. Empty unless it was merged."""


def _cannot(reason: str) -> UnsupportedError:
    return UnsupportedError(f"This adapter cannot be merged exactly: {reason}. Use --lora adapter or --lora keep.")


def refuse_unmergeable(peft: PeftTensors, settings: Settings, *, has_trained_base: bool) -> None:
    """`has_trained_base` says whether the checkpoint holds the very weights that the adapter was trained on."""
    for field, value in settings.fields.items():
        if value and field not in _UNDERSTOOD_FIELDS:
            raise _cannot(f"{settings.origin} sets {field}")
    if settings.altering_init and not has_trained_base:
        raise _cannot(
            f"init_lora_weights={settings.altering_init} changes the base weights, and the checkpoint does not hold "
            "them unquantized"
        )
    for target in peft.targets:
        for factor in target.factors:
            if not factor.startswith(_UNDERSTOOD_FACTORS):
                raise _cannot(f"{target.name} has {factor}")


def place(
    tensors: Tensors, peft: PeftTensors, settings: Settings, model: AdaptedModel | None, base_config: Config | None
) -> list[Placement]:
    """`tensors` are the weights to merge into."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    packed, own = quantized_modules(tensors), defaultdict(list)
    for name in tensors:
        own[name.rpartition(".")[0]].append(name)
    placements = []
    for module, targets in peft.adapted_modules.items():
        if module in packed or not all(tensors[name].dtype.castable for name in own[module]):
            method = f" in {method_of(base_config.quantization)}" if base_config and base_config.quantization else ""
            raise _cannot(f"the base weight of {module} is quantized{method}. Give --model the unquantized release")
        if not own[module]:
            raise _cannot(f"there is no base weight {module}.weight")
        parameters = placement.targeted_parameters(own[module], settings)
        weight = placement.weight_of(module, tensors)
        if parameters or len(targets) > 1 or weight is None:
            placements += placement.place_on_parameters(targets, parameters, shapes, settings, model)
        else:
            placements.append(placement.place_on_layer(targets[0], weight, shapes, settings, model))
    return placements


def merge(
    tensors: Tensors, placements: list[Placement], peft: PeftTensors, settings: Settings, model: AdaptedModel | None
) -> Tensors:
    tensors = with_trained_rows(tensors, peft, settings, model)
    for each in placements:
        target, weight = each.target, tensors[each.weight]
        # Not worked out yet: a job that only looks at names and shapes needs no alpha.
        scale = partial(settings.scale, each.known_as, each.rank)
        tensors[each.weight] = as_dtype(MergedWeight(weight, each, scale), weight.dtype)
        if added := target.factors.get("lora_B.bias"):
            bias = tensors.get(f"{target.name}.bias")
            if bias is None or bias.shape != added.shape or target.magnitude:
                raise _cannot(f"{target.name} has a lora_bias that its base layer has no place for")
            tensors[f"{target.name}.bias"] = as_dtype(MergedBias(bias, added, scale), bias.dtype)
    return tensors


def has_trained(target: Target) -> bool:
    return all(factor.read().strip(b"\0") for factor in (target.up, target.down))
