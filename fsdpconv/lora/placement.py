"""Which weight each adapter is added to, and which way round."""

import math
from collections.abc import Collection, Container, Iterator, Mapping
from itertools import permutations
from typing import NamedTuple

from fsdpconv.errors import AmbiguousError, DamagedError
from fsdpconv.lora.model import AdaptedModel
from fsdpconv.lora.settings import Settings
from fsdpconv.lora.split import Target
from fsdpconv.names.templates import folded
from fsdpconv.tensors.lazy import Shape

Shapes = Mapping[str, Shape]

# transformers uses its Conv1D, which stores a weight as (in, out), under these names alone.
_MAYBE_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")
# Before this release, PEFT took every stack of experts for (expert, in, out).
_UPRIGHT_EXPERTS_SINCE = (0, 19)
_MOST_PARAMETERS = 5


class Placement(NamedTuple):
    target: Target
    weight: str
    known_as: str
    """What the config's patterns are matched against."""
    is_transposed: bool
    experts: int = 1

    @property
    def rank(self) -> int:
        return self.target.rank // self.experts


def orientations(target: Target, shape: Shape) -> set[bool]:
    """The values of `is_transposed` under which the adapter fits a layer's weight."""
    outputs, inputs = target.up.shape[0], target.down.numel // target.rank
    flat = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else ()
    if target.up.numel != outputs * target.rank or (target.magnitude and target.magnitude.numel != outputs):
        return set()
    fits = {False: flat == (outputs, inputs) and not target.is_embedding, True: shape == (inputs, outputs)}
    return {is_transposed for is_transposed, does_fit in fits.items() if does_fit}


def shape_error(target: Target, shape: Shape) -> DamagedError:
    return DamagedError(
        f"The adapter of {target.name} is {target.up.shape[0]} x {target.down.numel // target.rank}, which does not "
        f"fit its base weight of shape {list(shape)}. Check --model; or use --lora keep."
    )


def weight_of(module: str, names: Container[str]) -> str | None:
    """What a layer's adapter is added to. That of nn.MultiheadAttention is for its fused q, k and v."""
    return next((name for name in (f"{module}.weight", f"{module}.in_proj_weight") if name in names), None)


def place_on_layer(
    target: Target, weight: str, shapes: Shapes, settings: Settings, model: AdaptedModel | None
) -> Placement:
    options = orientations(target, shapes[weight])
    if not options:
        raise shape_error(target, shapes[weight])
    is_transposed = options.pop() if len(options) == 1 else _is_square_transposed(target.name, shapes, settings, model)
    return Placement(target, weight, target.name, is_transposed)


def _is_square_transposed(module: str, shapes: Shapes, settings: Settings, model: AdaptedModel | None) -> bool:
    """The config's fan_in_fan_out is one flag for all layers, and PEFT overrules it for each, so it comes last."""
    stated = settings.fields.get("fan_in_fan_out")
    if module.rpartition(".")[2] not in _MAYBE_CONV1D:
        return bool(stated) and not (model and model.is_ordered) and not _has_conv1d_names(shapes)
    if f"{module}.bias" not in shapes:
        return False
    for neighbour in _neighbours(module):
        weight, bias = shapes.get(f"{neighbour}.weight", ()), shapes.get(f"{neighbour}.bias")
        if len(weight) == 2 and weight[0] != weight[1]:
            return bias == weight[1:]
    if stated is None:
        raise AmbiguousError(f"{module} is square, and may be stored transposed. Pass --lora-config.")
    return bool(stated)


def _has_conv1d_names(shapes: Shapes) -> bool:
    return any(name.endswith(".c_attn.weight") for name in shapes)


def _neighbours(module: str) -> Iterator[str]:
    parent = module.rpartition(".")[0]
    block = parent.rpartition(".")[0]
    for home in (parent, f"{block}.attn", f"{block}.mlp"):
        yield from (f"{home}.{name}".lstrip(".") for name in _MAYBE_CONV1D)


def targeted_parameters(parameters: Collection[str], settings: Settings) -> list[str]:
    """Those of a module's own parameters that `target_parameters` names."""
    return [name for name in parameters if settings.lists("target_parameters", name)]


def needs_target_parameters(module: str) -> AmbiguousError:
    return AmbiguousError(
        f"{module} was adapted through PEFT's target_parameters, and the weights do not say which of its parameters, "
        "nor at what scale. Pass the adapter_config.json that PEFT saved, which lists them, as --lora-config."
    )


def place_on_parameters(
    targets: list[Target], names: list[str], shapes: Shapes, settings: Settings, model: AdaptedModel | None
) -> list[Placement]:
    """`names` are the targeted parameters of the one module that has these adapters."""
    module = targets[0].name
    if len(names) != len(targets) or len(names) > _MOST_PARAMETERS:
        raise needs_target_parameters(module)
    # PEFT wraps the module for each parameter in turn, so the first one's adapter lies deepest.
    targets = sorted(targets, key=lambda target: -target.depth)
    orders = [order for order in permutations(names) if all(map(_turns, targets, (shapes[name] for name in order)))]
    if not orders:
        raise shape_error(targets[0], shapes[names[0]])
    if len(orders) > 1 and not (model and model.is_ordered):
        raise AmbiguousError(f"The adapters of {module} fit each other's parameters. Name the base model with --model.")
    order = orders[0] if len(orders) == 1 or not model else sorted(names, key=list(model.shapes).index)
    pairs = list(zip(targets, order, strict=True))
    stacks = [_turns(target, shapes[name]) for target, name in pairs if len(shapes[name]) == 3]
    is_transposed = _are_stacks_transposed(module, stacks, settings, model) if stacks else False
    return [
        Placement(target, name, name, is_transposed, shapes[name][0])
        if len(shapes[name]) == 3
        else Placement(target, name, name, False)
        for target, name in pairs
    ]


def _turns(target: Target, shape: Shape) -> set[bool]:
    """As `orientations`, for a parameter."""
    if len(shape) == 3 and shape[0] and target.rank % shape[0] == 0:
        return orientations(target, shape[1:])
    return orientations(target, shape) - {True} if len(shape) == 2 else set()


def _are_stacks_transposed(
    module: str, options: list[set[bool]], settings: Settings, model: AdaptedModel | None
) -> bool:
    """All stacks of a module lie the same way round, so any that is not square shows which."""
    possible = set.intersection(*options)
    if len(possible) == 1:
        return possible.pop()
    if possible and model and model.is_ordered and settings.is_complete:
        return model.architecture.has_transposed_experts or settings.peft_release < _UPRIGHT_EXPERTS_SINCE
    raise AmbiguousError(
        f"The shapes do not tell which way round the adapter of {folded(module)} is added to its experts. Pass the "
        "base model with --model, and the adapter_config.json that PEFT saved with --lora-config."
    )
